//! Hooks, approval, and calls in flight across a rebuild (invariant 10).

use std::future::pending;

use scopetree_host::testing::{ScriptedModel, TestHost};
use scopetree_host::*;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::support::*;

/// `echo` takes `secs` and answers its input; `outer` takes a second and then calls `echo`.
fn echo(revision: &'static str) -> PluginEntry {
    let activate = async move |plugin: Activation| {
        let spec = |name| ToolSpec::new(name, "", json!({ "type": "object" }));
        plugin.tool(Tool::from_spec(spec("echo"), async move |_, input: Value| {
            pass(input["secs"].as_u64().unwrap_or(0)).await;
            Ok(json!({ "input": input, "revision": revision }))
        }))?;
        plugin.tool(Tool::from_spec(spec("outer"), async |call: ToolCall, input| {
            pass(2).await;
            Ok(call.call_tool("echo", input).await)
        }))?;
        plugin.tool(Tool::from_spec(spec("loop"), async |call: ToolCall, input| {
            Ok(call.call_tool("loop", input).await)
        }))?;
        Ok(())
    };
    PluginEntry::from_fn("echo", activate).revision(revision)
}

fn deciding(id: &str, decide: fn(ToolUse) -> Decision) -> PluginEntry {
    PluginEntry::from_fn(id, async move |plugin: Activation| {
        Ok(plugin.before_call(async move |_, call| Ok(decide(call)))?)
    })
}

fn watching(log: &Log) -> PluginEntry {
    let log = log.clone();
    PluginEntry::from_fn("watching", async move |plugin: Activation| {
        Ok(plugin.after_call(async move |_, call: ToolUse, result: ToolResult| {
            log.push(format!("{} {:?}", call.tool, result.error_code()));
            Ok(())
        })?)
    })
}

