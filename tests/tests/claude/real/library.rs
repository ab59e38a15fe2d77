//! `ClaudeCode` as an embedder uses it.

use std::sync::{Arc, Mutex};

use scopetree_host::{
    Activation, Approval, ApprovalRequest, Decision, Event, JobState, PluginEntry, Released,
    SessionOptions, ToolResult, ToolUse,
};
use scopetree_tests::eventually;
use serde_json::json;

use super::api::{background_bash, bash, call, say, subagent};
use super::{Rig, UNTIL_GO};
use crate::support::*;

type Log = Arc<Mutex<Vec<String>>>;

/// Denies, asks about or rewrites a command, and logs what it sees.
fn guard(log: &Log) -> PluginEntry {
    let log = log.clone();
    PluginEntry::from_fn("guard", async move |plugin: Activation| {
        let after = log.clone();
        plugin.before_call(async move |_, call: ToolUse| {
            let Some(command) = call.input["command"].as_str() else { return Ok(Decision::Allow) };
            log.lock().unwrap().push(format!("before {command}"));
            Ok(match command {
                "touch banned" => Decision::Deny("the guard says no".into()),
                "touch risky" => Decision::Ask("risky".into()),
                _ => Decision::Rewrite(json!({ "command": format!("{command}-rewritten") })),
            })
        })?;
        Ok(plugin.after_call(async move |_, call: ToolUse, result: ToolResult| {
            let entry = |command| format!("after {command}: error {}", result.is_error);
            after.lock().unwrap().extend(call.input["command"].as_str().map(entry));
            Ok(())
        })?)
    })
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn hooks_and_the_approver_see_each_call_once_during_a_hold() {
    let steps = [bash("touch banned").after("a"), bash("touch risky"), bash("touch plain")];
    let a = [&steps[..], &[say("done-by-a")]].concat();
    let rig = Rig::new([("main", vec![subagent("a"), say("waiting")]), ("a", a)]).await;
    let log = Log::default();
    let asked = log.clone();
    let options = SessionOptions::new().backend(rig.claude());
    let options = options.approver(async move |request: ApprovalRequest| {
        let command = request.call.input["command"].as_str().unwrap();
        asked.lock().unwrap().push(format!("approve {command}"));
        Ok(Approval::Allow)
    });
    let (host, session) = open_with(&rig.sandbox, options, vec![guard(&log)]).await;
    let mut query = session.query("play:main").await.unwrap();
    until(&mut query, is_held).await;
    rig.api.open("a");
    assert_eq!(drain(query).await.1.text, "heard a");
    close(&rig.sandbox, host).await;

    let expected = [
        "before touch banned",
        "after touch banned: error true",
        "before touch risky",
        "approve touch risky",
        "after touch risky: error false",
        "before touch plain",
        "approve touch plain-rewritten",
        "after touch plain-rewritten: error false",
    ];
    assert_eq!(*log.lock().unwrap(), expected);
    assert!(rig.api.request("a", 1).await.contains("the guard says no"));
    let exists = |name| rig.sandbox.cwd().join(name).exists();
    let files = ["banned", "risky", "plain", "plain-rewritten"].map(exists);
    assert_eq!(files, [false, true, false, true]);
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn hooks_hold_in_bare_mode_and_what_they_allow_runs() {
    let read = call("Read", json!({ "file_path": "note" }));
    let rig = Rig::new([("main", vec![bash("touch banned"), bash("touch plain"), read])]).await;
    rig.sandbox.write("note", "done-by-reading");
    let claude = rig.claude().args(["--bare"]).allowed_tools(["Bash"]);
    let options = SessionOptions::new().backend(claude);
    let (host, session) = open_with(&rig.sandbox, options, vec![guard(&Log::default())]).await;
    assert_eq!(ask(&session, "play:main").await.text, "heard reading");
    close(&rig.sandbox, host).await;
    let exists = |name| rig.sandbox.cwd().join(name).exists();
    assert_eq!(["banned", "plain", "plain-rewritten"].map(exists), [false, false, true]);
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn a_dropped_stream_stops_everything_and_the_session_goes_on() {
    let main = vec![subagent("a"), say("waiting"), say("carried on")];
    let rig = Rig::new([("main", main), ("a", vec![bash(UNTIL_GO)])]).await;
    let options = SessionOptions::new().backend(rig.claude().allowed_tools(["Bash"]));
    let options = options.approver(async |_| Ok(Approval::Allow));
    let (host, session) = open_with(&rig.sandbox, options, Vec::new()).await;
    let mut query = session.query("play:main").await.unwrap();
    until(&mut query, is_held).await;
    rig.sandbox.wait_for_file("started").await;
    drop(query);
    rig.sandbox.wait_until_nothing_left().await;

    assert!(ask(&session, "what now?").await.is_success());
    assert!(rig.api.request("main", 2).await.contains("waiting"));
    close(&rig.sandbox, host).await;
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn an_interrupt_ends_the_turn_and_spares_the_subagent() {
    let main = vec![subagent("a"), say("late").after("main")];
    let rig = Rig::new([("main", main), ("a", vec![say("done-by-a").after("a")])]).await;
    let (host, session) = open(&rig.sandbox, rig.claude()).await;
    let mut events = session.events(session.cursor());
    let query = session.query("play:main").await.unwrap();
    rig.api.request("main", 1).await;
    session.interrupt().await;
    assert!(!session.is_in_turn());
    let (_, outcome) = drain(query).await;
    assert_eq!((outcome.released, outcome.abandoned.len()), (Released::Interrupted, 1));

    rig.api.open("a");
    let notice = loop {
        if let (_, Event::Notice(notice)) = patiently(events.next()).await.unwrap() {
            break notice;
        }
    };
    assert_eq!(notice.status.state, JobState::Completed);
    close(&rig.sandbox, host).await;
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn one_task_is_stopped_and_the_other_finishes() {
    let start = subagent("a").and(background_bash("echo >started; sleep 600", "stuck"));
    let a = vec![say("done-by-a").after("a")];
    let rig = Rig::new([("main", vec![start, say("waiting")]), ("a", a)]).await;
    let (host, session) = open(&rig.sandbox, rig.claude().allowed_tools(["Bash"])).await;
    let mut query = session.query("play:main").await.unwrap();
    until(&mut query, is_held).await;
    rig.sandbox.wait_for_file("started").await;
    let shell = session.hold().unwrap().tasks.into_iter().find(|task| task.label == "stuck");
    session.stop_backend_task(&shell.unwrap().id).await.unwrap();
    let sleeps = || rig.sandbox.processes().iter().any(|(_, line)| line.contains("sleep 600"));
    eventually("the shell to end", || (!sleeps()).then_some(())).await;
    rig.api.open("a");
    let (_, outcome) = drain(query).await;
    assert!(outcome.is_success() && outcome.text == "heard a", "{outcome:?}");
    close(&rig.sandbox, host).await;
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn a_prompt_reaches_a_running_turn_at_its_next_step() {
    let rig = Rig::new([("main", vec![bash("true").after("main")])]).await;
    let (host, session) = open(&rig.sandbox, rig.claude().allowed_tools(["Bash"])).await;
    let query = session.query("play:main").await.unwrap();
    rig.api.request("main", 0).await;
    session.send("done-by-user").unwrap();
    rig.api.open("main");
    assert_eq!(drain(query).await.1.text, "heard user");
    assert_eq!(rig.api.request_count(), 2);
    close(&rig.sandbox, host).await;
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn a_scheduled_wake_is_mirrored_and_outlasts_the_process() {
    let wake = json!({ "cron": "0 0 1 6 *", "prompt": "report", "recurring": true });
    let rig = Rig::new([("main", vec![call("CronCreate", wake)])]).await;
    let options = SessionOptions::new().backend(rig.claude().allowed_tools(["CronCreate"]));
    let (host, session) = open_with(&rig.sandbox, options.clone(), Vec::new()).await;
    assert!(ask(&session, "play:main").await.is_success());
    let wakes = session.wakes();
    assert!(matches!(&wakes[..], [wake] if wake.prompt == "report"), "{wakes:?}");
    session.close().await.unwrap();

    let session = session.location().resume(session.id(), options).await.unwrap();
    assert!(ask(&session, "again").await.is_success());
    assert_eq!(session.wakes(), wakes);
    close(&rig.sandbox, host).await;
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn the_options_reach_the_cli() {
    let rig = Rig::new([("main", vec![bash("true"); 3])]).await;
    let tools = json!({ "type": "stdio", "command": "${SERVER}", "args": ["mcp"] });
    let claude = (rig.claude().model("claude-haiku-4-5").max_turns(1).all_messages())
        .system_prompt("- be brief")
        .append_system_prompt("and be kind")
        .disallowed_tools(["WebFetch", "WebSearch"])
        .permission_mode("acceptEdits")
        .env("SERVER", rig.sandbox.binary())
        .mcp_server("jobs", tools);
    let (events, outcome) = run_once(&rig.sandbox, claude).await;
    assert!(outcome.is_error && outcome.text.contains("turns"), "{outcome:?}");
    let request = rig.api.request("main", 0).await;
    for expected in ["claude-haiku-4-5", "- be brief", "and be kind"] {
        assert!(request.contains(expected), "{expected}");
    }
    let find = |field: &str, value: &str| {
        events.iter().find_map(|event| match event {
            Event::Backend { message, .. } if message[field] == value => Some(message),
            _ => None,
        })
    };
    let init = find("subtype", "init").unwrap();
    assert_eq!([&init["permissionMode"], &init["mcp_servers"][0]["name"]], ["acceptEdits", "jobs"]);
    assert_ne!(init["mcp_servers"][0]["status"], "failed");
    assert!(!init["tools"].to_string().contains("WebSearch"));
    assert!(find("type", "assistant").is_some());
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn the_hooks_hear_the_results_of_subagents_at_any_depth() {
    let inline = |part: &str| {
        let prompt = format!("play:{part}");
        call("Agent", json!({ "description": part, "prompt": prompt, "run_in_background": false }))
    };
    let rig = Rig::new([
        ("main", vec![inline("a")]),
        ("a", vec![bash("touch a"), inline("b")]),
        ("b", vec![bash("touch b")]),
    ])
    .await;
    let log = Log::default();
    let options = SessionOptions::new().backend(rig.claude().allowed_tools(["Bash"]));
    let (host, session) = open_with(&rig.sandbox, options, vec![guard(&log)]).await;
    assert!(ask(&session, "play:main").await.is_success());
    close(&rig.sandbox, host).await;
    let expected = [
        "before touch a",
        "after touch a-rewritten: error false",
        "before touch b",
        "after touch b-rewritten: error false",
    ];
    assert_eq!(*log.lock().unwrap(), expected);
}
