//! The plugins that a config can name.

use std::collections::BTreeMap;
use std::sync::Arc;

use scopetree_host::util::describe;
use scopetree_host::{Plugin, PluginEntry};
use scopetree_llm::KEY_VARIABLES;
use scopetree_tools::{Audit, Jobs, Project, Shell, Subagents, Wakes};
use serde::de::DeserializeOwned;
use toml::Spanned;

use super::PERMISSIONS;
use super::entry::Entry;
use crate::toml_file::Problem;

type Build = fn(&Entry<'_>) -> Result<PluginEntry, Problem>;
type SharedBuild = Arc<dyn Fn(&Entry<'_>) -> Result<PluginEntry, Problem> + Send + Sync>;

/// `permissions` is not here: it is always first, and the flags add to it.
const CATALOGUE: &[(&str, Build)] = &[
    ("audit", audit),
    ("jobs", |entry| entry.plugin::<Jobs>()),
    ("mcp", |entry| entry.plugin::<scopetree_mcp::McpPlugin>()),
    ("project", |entry| entry.plugin::<Project>()),
    ("shell", shell),
    ("subagent", |entry| entry.plugin::<Subagents>()),
    ("temporal", temporal),
    ("wake", |entry| entry.plugin::<Wakes>()),
];

/// What follows `permissions` when the config has no list.
const DEFAULTS: &[&str] = &["shell", "jobs", "subagent", "project"];

/// The plugins that a config's `[[plugin]]` tables can name by `id`, and those that run by default.
///
/// `permissions` is in every catalogue, always runs first, and cannot be replaced.
#[derive(Clone)]
#[must_use]
pub struct Catalogue {
    builders: BTreeMap<String, SharedBuild>,
    defaults: Vec<String>,
}

impl Catalogue {
    /// The plugins that `scopetree` ships with.
    pub fn new() -> Self {
        let shipped = |&(id, build): &(&str, Build)| (id.into(), Arc::new(build) as SharedBuild);
        let builders = CATALOGUE.iter().map(shipped).collect();
        Self { builders, defaults: DEFAULTS.iter().map(|&id| id.into()).collect() }
    }

    /// Adds or replaces a plugin whose fields are the keys of its table, other than `id`.
    ///
    /// With `#[serde(deny_unknown_fields)]`, a misspelt key is reported with its line.
    pub fn plugin<P: Plugin + DeserializeOwned>(self, id: impl Into<String>) -> Self {
        self.plugin_with(id, |plugin: P| Ok(plugin.into()))
    }

    /// Adds or replaces a plugin that `build` makes from the keys of its table.
    ///
    /// `build` runs each time the file is read, so it should start nothing. Its error is reported as
    /// a mistake in the config. The plugin restarts when its table changes.
    pub fn plugin_with<T: DeserializeOwned>(
        mut self,
        id: impl Into<String>,
        build: impl Fn(T) -> anyhow::Result<PluginEntry> + Send + Sync + 'static,
    ) -> Self {
        let build = move |entry: &Entry<'_>| {
            build(entry.options()?).map_err(|error| entry.problem(describe(&error)))
        };
        self.builders.insert(id.into(), Arc::new(build));
        self
    }

    /// Adds the plugin `id` to the end of the defaults. The defaults run if the config has no list
    /// of plugins, or extends them.
    pub fn enable(self, id: &str) -> Self {
        let mut catalogue = self.disable(id);
        catalogue.defaults.push(id.into());
        catalogue
    }

    /// Removes a plugin from the defaults. A config can still list it.
    pub fn disable(mut self, id: &str) -> Self {
        self.defaults.retain(|default| default != id);
        self
    }

    pub(super) fn defaults(&self) -> impl Iterator<Item = &str> {
        self.defaults.iter().map(String::as_str)
    }

    pub(super) fn build(&self, entry: &Entry<'_>) -> Result<PluginEntry, Problem> {
        self.builders.get(entry.id.get_ref()).ok_or_else(|| self.unknown(&entry.id))?(entry)
    }

    /// Refuses an id that no config could give a plugin.
    pub(crate) fn check_id(&self, id: &Spanned<String>) -> Result<(), Problem> {
        let name = id.get_ref().trim();
        let is_known = name.starts_with("mcp:") || self.ids().contains(&name);
        if is_known { Ok(()) } else { Err(self.unknown(id)) }
    }

    fn ids(&self) -> Vec<&str> {
        [PERMISSIONS].into_iter().chain(self.builders.keys().map(String::as_str)).collect()
    }

    fn unknown(&self, id: &Spanned<String>) -> Problem {
        Problem::unknown(id.span(), "plugin", id.get_ref().trim(), &self.ids())
    }
}

impl Default for Catalogue {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for Catalogue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Catalogue");
        fields.field("ids", &self.ids()).field("defaults", &self.defaults).finish()
    }
}

fn audit(entry: &Entry<'_>) -> Result<PluginEntry, Problem> {
    Ok(Audit::new(entry.path(entry.options::<Audit>()?.path())).into())
}

fn shell(entry: &Entry<'_>) -> Result<PluginEntry, Problem> {
    let secrets = KEY_VARIABLES.iter().copied().chain(entry.tokens.iter().map(String::as_str));
    #[cfg(feature = "otel")]
    let secrets = secrets.chain(crate::otel::secrets().iter().copied());
    Ok(secrets.fold(entry.options()?, Shell::hide_env).into())
}

#[cfg(feature = "temporal")]
fn temporal(entry: &Entry<'_>) -> Result<PluginEntry, Problem> {
    let plugin: scopetree_temporal::Temporal = entry.options()?;
    Ok(plugin.resolve_paths(|path| entry.path(path)).into())
}

#[cfg(not(feature = "temporal"))]
fn temporal(entry: &Entry<'_>) -> Result<PluginEntry, Problem> {
    Err(entry.problem(crate::commands::worker::NOT_BUILT))
}
