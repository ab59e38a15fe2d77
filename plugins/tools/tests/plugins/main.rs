//! The `permissions`, `audit` and `subagent` plugins, on the host's test kit.

mod audit;
#[cfg(unix)]
mod commands;
mod permissions;
mod subagent;

use scopetree_host::{Activation, PluginEntry, Tool, ToolSpec};
use serde_json::{Value, json};

/// A plugin whose tools return their arguments.
fn echoes(names: &'static [&'static str]) -> PluginEntry {
    PluginEntry::from_fn("echoes", async move |plugin: Activation| {
        for name in names {
            let spec = ToolSpec::new(*name, "Echoes.", json!({ "type": "object" }));
            plugin.tool(Tool::from_spec(spec, async |_, input: Value| Ok(input)))?;
        }
        Ok(())
    })
}
