//! Sends the agent back to work until the project's tests pass.

use std::time::Duration;

use scopetree_host::testing::{ScriptedModel, TestHost};
use scopetree_host::{Activation, Finish, PluginEntry, Session};
use serde_json::json;

async fn tests_must_pass(plugin: Activation) -> anyhow::Result<()> {
    plugin.hook_deadline(Duration::from_secs(600))?;
    Ok(plugin.before_finish(async |session: Session, _answer| {
        if session.parent().is_some() {
            return Ok(Finish::Accept);
        }
        // A call of the shell tool passes the guards, and its processes end with this hook.
        let tests = json!({ "command": "grep -q fixed src || { echo 'not fixed'; exit 1; }" });
        let (result, receipt) = session.call_tool("shell", tests).await;
        receipt.acknowledge().await?;
        anyhow::ensure!(!result.is_error, "the tests did not run: {}", result.output);
        Ok(match result.output["exit_code"].as_i64() {
            Some(0) => Finish::Accept,
            _ => Finish::Continue(format!("The tests fail: {}", result.output["text"])),
        })
    })?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let gate = PluginEntry::from_fn("tests", tests_must_pass);
    let test = TestHost::start([scopetree_tools::Shell::new().into(), gate]).await;
    let model = ScriptedModel::new()
        .say("All done!")
        .call("shell", json!({ "command": "echo fixed >src" }))
        .say("Now it is fixed.");
    let outcome = test.agent(model).await.query("Fix the bug.").await?.outcome().await;
    assert!(outcome.is_success() && outcome.text == "Now it is fixed.", "{outcome:?}");
    test.close().await;
    Ok(())
}
