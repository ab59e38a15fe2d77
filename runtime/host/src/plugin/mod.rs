//! Floor 8: plugins, and how a location's list of them is rebuilt.

mod activation;
mod dispose;
mod rebuild;
mod registry;

use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::activation::Activation;
use self::dispose::dispose;
pub(crate) use self::rebuild::Plugins;
pub(crate) use self::registry::{Gate, Hook, Lease, Registry, as_plugin_code};
use crate::base::Error;
use crate::tool::parse_arguments;

/// A set of tools, hooks, services and fibers that come and go together.
///
/// The type's fields are its config. See [`PluginEntry::from_config`].
#[async_trait]
pub trait Plugin: Send + Sync + 'static {
    /// Names the plugin. A list holds each id once.
    fn id(&self) -> &str;

    /// Whether all tool calls are refused while this plugin is listed but not active.
    fn is_guard(&self) -> bool {
        false
    }

    /// Registers what the plugin offers. It runs again each time the plugin is restarted.
    ///
    /// After an error, a panic or the activation deadline, whatever it did is rolled back.
    async fn activate(&self, plugin: Activation) -> anyhow::Result<()>;
}

/// A plugin at one revision: an entry of the list that a location activates.
#[derive(Clone)]
pub struct PluginEntry {
    plugin: Arc<Code>,
    id: String,
    revision: String,
    guard: bool,
}

impl PluginEntry {
    /// An entry with an empty revision.
    pub fn new(plugin: impl Plugin) -> Self {
        let (id, guard) = (plugin.id().to_owned(), plugin.is_guard());
        Self { plugin: Arc::new(Code(Some(Box::new(plugin)))), id, revision: String::new(), guard }
    }

    /// A plugin that is only its `activate`.
    pub fn from_fn<F, Fut>(id: impl Into<String>, activate: F) -> Self
    where
        F: FnOnce(Activation) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        Self::new(FnPlugin(id.into(), activate))
    }

    /// Reads a plugin from its config, which is also its revision: a change restarts it.
    pub fn from_config<P: Plugin + DeserializeOwned>(mut config: Value) -> Result<Self, Error> {
        config.sort_all_objects();
        let revision = config.to_string();
        Ok(Self::new(parse_arguments::<P>(config)?).revision(revision))
    }

    /// Sets the revision. An active plugin is restarted when its revision differs.
    #[must_use]
    pub fn revision(mut self, revision: impl Into<String>) -> Self {
        self.revision = revision.into();
        self
    }

    /// Makes this a guard, as [`Plugin::is_guard`] does.
    #[must_use]
    pub fn guard(mut self) -> Self {
        self.guard = true;
        self
    }

    /// The plugin's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether it is a [guard](Plugin::is_guard).
    pub fn is_guard(&self) -> bool {
        self.guard
    }
}

impl<P: Plugin> From<P> for PluginEntry {
    fn from(plugin: P) -> Self {
        Self::new(plugin)
    }
}

/// Leaves out the revision, which may be a config with secrets in it.
impl std::fmt::Debug for PluginEntry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PluginEntry").field("id", &self.id).finish_non_exhaustive()
    }
}

/// `None` only while it is dropped.
struct Code(Option<Box<dyn Plugin>>);

impl Code {
    async fn activate(&self, activation: Activation) -> anyhow::Result<()> {
        self.0.as_ref().context("the plugin was dropped")?.activate(activation).await
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        dispose(self.0.take());
    }
}

struct FnPlugin<F>(String, F);

#[async_trait]
impl<F, Fut> Plugin for FnPlugin<F>
where
    F: FnOnce(Activation) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    fn id(&self) -> &str {
        &self.0
    }

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        self.1.clone()(plugin).await
    }
}
