//! The list of plugins that is in force.

use std::collections::HashMap;
use std::sync::Arc;

use scopetree_host::util::nearest;
use scopetree_host::{Error, Location, PluginEntry, Rebuild, Reload};
use scopetree_tools::Permissions;
use tokio::sync::Mutex;

#[derive(Default)]
pub(crate) struct PluginList {
    /// Also the first of `listed`.
    pub(crate) permissions: Permissions,
    pub(super) listed: Vec<Listed>,
    pub(super) reload: Reload,
}

impl PluginList {
    pub(crate) fn has_only_permissions(&self) -> bool {
        self.listed.len() == 1
    }

    /// Whether a guard other than `permissions` is listed.
    pub(crate) fn has_other_guards(&self) -> bool {
        self.listed.iter().skip(1).any(|listed| listed.plugin.is_guard())
    }
}

pub(super) struct Listed {
    pub(super) plugin: PluginEntry,
    pub(super) revision: String,
}

/// Changes a location's plugins, for the config file and for a script.
#[derive(Clone)]
pub(crate) struct Plugins {
    location: Location,
    /// They follow the config's, unless that has one with the same id.
    added: Arc<[PluginEntry]>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    list: PluginList,
    /// Part of each revision, so that a later edit of the config undoes no restart.
    restarts: HashMap<String, u64>,
}

impl Plugins {
    pub(crate) fn new(location: Location) -> Self {
        Self { location, added: Arc::default(), state: Arc::default() }
    }

    pub(crate) fn adding(self, plugins: Vec<PluginEntry>) -> Self {
        Self { added: plugins.into(), ..self }
    }

    pub(crate) async fn apply(&self, list: PluginList) -> Result<Rebuild, Error> {
        let mut state = self.state.lock().await;
        state.list = list;
        self.activate(&state).await
    }

    /// Gives a plugin a new revision, which restarts it and those after it.
    pub(crate) async fn restart_from(&self, id: &str) -> Result<Rebuild, Error> {
        let mut state = self.state.lock().await;
        if state.list.listed.iter().all(|listed| listed.plugin.id() != id) {
            return Err(Error::invalid(format!("plugin `{id}` is not in the config's list")));
        }
        *state.restarts.entry(id.into()).or_default() += 1;
        self.activate(&state).await
    }

    /// The rules of the flags and the config.
    pub(crate) async fn permissions(&self) -> Permissions {
        self.state.lock().await.list.permissions.clone()
    }

    async fn activate(&self, state: &State) -> Result<Rebuild, Error> {
        let entry = |Listed { plugin, revision }: &Listed| {
            let restarts = state.restarts.get(plugin.id()).unwrap_or(&0);
            plugin.clone().revision(format!("{restarts} {revision}"))
        };
        let mut entries: Vec<_> = state.list.listed.iter().map(entry).collect();
        for added in self.added.iter() {
            if entries.iter().all(|listed| listed.id() != added.id()) {
                entries.push(added.clone());
            }
        }
        self.location.set_reload(state.list.reload);
        let rebuild = self.location.activate(entries).await?;
        self.warn_of_misspelt_denials(&state.list.permissions).await;
        Ok(rebuild)
    }

    /// Such a rule protects nothing. One that is like no tool here may be for a backend's own.
    async fn warn_of_misspelt_denials(&self, permissions: &Permissions) {
        if permissions.denied_names().next().is_none() {
            return;
        }
        let tools = self.location.tools().await;
        for rule in permissions.denied_names() {
            if tools.iter().all(|tool| tool.name != rule)
                && let Some(near) = nearest(rule, tools.iter().map(|tool| tool.name.as_str()))
            {
                tracing::warn!(
                    "the config denies `{rule}`, which is no tool; did you mean `{near}`?"
                );
            }
        }
    }
}
