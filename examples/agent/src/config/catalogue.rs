//! The plugins that a config can name.

use scopetree_host::PluginEntry;
use scopetree_llm::KEY_VARIABLES;
use scopetree_tools::{Audit, Jobs, Shell, Subagents, Wakes};

use super::entry::Entry;
use crate::toml_file::Problem;

type Build = fn(&Entry<'_>) -> Result<PluginEntry, Problem>;

/// `permissions` is not here: it is always first, and the flags add to it.
pub(super) const CATALOGUE: &[(&str, Build)] = &[
    ("audit", audit),
    ("jobs", |entry| entry.plugin::<Jobs>()),
    ("mcp", |entry| entry.plugin::<scopetree_mcp::McpPlugin>()),
    ("shell", shell),
    ("subagent", |entry| entry.plugin::<Subagents>()),
    ("temporal", temporal),
    ("wake", |entry| entry.plugin::<Wakes>()),
];

/// What follows `permissions` when the config has no list.
pub(super) const DEFAULTS: &[&str] = &["shell", "jobs", "subagent"];

fn audit(entry: &Entry<'_>) -> Result<PluginEntry, Problem> {
    Ok(Audit::new(entry.path(entry.options::<Audit>()?.path())).into())
}

fn shell(entry: &Entry<'_>) -> Result<PluginEntry, Problem> {
    Ok(KEY_VARIABLES.iter().copied().fold(entry.options()?, Shell::hide_env).into())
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
