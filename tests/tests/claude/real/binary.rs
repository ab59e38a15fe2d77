//! `scopetree run --claude`, and the cookbook's program.

use scopetree_tests::{Finished, Running, Signal};
use serde_json::json;

use super::api::{background_bash, bash, fail, say, subagent};
use super::{PIXEL, Rig, UNTIL_GO, record};

const ALL: &[&str] = &["--allow", "all"];

impl Rig {
    async fn end(&self, run: Running, code: i32, fixture: &str) -> Finished {
        let finished = run.finish().await.expect_code(code);
        self.sandbox.assert_nothing_left();
        record::save(&self.sandbox, fixture);
        finished
    }

    /// A subagent and a shell that never end, and a `nohup` child. The turn ends at gate `stuck`.
    async fn stuck() -> Self {
        let shells = background_bash("echo >shell; sleep 600", "stuck")
            .and(bash("nohup sh -c 'echo >nohup; sleep 600' >/dev/null 2>&1 &"));
        let main = vec![subagent("a").and(shells), say("waiting").after("stuck")];
        Self::new([("main", main), ("a", vec![bash(UNTIL_GO)])]).await
    }

    async fn run_until_stuck(&self, flags: &[&str]) -> Running {
        let mut run = self.run(&[ALL, flags].concat(), &[]);
        for file in ["shell", "nohup", "started"] {
            self.sandbox.wait_for_file(file).await;
        }
        self.api.open("stuck");
        run.until("held").await;
        run
    }
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn one_subagent() {
    let main = vec![subagent("a"), say("waiting")];
    let rig = Rig::new([("main", main), ("a", vec![say("done-by-a").after("a")])]).await;
    let mut run = rig.run(&[], &[]);
    let held = run.until("held").await;
    rig.api.open("a");
    let finished = rig.end(run, 0, "one_subagent").await;
    let result = finished.result();
    assert_eq!([&result["text"], &result["released"]], ["heard a", "settled"]);
    assert_eq!(result["usage"]["input_tokens"], 100 * rig.api.request_count());
    let [notice] = &finished.events_of("notice")[..] else { panic!("{}", finished.stdout) };
    assert_eq!([&notice["job"], &notice["state"]], [&held["jobs"][0], &json!("completed")]);
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn two_subagents_that_overlap() {
    let rig = Rig::new([
        (
            "main",
            vec![subagent("a").and(subagent("b")), say("waiting"), say("stale").after("main")],
        ),
        ("a", vec![say("done-by-a").after("a")]),
        ("b", vec![say("done-by-b").after("b")]),
    ])
    .await;
    let mut run = rig.run(&[], &[]);
    run.until("held").await;
    rig.api.open("a");
    run.until("notice").await;
    rig.api.request("main", 2).await;
    rig.api.open("b");
    run.until("notice").await;
    rig.api.open("main");
    assert_eq!(rig.end(run, 0, "overlap").await.result()["text"], "heard a b");
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn tasks_that_end_during_the_last_model_call() {
    let rig = Rig::new([
        ("main", vec![subagent("a").and(subagent("b")), say("stale").after("main")]),
        ("a", vec![say("done-by-a").after("both")]),
        ("b", vec![say("done-by-b").after("both")]),
    ])
    .await;
    let mut run = rig.run(&[], &[]);
    rig.api.request("main", 1).await;
    rig.api.open("both");
    run.until("notice").await;
    run.until("notice").await;
    rig.api.open("main");
    assert_eq!(rig.end(run, 0, "last_model_call").await.result()["text"], "heard a b");
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn a_subagent_that_leaves_a_shell_behind() {
    let shell = background_bash(UNTIL_GO, "nested").after("a");
    let rig = Rig::new([
        ("main", vec![subagent("a"), say("waiting"), say("stale")]),
        ("a", vec![shell, say("a waits"), say("done-by-a")]),
    ])
    .await;
    let mut run = rig.run(ALL, &[]);
    run.until("held").await;
    rig.api.open("a");
    run.until("held").await;
    rig.sandbox.write("go", "");
    assert_eq!(rig.end(run, 0, "nested_shell").await.result()["text"], "heard a");
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn a_permission_request_after_the_first_result() {
    let cases: [(&[&str], &[&str], _); 3] = [
        (&[], &[], false),
        (&[], &["--allowedTools", "Bash"], true),
        (&["--allow", "Bash"], &[], true),
    ];
    for (flags, claude_flags, allowed) in cases {
        let rig = Rig::new([
            ("main", vec![subagent("a"), say("waiting")]),
            ("a", vec![bash("touch marker").after("a"), say("done-by-a")]),
        ])
        .await;
        let mut run = rig.run(flags, claude_flags);
        run.until("held").await;
        rig.api.open("a");
        assert_eq!(rig.end(run, 0, "late_permission").await.result()["text"], "heard a");
        assert_eq!(rig.sandbox.cwd().join("marker").exists(), allowed);
        assert_eq!(rig.api.request("a", 1).await.contains("--allow Bash"), !allowed);
    }
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn a_denied_tool_does_not_run_in_bare_mode() {
    for rule in ["Bash", "Ba*"] {
        let rig = Rig::new([("main", vec![bash("touch marker"), say("done")])]).await;
        rig.sandbox.write_config(format!("[[plugin]]\nid = 'permissions'\ndeny = ['{rule}']"));
        let own = ["--bare", "--allowedTools", "Bash", "--disallowedTools", "Edit"];
        rig.run(ALL, &own).finish().await.expect_code(0);
        assert!(!rig.sandbox.cwd().join("marker").exists());
        let request = rig.api.request("main", 0).await;
        let offers = |tool: &str| request.contains(&format!(r#""name":"{tool}""#));
        assert_eq!(["Read", "Edit", "Bash"].map(offers), [true, false, rule == "Ba*"]);
    }
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn a_denial_that_a_reload_adds_holds_in_bare_mode() {
    let main = vec![bash("touch before"), bash("touch after").after("denied"), say("done")];
    let rig = Rig::new([("main", main)]).await;
    let mut run = rig.run(&[], &["--bare", "--allowedTools", "Bash"]);
    rig.api.request("main", 1).await;
    rig.sandbox.write_config("[[plugin]]\nid = 'permissions'\ndeny = ['Bash']");
    run.until_event(|event| event["message"].to_string().contains("asks about every call")).await;
    rig.api.open("denied");
    run.finish().await.expect_code(0);
    assert_eq!(
        ["before", "after"].map(|file| rig.sandbox.cwd().join(file).exists()),
        [true, false]
    );
    assert!(rig.api.request("main", 2).await.contains("the user has denied"));
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn the_clis_own_ask_rule_needs_a_person() {
    for rule in ["Bash", "Bash(touch *)"] {
        let rig = Rig::new([("main", vec![bash("touch marker"), say("done")])]).await;
        let settings = json!({"permissions": {"ask": [rule]}}).to_string();
        rig.run(&["--allow", "Bash"], &["--settings", &settings]).finish().await.expect_code(0);
        assert!(!rig.sandbox.cwd().join("marker").exists());
        assert!(rig.api.request("main", 1).await.contains("wants a person"));
    }
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn a_turn_that_the_clis_own_hook_stops_is_an_error() {
    for event in ["PreToolUse", "UserPromptSubmit"] {
        let rig = Rig::new([("main", vec![bash("true"), say("done")])]).await;
        let stop = json!({"type": "command", "command": r#"echo '{"continue":false}'"#});
        let settings = json!({"hooks": {event: [{"hooks": [stop]}]}}).to_string();
        let result =
            rig.run(ALL, &["--settings", &settings]).finish().await.expect_code(1).result();
        assert!(result["text"].as_str().unwrap().contains("hook_stopped"), "{result}");
    }
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn an_attached_image_reaches_the_api() {
    let rig = Rig::new([("main", vec![say("seen")])]).await;
    rig.sandbox.write("dot.gif", PIXEL);
    rig.run(&["--attach", "dot.gif"], &[]).finish().await.expect_code(0);
    assert!(rig.api.request("main", 0).await.contains(r#""media_type":"image/"#));
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn an_api_error() {
    let rig = Rig::new([("main", vec![fail()])]).await;
    let result = rig.end(rig.run(&[], &[]), 1, "api_error").await.result();
    assert_eq!(result["is_error"], true);
    assert!(result["text"].as_str().unwrap().contains("scripted failure"), "{result}");
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn the_ceiling() {
    let rig = Rig::stuck().await;
    let run = rig.run_until_stuck(&["--ceiling", "300ms"]).await;
    let result = rig.end(run, 3, "ceiling").await.result();
    assert_eq!([&result["text"], &result["released"]], ["waiting", "ceiling"]);
    assert_eq!(result["abandoned"].as_array().unwrap().len(), 2);
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn a_killed_host() {
    let rig = Rig::stuck().await;
    let mut run = rig.run_until_stuck(&[]).await;
    run.signal(Signal::KILL);
    assert_eq!(run.exit_code().await, None);
    rig.sandbox.wait_until_nothing_left().await;
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI"]
async fn a_resumed_session_keeps_its_conversation_and_pays_only_for_itself() {
    let rig = Rig::new([("main", vec![say("first"), say("second")])]).await;
    let first = rig.run(&[], &[]).finish().await.expect_code(0).result();
    let run = rig.run(&["--resume", first["session"].as_str().unwrap()], &[]);
    let second = run.finish().await.expect_code(0).result();
    assert_eq!(second["text"], "second");
    assert_eq!(second["usage"], first["usage"]);
    rig.sandbox.assert_nothing_left();
}

#[tokio::test]
#[ignore = "needs the Claude Code CLI, and the cookbook's programs built"]
async fn the_cookbook_program() {
    let main = vec![subagent("a"), say("waiting")];
    let rig = Rig::new([("main", main), ("a", vec![say("done-by-a").after("a")])]).await;
    let mut command = rig.sandbox.program(std::env::var_os("SCOPETREE_TEST_CLAUDE_QUERY").unwrap());
    command.arg("play:main").arg(&rig.program);
    let run = rig.start(command);
    run.until_stderr("holding the answer").await;
    rig.api.open("a");
    assert_eq!(run.finish().await.expect_code(0).stdout, "heard a\n");
    rig.sandbox.assert_nothing_left();
}
