//! Keeps a secret out of tool results and job notices, and so out of the stored conversation.

use scopetree_host::testing::{ScriptedModel, TestHost};
use scopetree_host::{Activation, ModelReply, PluginEntry, ToolResult};
use serde_json::{Value, json};

const SECRET: &str = "sk-4f9a";

async fn redactor(plugin: Activation) -> anyhow::Result<()> {
    plugin.map_result(async |_call, _request, mut result: ToolResult| {
        redact(&mut result.output);
        Ok(result)
    })?;
    Ok(plugin
        .map_notice(async |_session, _job, text: String| Ok(text.replace(SECRET, "[hidden]")))?)
}

fn redact(value: &mut Value) {
    match value {
        Value::String(text) => *text = text.replace(SECRET, "[hidden]"),
        Value::Array(items) => items.iter_mut().for_each(redact),
        Value::Object(fields) => fields.values_mut().for_each(redact),
        _ => {}
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    // As a guard, it stops all tools from running if it cannot start.
    let redactor = PluginEntry::from_fn("redactor", redactor).guard();
    let test = TestHost::start([redactor, scopetree_tools::Shell::new().into()]).await;
    std::fs::write(test.location().cwd().join("key"), SECRET)?;
    let model = ScriptedModel::new()
        .call("shell", json!({ "command": "cat key" }))
        .call("shell", json!({ "command": "sleep 1; cat key", "background": true }))
        .otherwise(|_| ModelReply::text("done"));
    let session = test.agent(model).await;
    session.query("Read the key twice.").await?.outcome().await;

    let stored = json!(session.messages().await?).to_string();
    assert!(!stored.contains(SECRET) && stored.matches("[hidden]").count() == 2, "{stored}");
    test.close().await;
    Ok(())
}
