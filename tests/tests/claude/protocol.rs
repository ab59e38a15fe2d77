//! Orders of messages that the real CLI cannot be made to produce on demand.

use std::time::Duration;

use scopetree_host::{
    Activation, ErrorCode, Event, PluginEntry, Released, SessionOptions, ToolResult,
};
use scopetree_tests::{PATIENCE, sandbox};
use serde_json::json;
use tokio::sync::mpsc;

use crate::support::*;

#[tokio::test]
async fn only_a_valid_snapshot_ends_a_hold() {
    let sandbox = sandbox!();
    let script = r#"begin; tasks '[{"task_id":"a"}]'
        tasks null; tasks '{}'; tasks '[{"id":"a"}]'; tasks '[{"task_id":"b"},7]'
        hook '"Stop"'; hook '"Stop","background_tasks":"none"'
        hook '"SubagentStop","background_tasks":[]'
        finish stale; hook '"Stop","background_tasks":[]'; init; finish final; stay"#;
    let (events, outcome) = run_once(&sandbox, stand_in(&sandbox, script)).await;
    assert!(outcome.is_success() && outcome.text == "final", "{outcome:?}");
    assert!(events.iter().any(|e| matches!(e, Event::Held { jobs, .. } if *jobs == ["a".into()])));
}

#[tokio::test]
async fn an_ambient_task_holds_nothing() {
    let sandbox = sandbox!();
    let script = r#"begin; tasks '[{"task_id":"a","ambient":true}]'
        hook '"Stop","background_tasks":[{"id":"a"}]'; finish done; stay"#;
    assert!(run_once(&sandbox, stand_in(&sandbox, script)).await.1.is_success());
}

#[tokio::test]
async fn a_blank_result_replaces_no_real_one() {
    let sandbox = sandbox!();
    let script = r#"begin; result real; init
        say '{"type":"result","subtype":"success","is_error":false,"result":"","num_turns":0}'"#;
    assert_eq!(run_once(&sandbox, stand_in(&sandbox, script)).await.1.text, "real");
}

#[tokio::test]
async fn without_state_events_the_quiet_time_confirms() {
    let sandbox = sandbox!();
    let claude =
        stand_in(&sandbox, "init; result done; stay").quiet_time(Duration::from_millis(20));
    assert!(run_once(&sandbox, claude).await.1.is_success());
}

#[tokio::test]
async fn with_state_events_the_quiet_time_confirms_nothing() {
    let sandbox = sandbox!();
    let script = "begin; result stale; init; finish final; stay";
    let claude = stand_in(&sandbox, script).quiet_time(Duration::ZERO);
    assert_eq!(run_once(&sandbox, claude).await.1.text, "final");
}

#[tokio::test]
async fn unknown_messages_pass_whole_and_unknown_requests_are_refused() {
    let sandbox = sandbox!();
    let novel = json!({ "type": "novel", "field": { "deep": [1] } });
    let script = format!(
        r#"begin; say '{novel}'; ask q '{{"subtype":"novel"}}'; hear '"error"'; finish done; stay"#
    );
    let (events, outcome) = run_once(&sandbox, stand_in(&sandbox, &script)).await;
    assert!(outcome.is_success());
    assert!(events.contains(&Event::backend(&outcome.session, novel)));
}

#[tokio::test]
async fn wakes_are_mirrored_apart_from_the_tasks() {
    let sandbox = sandbox!();
    let wake = r#"{"id":"w","schedule":"0 0 1 6 *","recurring":true,"prompt":"report"}"#;
    let script = format!(
        r#"begin; hook '"Stop","background_tasks":7,"session_crons":[{wake}]'; finish one
        begin; hook '"Stop","background_tasks":[],"session_crons":[{{"id":"x"}}]'; finish two
        begin; hook '"Stop","session_crons":[]'; finish three; stay"#
    );
    let (host, session) = open(&sandbox, stand_in(&sandbox, &script)).await;
    for expected in [&["w"][..], &["w"], &[]] {
        assert!(ask(&session, "go").await.is_success());
        let mirrored: Vec<_> = session.wakes().into_iter().filter_map(|w| w.mirror_of).collect();
        assert_eq!(mirrored, expected);
    }
    close(&sandbox, host).await;
}

#[tokio::test]
async fn a_running_turn_is_not_taken_for_the_answer_to_a_new_query() {
    let sandbox = sandbox!();
    let script = r#"begin; finish first; init; say '{"type":"marker"}'
        until [ -e go ]; do sleep 0.01; done; finish unasked; begin; finish second; stay"#;
    let (host, session) = open(&sandbox, stand_in(&sandbox, script)).await;
    let mut events = session.events(session.cursor());
    assert_eq!(ask(&session, "one").await.text, "first");
    let marker = Event::backend(session.id(), json!({ "type": "marker" }));
    while patiently(events.next()).await.unwrap().1 != marker {}
    let query = session.query("two").await.unwrap();
    sandbox.write("go", "");
    assert_eq!(drain(query).await.1.text, "second");
    close(&sandbox, host).await;
}

