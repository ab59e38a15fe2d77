//! Floor 8: plugins, and how a location's list of them is rebuilt.

mod activation;
mod dispose;
mod gate;
mod hooks;
mod lease;
mod list;
mod needs;
mod rebuild;
mod registry;
mod runs;
mod sessions;
mod stored;
mod tools;

use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use futures::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::activation::Activation;
use self::dispose::dispose;
pub(crate) use self::gate::{Demand, Gate};
pub(crate) use self::lease::{Lease, ROUNDS};
pub use self::needs::{Needs, Reload};
pub(crate) use self::rebuild::Plugins;
pub(crate) use self::registry::{ListedModel, Owned, Owner, Registry, owners};
pub use self::stored::PluginState;
use crate::base::{Backoff, Error};
use crate::location::Location;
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

    /// A fingerprint of the plugin's settings. An active plugin is restarted when this changes. It
    /// is never displayed.
    fn revision(&self) -> String {
        String::new()
    }

    /// Which tools and services it uses from earlier plugins. `None`, the default, means that it
    /// may use any.
    fn needs(&self) -> Option<Needs> {
        None
    }

    /// When to start it again after it has failed to activate, or has
    /// [died](Activation::fail). With `None`, the default, it stays failed until it is changed.
    fn backoff(&self) -> Option<Backoff> {
        None
    }

    /// A future that resolves when something other than the plugin list has changed, such as the
    /// plugin's source files. The plugin then restarts, along with those that may use its tools or
    /// services.
    ///
    /// This is called before each start. The future is awaited even while the plugin is failed.
    fn changed(&self, _location: &Location) -> Option<BoxFuture<'static, ()>> {
        None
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
    /// The plugin's own, and the one that was set.
    revisions: (String, String),
    guard: bool,
    needs: Option<Needs>,
    backoff: Option<Backoff>,
}

impl PluginEntry {
    /// An entry at the plugin's own [revision](Plugin::revision).
    pub fn new(plugin: impl Plugin) -> Self {
        Self {
            id: plugin.id().to_owned(),
            revisions: (plugin.revision(), String::new()),
            guard: plugin.is_guard(),
            needs: plugin.needs(),
            backoff: plugin.backoff(),
            plugin: Arc::new(Code(Some(Box::new(plugin)))),
        }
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

    /// Sets a revision beside the plugin's own. An active plugin is restarted when either differs.
    #[must_use]
    pub fn revision(mut self, revision: impl Into<String>) -> Self {
        self.revisions.1 = revision.into();
        self
    }

    /// Makes this a guard, as [`Plugin::is_guard`] does.
    #[must_use]
    pub fn guard(mut self) -> Self {
        self.guard = true;
        self
    }

    /// Declares what it takes from earlier plugins, as [`Plugin::needs`] does.
    #[must_use]
    pub fn needs(mut self, needs: Needs) -> Self {
        self.needs = Some(needs);
        self
    }

    /// Restarts it after a failure, as [`Plugin::backoff`] does.
    #[must_use]
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.backoff = Some(backoff);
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

    fn is_same_as(&self, other: &Self) -> bool {
        self.id == other.id && self.revisions == other.revisions && self.guard == other.guard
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
    fn get(&self) -> Option<&dyn Plugin> {
        self.0.as_deref()
    }

    async fn activate(&self, activation: Activation) -> anyhow::Result<()> {
        self.get().context("the plugin was dropped")?.activate(activation).await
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
