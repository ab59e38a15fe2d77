//! A program that misbehaves gives a clear error or is passed over, and never hangs the query.

use std::time::Duration;

use scopetree_claude::ClaudeCode;
use scopetree_host::{Released, SessionOptions};
use scopetree_tests::{Finished, sandbox};
use scopetree_tools::Permissions;

use crate::support::*;

async fn run(script: &str) -> Finished {
    let sandbox = sandbox!();
    let [script] = stand_in_args(&sandbox, script);
    let finished = sandbox.run(["run", "go", "--json", "--claude", "sh", "--", &script]).await;
    sandbox.assert_nothing_left();
    finished
}

#[track_caller]
fn assert_fails(finished: Finished, words: &[&str]) {
    let result = finished.expect_code(1).result();
    assert_eq!(result["is_error"], true);
    let text = result["text"].as_str().unwrap();
    assert!(words.iter().all(|word| text.contains(word)), "{text}");
}

#[tokio::test]
async fn a_missing_program_is_named() {
    let finished = sandbox!().run(["run", "go", "--json", "--claude", "./absent"]).await;
    assert_fails(finished, &["cannot start", "absent", "No such file"]);
}

#[tokio::test]
async fn a_crash_in_mid_turn_gives_the_signal_and_the_last_words() {
    let finished = run("begin; echo 'out of memory' >&2; kill -KILL $$").await;
    assert_fails(finished, &["SIGKILL", "before it finished its turn", "out of memory"]);
}

#[tokio::test]
async fn a_crash_is_seen_although_a_child_holds_the_output() {
    assert_fails(run("begin; sleep 300 & exit 7").await, &["exit status: 7"]);
}

#[tokio::test]
async fn a_clean_exit_without_a_result_is_a_failure() {
    assert_fails(run("begin").await, &["exit status: 0", "before it finished"]);
}

#[tokio::test]
async fn a_program_that_closes_its_output_is_stopped() {
    assert_fails(run("begin; exec sleep 300 >&-").await, &["closed its output"]);
}