#[tokio::test]
async fn a_withdrawn_request_drops_its_approver_and_a_waiting_one_blocks_nothing() {
    let sandbox = sandbox!();
    let script = r#"begin; ask q '{"subtype":"can_use_tool","tool_name":"Bash","input":{}}'
        hook '"Stop"'; until [ -e go ]; do sleep 0.01; done
        say '{"type":"control_cancel_request","request_id":"q"}'; stay"#;
    let (approvals, mut asked) = mpsc::channel(1);
    let options =
        SessionOptions::new().backend(stand_in(&sandbox, script)).approver(async move |_| {
            let (_alive, dropped) = tokio::sync::oneshot::channel::<()>();
            approvals.send(dropped).await?;
            std::future::pending().await
        });
    let (host, session) = open_with(&sandbox, options, Vec::new()).await;
    session.send("go").unwrap();
    let dropped = patiently(asked.recv()).await.unwrap();
    sandbox.write("go", "");
    assert!(patiently(dropped).await.is_err());
    assert!(session.is_in_turn());
    close(&sandbox, host).await;
}

#[tokio::test]
async fn the_hooks_hear_of_a_call_that_was_cut_off() {
    let sandbox = sandbox!();
    let script = r#"begin; hook '"PreToolUse","tool_name":"Bash","tool_input":{}'; exit 1"#;
    let (results, mut heard) = mpsc::channel(4);
    let audit = PluginEntry::from_fn("audit", async move |plugin: Activation| {
        Ok(plugin
            .after_call(async move |_, _, result: ToolResult| Ok(results.send(result).await?))?)
    });
    let options = SessionOptions::new().backend(stand_in(&sandbox, script));
    let (host, session) = open_with(&sandbox, options, vec![audit]).await;
    assert!(ask(&session, "go").await.is_error);
    close(&sandbox, host).await;
    assert_eq!(heard.try_recv().unwrap().error_code(), Some(ErrorCode::Cancelled));
}

#[tokio::test]
async fn the_turn_limit_counts_replies_across_turns() {
    let sandbox = sandbox!();
    let script = r#"reply() { say '{"type":"assistant","message":{"id":"'$1'","content":"hi"}}'; }
        begin; reply a; reply a; result one; init; reply b; result two; init; reply c; stay"#;
    let options = SessionOptions::new().backend(stand_in(&sandbox, script)).max_turns(2);
    let (host, session) = open_with(&sandbox, options, Vec::new()).await;
    let outcome = ask(&session, "go").await;
    assert_eq!((&*outcome.text, outcome.released), ("two", Released::Ended));
    assert!(outcome.error.unwrap().contains("limit of 2 turns"));
    close(&sandbox, host).await;
}

#[tokio::test]
async fn people_see_each_turn_on_a_line_of_its_own() {
    let sandbox = sandbox!();
    let script = r#"reply() { say '{"type":"assistant","message":{"content":"'$1'"}}'; }
        begin; reply stale; result stale; init; reply final; finish final; stay"#;
    let [script] = stand_in_args(&sandbox, script);
    let finished = sandbox.run(["run", "go", "--claude", "sh", "--", &script]).await.expect_code(0);
    assert!(finished.stdout.contains("stale\nfinal\n"), "{}", finished.stdout);
}

#[tokio::test]
async fn the_cli_is_asked_to_end_and_its_input_is_closed() {
    let sandbox = sandbox!();
    let script = "trap '' TERM; begin; finish done; cat >input; echo closed >>input";
    run_once(&sandbox, stand_in(&sandbox, script)).await;
    let input = sandbox.wait_for_file("input").await;
    let positions = ["interrupt", "end_session", "closed"].map(|word| input.find(word).unwrap());
    assert!(positions.is_sorted(), "{input}");
}

#[tokio::test]
async fn an_empty_prompt_gives_the_answer_so_far() {
    let sandbox = sandbox!();
    let claude = stand_in(&sandbox, "begin; finish done; stay").quiet_time(PATIENCE);
    let (host, session) = open(&sandbox, claude).await;
    assert!(ask(&session, "").await.text.contains("no prompt"));
    ask(&session, "go").await;
    let again = ask(&session, "").await;
    assert_eq!((&*again.text, again.released), ("done", Released::Settled));
    close(&sandbox, host).await;
}
