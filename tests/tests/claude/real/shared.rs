//! The host's tools and instructions in the CLI.

use std::sync::{Arc, Mutex};

use scopetree_host::{
    Activation, Decision, NoArguments, PluginEntry, SessionOptions, Tool, ToolCall, ToolUse,
};
use scopetree_tests::eventually;
use scopetree_tools::Shell;
use serde_json::{Value, json};

use super::api::{Step, call, say};
use super::{PIXEL, Rig, UNTIL_GO};
use crate::support::*;

fn shared(tool: &str, input: Value) -> Step {
    call(&format!("mcp__scopetree__{tool}"), input)
}

fn shell(command: &str, background: bool) -> Step {
    shared("shell", json!({ "command": command, "background": background }))
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn a_shared_job_holds_the_query_and_its_notice_comes_once() {
    let job = shell(&format!("{UNTIL_GO}; cat go"), true);
    let rig = Rig::new([("main", vec![shell("echo early", false).and(job), say("waiting")])]).await;
    let mut run = rig.run(&["--share-tools", "--allow", "shell"], &[]);
    let held = run.until("held").await;
    rig.sandbox.write("go", "done-by-job");
    let finished = run.finish().await.expect_code(0);
    rig.sandbox.assert_nothing_left();
    let result = finished.result();
    assert_eq!([&result["text"], &result["released"]], ["heard job", "settled"]);
    let [notice] = &finished.events_of("notice")[..] else { panic!("{}", finished.stdout) };
    assert_eq!(held["jobs"], json!([notice["job"]]));
    assert!(rig.api.request("main", 1).await.contains(r#""text":"early\n""#));
    assert_eq!(rig.api.request_count(), 3);
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn a_shared_tool_needs_the_hosts_permission() {
    let rig = Rig::new([("main", vec![shell("touch marker", false), say("done")])]).await;
    let own = ["--allowedTools", "mcp__scopetree__shell"];
    rig.run(&["--share-tools"], &own).finish().await.expect_code(0);
    assert!(!rig.sandbox.cwd().join("marker").exists());
    assert!(rig.api.request("main", 1).await.contains("--allow shell"));
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn an_interrupt_stops_a_shared_foreground_command() {
    let rig = Rig::new([("main", vec![shell("echo >started; sleep 600", false)])]).await;
    let options = SessionOptions::new().backend(rig.claude().share_tools());
    let (host, session) = open_with(&rig.sandbox, options, vec![Shell::new().into()]).await;
    let _query = session.query("play:main").await.unwrap();
    rig.sandbox.wait_for_file("started").await;
    session.interrupt().await;
    eventually("the job to stop", || session.live_jobs().is_empty().then_some(())).await;
    close(&rig.sandbox, host).await;
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn instructions_new_tools_and_images_arrive_and_hooks_see_a_call_once() {
    let log = Arc::new(Mutex::new(Vec::new()));
    let (before, after) = (log.clone(), log.clone());
    let guide = PluginEntry::from_fn("guide", async move |plugin: Activation| {
        plugin.instructions("Mind the gap.")?;
        plugin.tool(Tool::new("pause", "Pauses.", async |_, _: NoArguments| Ok(())))?;
        plugin.before_call(async move |_, call: ToolUse| {
            before.lock().unwrap().push(format!("before {}", call.tool));
            Ok(Decision::Allow)
        })?;
        Ok(plugin.after_call(async move |_, call: ToolUse, _| {
            after.lock().unwrap().push(format!("after {}", call.tool));
            Ok(())
        })?)
    });
    let camera = PluginEntry::from_fn("camera", async |plugin: Activation| {
        let snap = async |call: ToolCall, _: NoArguments| {
            Ok(json!({ "images": [call.session().store_image(PIXEL).await?] }))
        };
        Ok(plugin.tool(Tool::new("snap", "Takes a picture.", snap))?)
    });
    let steps = [shared("pause", json!({})).after("rebuilt"), shared("snap", json!({}))];
    let rig = Rig::new([("main", steps.into())]).await;
    let claude = rig.claude().share_tools().args(["--append-system-prompt", "Be kind."]);
    let options = SessionOptions::new().backend(claude);
    let (host, session) = open_with(&rig.sandbox, options, vec![guide.clone()]).await;
    let query = session.query("play:main").await.unwrap();
    let first = rig.api.request("main", 0).await;
    assert!(first.contains("Be kind.") && first.contains("Mind the gap."), "{first}");
    host.rebuild([guide, camera]).await;
    rig.api.open("rebuilt");
    assert!(drain(query).await.1.is_success());
    close(&rig.sandbox, host).await;
    assert!(rig.api.request("main", 2).await.contains(r#""media_type":"image/"#));
    assert_eq!(*log.lock().unwrap(), ["before pause", "after pause", "before snap", "after snap"]);
}
