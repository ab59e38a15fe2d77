//! Calls of the tools that a backend runs itself.

use scopetree_host::testing::TestHost;
use scopetree_host::*;
use serde_json::json;

/// Answers with what the hooks and the approver made of its calls.
struct Asker;

#[async_trait]
impl Backend for Asker {
    async fn run(&self, link: Link) -> anyhow::Result<()> {
        link.turn_started();
        link.take_input().await?;
        let call = |tool| ToolUse::new(tool, json!({}));
        let plain = link.check_tool(call("plain")).await?;
        let risky = link.check_tool(call("risky")).await?;
        let past_the_hooks = link.ask_approver(call("banned"), "why").await.is_ok();
        let refused = link.ask_approver(call("plain"), "why").await.is_err();
        let seen = json!([plain.input, plain.approved, risky.approved, past_the_hooks, refused]);
        link.turn_ended(Terminal::answer(seen.to_string())).await;
        link.idle();
        std::future::pending().await
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_can_ask_the_hooks_and_the_approver_once_each() {
    let guard = PluginEntry::from_fn("guard", async |plugin: Activation| {
        Ok(plugin.before_call(async |call: ToolCall, request: ToolUse| {
            Ok(match &*request.tool {
                "plain" if call.is_foreign() => Decision::Rewrite(json!("rewritten")),
                "risky" => Decision::Ask("risky".into()),
                _ => Decision::Deny("banned".into()),
            })
        })?)
    });
    let host = TestHost::start([guard]).await;
    let options = SessionOptions::new().backend(Asker).approver(async |asked: ApprovalRequest| {
        Ok(if asked.call.tool == "plain" { Approval::Deny("no".into()) } else { Approval::Allow })
    });
    let session = host.location().open(options).await.unwrap();
    let outcome = session.query("go").await.unwrap().outcome().await;
    assert_eq!(outcome.text, r#"["rewritten",false,true,true,true]"#);
    assert_eq!(host.call("plain", json!({})).await.error_code(), Some(ErrorCode::Denied));
    host.close().await;
}
