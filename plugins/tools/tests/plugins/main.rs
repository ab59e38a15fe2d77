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

#[tokio::test]
async fn each_plugin_restarts_alone_when_its_settings_change() {
    use scopetree_tools::{Audit, Jobs, Permissions, Shell, Subagents, Wakes};
    let list = |rule: &str, log: &str, variable: &str| -> [PluginEntry; 6] {
        [
            Permissions::new().allow([rule]).into(),
            Audit::new(log).into(),
            Shell::new().hide_env(variable).into(),
            Jobs::new().into(),
            Subagents::new().into(),
            Wakes::new().into(),
        ]
    };
    let test = scopetree_host::testing::TestHost::start(list("a", "a", "A")).await;
    test.location().set_reload(scopetree_host::Reload::Affected);
    assert_eq!(test.rebuild(list("b", "a", "A")).await.started, ["permissions"]);
    assert_eq!(test.rebuild(list("b", "b", "A")).await.started, ["audit"]);
    assert_eq!(test.rebuild(list("b", "b", "B")).await.started, ["shell"]);
    test.close().await;
}