#[tokio::test(start_paused = true)]
async fn hooks_run_in_order_and_may_rewrite_or_deny() {
    let double = deciding("double", |call| {
        Decision::Rewrite(json!({ "n": call.input["n"].as_u64().unwrap() * 2 }))
    });
    let limit = deciding("limit", |call| match call.input["n"].as_u64() {
        Some(0..10) => Decision::Allow,
        _ => Decision::Deny("too much".into()),
    });
    let test = TestHost::start([double, limit, echo("1")]).await;
    assert_eq!(test.call("echo", json!({ "n": 4 })).await.output["input"], json!({ "n": 8 }));
    let refused = test.call("echo", json!({ "n": 5 })).await;
    assert_eq!(refused.output, json!({ "error": { "code": "denied", "message": "too much" } }));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_fails_panics_or_hangs_denies() {
    let broken = PluginEntry::from_fn("broken", async |plugin: Activation| {
        plugin.after_call(async |_, _, _| panic!("only logged"))?;
        Ok(plugin.before_call(async |_, call: ToolUse| match call.input["how"].as_str() {
            Some("fail") => anyhow::bail!("no policy"),
            Some("panic") => panic!("no policy"),
            Some(_) => pending().await,
            None => Ok(Decision::Allow),
        })?)
    });
    let test = TestHost::start([broken, echo("1")]).await;
    for how in ["fail", "panic", "hang"] {
        let result = test.call("echo", json!({ "how": how })).await;
        assert!(
            result.error_code() == Some(ErrorCode::Denied)
                && message(&result).contains("\"broken\"")
        );
    }
    assert!(!test.call("echo", no_input()).await.is_error);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn later_hooks_see_every_call_once() {
    let log = Log::default();
    let guard = deciding("guard", |call| {
        if call.tool == "outer" { Decision::Deny("no".into()) } else { Decision::Allow }
    });
    let test = TestHost::start([guard, watching(&log), echo("1")]).await;
    for tool in ["echo", "outer", "ecoh"] {
        test.call(tool, no_input()).await;
    }
    tokio::time::timeout(secs(1), test.call("echo", json!({ "secs": 9 }))).await.unwrap_err();
    test.close().await;
    assert_eq!(
        log.take(),
        ["echo None", "outer Some(Denied)", "ecoh Some(UnknownTool)", "echo Some(Cancelled)"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_turn_that_is_stopped_after_a_tool_has_answered_keeps_the_result() {
    let cases = ["cleanup", "after_call"].map(|slow| [(slow, "interrupt"), (slow, "close")]);
    for (slow, stop) in cases.concat() {
        let log = Log::default();
        let (in_cleanup, in_hook) = (log.clone(), log.clone());
        let step = move |name: &'static str, log: Log| async move {
            pass(if name == slow { 2 } else { 0 }).await;
            log.note(name)
        };
        let till = PluginEntry::from_fn("till", async move |plugin: Activation| {
            plugin.after_call(move |_, _, _| step("after_call", in_hook))?;
            Ok(plugin.tool(Tool::new("pay", "", async move |call: ToolCall, _: NoArguments| {
                call.scope().defer(move |_| step("cleanup", in_cleanup))?;
                Ok(json!("paid"))
            }))?)
        });
        let test = TestHost::start([till]).await;
        let session = test.agent(ScriptedModel::new().call("pay", no_input())).await;
        let query = session.query("go").await.unwrap();
        pass(1).await;
        match stop {
            "interrupt" => session.interrupt().await,
            _ => session.close().await.unwrap(),
        }
        assert_eq!(query.outcome().await.released, Released::Interrupted);
        assert_eq!(log.take(), ["cleanup", "after_call"]);
        let last = session.messages().await.unwrap().pop();
        let is_kept =
            matches!(&last, Some(Message::ToolResult { output, .. }) if output["text"] == "paid");
        assert!(is_kept, "{stop} during {slow}: {last:?}");
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_approver_sees_the_final_arguments_and_delays_no_rebuild() {
    let ask = deciding("ask", |_| Decision::Ask("needs a yes".into()));
    let rewrite = deciding("rewrite", |call| Decision::Rewrite(json!({ "was": call.input })));
    let (test, log) =
        (TestHost::start([ask.clone(), rewrite.clone(), echo("1")]).await, Log::default());
    assert_eq!(message(&test.call("echo", no_input()).await), "needs a yes");
    assert_eq!(test.call("ecoh", no_input()).await.error_code(), Some(ErrorCode::UnknownTool));

    let asked = log.clone();
    let options = SessionOptions::new().approver(async move |request: ApprovalRequest| {
        asked.push(request.call.input.to_string());
        pass(600).await;
        Ok(if request.call.input["was"]["ok"] == true {
            Approval::Allow
        } else {
            Approval::Deny("no".into())
        })
    });
    let session = test.location().open(options).await.unwrap();
    assert_eq!(message(&session.call_tool("echo", no_input()).await.0), "no");
    test.rebuild_after(secs(1), [ask, rewrite, echo("2")]);
    assert_eq!(session.call_tool("echo", json!({ "ok": true })).await.0.output["revision"], "2");
    assert_eq!(log.take(), [r#"{"was":{}}"#, r#"{"was":{"ok":true}}"#]);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_call_in_flight_and_its_nested_call_finish_in_their_own_generation() {
    let test = TestHost::start([echo("1")]).await;
    test.rebuild_after(secs(1), [echo("2")]);
    assert_eq!(test.call("outer", json!({ "secs": 3 })).await.output["revision"], "1");
    assert_eq!(test.call("echo", no_input()).await.output["revision"], "2");
    assert_eq!(test.call("loop", no_input()).await.error_code(), Some(ErrorCode::LimitReached));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_call_that_outlasts_the_deadline_gets_a_clear_error_and_is_still_seen_by_hooks() {
    let log = Log::default();
    let (test, began) = (TestHost::start([watching(&log), echo("1")]).await, Instant::now());
    test.rebuild_after(secs(1), [watching(&log), echo("2")]);
    let result = test.call("echo", json!({ "secs": 999 })).await;
    assert!(
        message(&result).contains("plugins were rebuilt") && began.elapsed().as_secs() == 11,
        "{result:?}"
    );
    assert_eq!(log.take(), ["echo Some(Cancelled)"]);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_long_wait_neither_delays_a_rebuild_nor_is_hurt_by_one() {
    let (test, began) = (TestHost::start([work()]).await, Instant::now());
    let rebuild = async {
        pass(1).await;
        test.rebuild([]).await;
        began.elapsed().as_secs()
    };
    let (result, rebuilt_at) =
        tokio::join!(test.call("start", json!({ "secs": 999, "foreground": true })), rebuild);
    assert_eq!((&result.output["state"], rebuilt_at), (&json!("completed"), 1));
    assert_eq!(test.notices().await, []);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_tool_that_was_shown_before_a_rebuild_can_be_called_after_it() {
    let test = TestHost::start([echo("1")]).await;
    let model = ScriptedModel::new().rebuild([echo("2")]).call("echo", no_input()).say("done");
    let (events, _) = ask(&test.agent(model).await).await;
    assert!(matches!(&events[1], Event::Plugins(rebuild) if rebuild.started == ["echo"]));
    assert!(matches!(&events[3], Event::ToolResult { output, .. } if output["revision"] == "2"));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_later_plugin_can_wrap_a_tool_until_it_is_closed() {
    let wrapper = PluginEntry::from_fn("wrapper", async |plugin: Activation| {
        let inner = plugin.earlier_tool("echo").unwrap();
        anyhow::ensure!(plugin.tool(inner.clone()).is_err());
        let spec = inner.spec().clone();
        Ok(plugin.replace_tool(Tool::from_spec(spec, async move |call, _| {
            inner.invoke(call, json!("wrapped")).await
        }))?)
    });
    let test = TestHost::start([echo("1"), wrapper]).await;
    assert_eq!(test.call("echo", no_input()).await.output["input"], "wrapped");
    test.rebuild([echo("1")]).await;
    assert_eq!(test.call("echo", no_input()).await.output["input"], json!({}));
    test.close().await;
}