#[tokio::test]
async fn a_crash_during_the_hold_marks_the_stale_answer() {
    let finished = run(r#"begin; tasks '[{"task_id":"a"}]'; result stale; exit 3"#).await;
    let result = finished.expect_code(1).result();
    assert_eq!(
        [&result["text"], &result["released"], &result["abandoned"][0]],
        ["stale", "ended", "a"]
    );
    assert!(result["error"].as_str().unwrap().contains("exit status: 3"));
}

#[tokio::test]
async fn lines_that_are_not_messages_are_passed_over_with_few_warnings() {
    let noise = r"printf '\377\376\n\n[1]\n'; yes 'npm warn' | head -n 500";
    let finished = run(&format!("begin; {noise}; finish done; stay")).await.expect_code(0);
    assert_eq!(finished.result()["text"], "done");
    assert_eq!(finished.events_of("warning").len(), 20);
}

#[tokio::test]
async fn a_line_cut_by_the_exit_is_no_answer() {
    let finished = run(r#"begin; printf '{"type":"result","result":"half'"#).await;
    assert_eq!(finished.events_of("warning").len(), 1);
    assert_fails(finished, &["result could not be read"]);
}

#[tokio::test]
async fn a_cut_result_fails_its_turn() {
    let finished = run(r#"begin; say '{"type":"result","result":"half'; state idle; stay"#).await;
    assert_fails(finished, &["result could not be read"]);
}

#[tokio::test]
async fn a_turn_that_goes_idle_without_a_result_fails() {
    assert_fails(run("begin; state idle; stay").await, &["without a result"]);
}

#[tokio::test]
async fn a_prompt_that_is_dropped_before_its_turn_begins_fails() {
    let finished = run(r#"hear '"role":"user"'; state running; state idle; stay"#).await;
    assert_fails(finished, &["without a result"]);
}

#[tokio::test]
async fn a_turn_that_goes_on_after_a_stray_idle_gives_its_answer() {
    // One write, and then a silence that outlasts the wait for a result.
    let script = r#"begin; say "$(state idle; say '{"type":"assistant"}')"
        sleep 2.5; finish done; stay"#;
    assert_eq!(run(script).await.expect_code(0).result()["text"], "done");
}

#[tokio::test]
async fn a_flood_on_stderr_blocks_nothing() {
    let finished = run("begin; head -c 50000000 /dev/zero >&2; finish done; stay").await;
    assert_eq!(finished.expect_code(0).result()["text"], "done");
}

#[tokio::test]
async fn a_refused_handshake_fails_the_query() {
    let refusal = r#"{"subtype":"error","request_id":"req_1","error":"no hooks"}"#;
    let script =
        format!(r#"begin; say '{{"type":"control_response","response":{refusal}}}'; stay"#);
    assert_fails(run(&script).await, &["initialize", "no hooks"]);
}

#[tokio::test]
async fn a_program_that_ignores_every_request_to_stop_is_killed() {
    let finished = run("trap '' TERM; begin; finish done; sleep 300").await;
    assert_eq!(finished.expect_code(0).result()["text"], "done");
}

#[tokio::test]
async fn a_silent_program_is_given_up_on() {
    let sandbox = sandbox!();
    let claude = stand_in(&sandbox, "stay").startup_limit(Duration::from_millis(50));
    let (_, outcome) = run_once(&sandbox, claude).await;
    assert!(outcome.is_error && outcome.text.contains("no message within 50ms"), "{outcome:?}");
}

#[tokio::test]
async fn a_line_of_20_mb_is_read() {
    let sandbox = sandbox!();
    let answer = "x".repeat(20_000_000);
    sandbox.write("line", format!(r#"{{"type":"result","is_error":false,"result":"{answer}"}}"#));
    let claude = stand_in(&sandbox, "begin; cat line; echo; state idle; stay");
    let (_, outcome) = run_once(&sandbox, claude).await;
    assert!(outcome.is_success() && outcome.text == answer);
}

#[tokio::test]
async fn a_line_without_an_end_is_refused_at_the_limit() {
    let sandbox = sandbox!();
    let (_, outcome) = run_once(&sandbox, stand_in(&sandbox, "begin; cat /dev/zero")).await;
    assert_eq!((outcome.is_error, outcome.released), (true, Released::Ended));
    assert!(outcome.text.contains("limit of 67108864 bytes"), "{outcome:?}");
}

#[tokio::test]
async fn a_turn_that_something_stopped_is_no_success() {
    let result = |fields: &str| {
        format!(r#"say '{{"type":"result","subtype":"success","is_error":false,{fields}}}'"#)
    };
    let by_prompt_hook = r#"say '{"type":"system","subtype":"informational","prevent_continuation":true,"content":"policy says no"}'"#;
    let cases = [
        (result(r#""result":"","terminal_reason":"hook_stopped""#), "hook_stopped"),
        (result(r#""result":"half","terminal_reason":"aborted_tools""#), "(aborted_tools): half"),
        (result(r#""result":"","terminal_reason":"novel""#), "novel"),
        (
            format!("{by_prompt_hook}; {}", result(r#""result":"x","num_turns":0"#)),
            "policy says no",
        ),
    ];
    for (script, words) in cases {
        assert_fails(run(&format!("begin; {script}; state idle; stay")).await, &[words]);
    }
}

#[tokio::test]
async fn a_bare_mode_is_refused_where_the_cli_cannot_ask_about_every_call() {
    let listing = r#"{"subtype":"success","request_id":"req_2","response":{"bareMode":{}}}"#;
    let confesses = format!(r#"say '{{"type":"control_response","response":{listing}}}'"#);
    let sandbox = sandbox!();
    let refuses =
        r#"say '{"type":"control_response","response":{"subtype":"error","request_id":"req_3"}}'"#;
    let claude = |before: &str| {
        stand_in(&sandbox, &format!("begin; {before}; {refuses}; finish done; stay"))
    };
    let ask_guarded = async |claude: ClaudeCode| {
        let guard = Permissions::new().deny(["Bash"]).into();
        let (host, session) =
            open_with(&sandbox, SessionOptions::new().backend(claude), vec![guard]).await;
        let outcome = ask(&session, "go").await;
        close(&sandbox, host).await;
        outcome
    };
    let ways: [&dyn Fn() -> ClaudeCode; 3] =
        [&|| claude(&confesses), &|| claude(":").args(["--bare"]), &|| {
            claude(":").env("CLAUDE_CODE_SIMPLE", "1")
        }];
    for bare in ways {
        let refused = ask_guarded(bare()).await;
        assert!(refused.is_error && refused.text.contains("bare mode"), "{refused:?}");
        assert!(ask_guarded(bare().allow_bare_mode()).await.is_success());
        assert!(run_once(&sandbox, bare()).await.1.is_success());
    }
}
