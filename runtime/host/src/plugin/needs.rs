//! What a plugin takes from earlier ones, which decides when it must restart.

use scopetree::Services;
use serde::{Deserialize, Serialize};

/// Which plugins a rebuild restarts. See [`Location::set_reload`](crate::Location::set_reload).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reload {
    /// The first plugin that has changed, and all after it, one at a time.
    #[default]
    Suffix,
    /// A plugin that declares its [`Needs`] restarts only if it or one of its providers has
    /// changed. Those that need nothing start concurrently. A plugin that declares no needs
    /// restarts as with [`Suffix`](Self::Suffix).
    Affected,
}

/// The tools and services that a plugin uses from earlier plugins, which are its *providers*.
///
/// A plugin that declares its needs sees only its providers' services.
///
/// ```
/// # struct Database;
/// let needs = scopetree_host::Needs::nothing().tool("shell").service::<Database>();
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Needs {
    tools: Vec<String>,
    services: Vec<fn(&Services) -> bool>,
    plugins: Vec<String>,
}

impl Needs {
    /// The needs of a plugin that stands alone.
    pub fn nothing() -> Self {
        Self::default()
    }

    /// Adds a tool that the plugin wraps. A tool that it only calls with `call_tool` need not be
    /// declared.
    pub fn tool(mut self, name: impl Into<String>) -> Self {
        self.tools.push(name.into());
        self
    }

    /// Adds a service that it uses.
    pub fn service<T: ?Sized + Send + Sync + 'static>(mut self) -> Self {
        self.services.push(|services| services.get::<T>().is_some());
        self
    }

    /// Adds a plugin by its id, with all its services.
    pub fn plugin(mut self, id: impl Into<String>) -> Self {
        self.plugins.push(id.into());
        self
    }

    /// What must be assumed of a plugin that declares nothing.
    pub(super) fn any_service() -> Self {
        Self { services: vec![|services| !services.is_empty()], ..Self::default() }
    }

    pub(super) fn is_nothing(&self) -> bool {
        self.tools.is_empty() && self.services.is_empty() && self.plugins.is_empty()
    }

    pub(super) fn are_served_by(&self, plugin: &super::Activation) -> bool {
        self.plugins.iter().any(|id| **id == *plugin.owner().id)
            || self.tools.iter().any(|name| plugin.has_tool(name))
            || self.services.iter().any(|is_among| is_among(&plugin.own_services()))
    }
}
