//! What a location says about its plugins.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ToolSpec;

/// What a change of a location's plugins did, from
/// [`Location::activate`](crate::Location::activate). The lists hold plugin ids.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rebuild {
    /// Left running.
    pub kept: Vec<String>,
    /// Closed, last to first.
    pub closed: Vec<String>,
    /// Started at the listed revision, first to last.
    pub started: Vec<String>,
    /// Not running at the listed revision. The last good one may have been restored.
    pub failed: Vec<String>,
    /// What went wrong in this rebuild, in activation or in teardown.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<PluginProblem>,
    /// Whether the rebuild was only queued, since a plugin asked for it. The lists are then empty.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub queued: bool,
    /// Changed their tools while they ran. The other lists are then empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tools_changed: Vec<String>,
}

/// A plugin that failed or hung.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PluginProblem {
    /// The plugin's id.
    pub plugin: String,
    /// What happened.
    pub message: String,
}

/// A listed plugin as it stands.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PluginInfo {
    /// The plugin's id.
    pub id: String,
    /// Whether some revision of it runs.
    pub active: bool,
    /// Why the listed revision does not, or which of its fibers has failed.
    pub error: Option<String>,
}

/// What the active plugins offer a model, from [`Location::offer`](crate::Location::offer).
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Offer {
    /// Their tools in the order of registration, except those that are always denied.
    pub tools: Vec<ToolSpec>,
    /// Their paragraphs for the system prompt, in the same order.
    pub instructions: Vec<String>,
}

impl Offer {
    /// Keeps the tools whose names pass `test`. It is copied only if one does not.
    pub(crate) fn with_only(self: Arc<Self>, test: impl Fn(&str) -> bool) -> Arc<Self> {
        let kept: Vec<_> = self.tools.iter().filter(|tool| test(&tool.name)).collect();
        if kept.len() == self.tools.len() {
            return self;
        }
        let tools = kept.into_iter().cloned().collect();
        Arc::new(Self { tools, instructions: self.instructions.clone() })
    }
}

impl Rebuild {
    pub(crate) fn add_problem(&mut self, plugin: &str, message: String) {
        self.problems.push(PluginProblem { plugin: plugin.to_owned(), message });
    }
}
