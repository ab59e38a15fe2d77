//! However a run ends, no process is left.

use std::process::Stdio;

use scopetree_tests::{Running, Sandbox, Signal, eventually, sandbox};
use serde_json::json;

use crate::{ENDLESS, background, has, shell_step};

async fn started(sandbox: &Sandbox, script: &str, args: &[&str]) -> Running {
    let run = sandbox.run_script(script, args);
    sandbox.wait_for_file("up").await;
    // The binary, the shell and two sleeps: so the later check that none is left can fail.
    // A process in mid-exec shows no environment, so one look may miss it.
    let all_seen = || sandbox.processes().len() >= 4 || cfg!(not(target_os = "linux"));
    eventually("the job's processes", || all_seen().then_some(())).await;
    run
}

/// Says more than a pipe holds once the endless job is up, and is then held.
fn flooding(arguments: &str) -> String {
    shell_step(ENDLESS, arguments)
        + "[[step]]\n[[step.call]]\ntool = 'shell'\n\
           input.command = 'until [ -e up ]; do sleep 0.01; done'\n"
        + &format!("[[step]]\nsay = '{}'\n", "x".repeat(400_000))
}

#[tokio::test]
async fn a_signal_during_a_hold_gives_a_result_and_its_exit_code() {
    // Under `nohup`, the binary would inherit an ignored SIGHUP. A handled one is reset for it.
    let _handled = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup()).unwrap();
    for (signal, code) in [(Signal::INT, 130), (Signal::TERM, 143), (Signal::HUP, 129)] {
        let sandbox = sandbox!();
        let mut run = started(&sandbox, &background(ENDLESS), &[]).await;
        let held = run.until("held").await;
        run.signal(signal);
        let result = run.finish().await.expect_code(code).result();
        has(
            &result,
            json!({ "text": "early", "released": "interrupted", "abandoned": held["jobs"] }),
        );
        sandbox.assert_nothing_left();
    }
}

#[tokio::test]
async fn a_signal_stops_a_foreground_call_of_a_subagent() {
    let sandbox = sandbox!();
    let script = "[[step]]\ncall = [{ tool = 'subagent', input.prompt = 'work' }]\n\
                  [[subagent]]\nprompt = 'work'\n"
        .to_owned()
        + &shell_step(ENDLESS, "wait = '1h'").replace("[[step", "[[subagent.step");
    let run = started(&sandbox, &script, &[]).await;
    run.signal(Signal::INT);
    has(&run.finish().await.expect_code(130).result(), json!({ "released": "interrupted" }));
    sandbox.assert_nothing_left();
}

#[tokio::test]
async fn a_second_signal_does_not_cut_the_cleanup_short() {
    let sandbox = sandbox!();
    let stubborn = "trap 'echo > asked' TERM; echo > up; until [ -e go ]; do sleep 0.01; done";
    let run = sandbox.run_script(&background(stubborn), &[]);
    sandbox.wait_for_file("up").await;
    run.signal(Signal::TERM);
    sandbox.wait_for_file("asked").await;
    run.signal(Signal::INT);
    sandbox.write("go", "");
    assert_eq!(run.finish().await.expect_code(143).result()["released"], "interrupted");
    sandbox.assert_nothing_left();
}

#[tokio::test]
async fn a_signal_ends_the_wait_for_a_prompt() {
    let sandbox = sandbox!();
    sandbox.write("script.toml", "[[step]]\nsay = 'hi'");
    let mut command = sandbox.command(["run", "--script", "script.toml"]);
    let mut run = Running::start(command.stdin(Stdio::piped()));
    // More than a pipe holds, so this returns only once the run is reading.
    run.send(vec![b'x'; 1 << 20]).await;
    run.signal(Signal::INT);
    run.finish().await.expect_code(130);
}

#[tokio::test]
async fn a_closed_stdout_ends_even_a_silent_hold() {
    let sandbox = sandbox!();
    let mut run = started(&sandbox, &background(ENDLESS), &["--ceiling", "none"]).await;
    run.until("held").await;
    run.close_stdout();
    let done = run.finish().await.expect_code(1);
    assert!(done.stderr.starts_with("error: cannot write to stdout"), "{}", done.stderr);
    sandbox.assert_nothing_left();
}

#[tokio::test]
async fn stdout_may_close_after_any_line() {
    for lines in 0..5 {
        let sandbox = sandbox!();
        let mut run = sandbox.run_script(&background(ENDLESS), &["--ceiling", "none"]);
        for _ in 0..lines {
            run.line().await.unwrap();
        }
        run.close_stdout();
        run.finish().await.expect_code(1);
        sandbox.assert_nothing_left();
    }
}

#[tokio::test]
async fn a_stalled_reader_keeps_no_process_alive_and_loses_no_result() {
    let cases = [
        ("background = true", "ceiling", 3),
        ("background = true, kind = 'service'", "settled", 0),
    ];
    for (arguments, released, code) in cases {
        let sandbox = sandbox!();
        let run = sandbox.run_script(&flooding(arguments), &["--ceiling", "100ms"]);
        sandbox.wait_for_file("up").await;
        eventually("only the binary", || (sandbox.processes().len() <= 1).then_some(())).await;
        let result = run.finish().await.expect_code(code).result();
        assert_eq!(result["released"], released);
        assert_eq!(result["text"].as_str().unwrap().len(), 400_000);
    }
}

#[tokio::test]
async fn a_signal_works_while_the_reader_stalls() {
    let sandbox = sandbox!();
    let mut run = started(&sandbox, &flooding("background = true"), &["--ceiling", "none"]).await;
    run.until_event(|event| event["output"]["state"] == "completed").await;
    run.signal(Signal::TERM);
    assert_eq!(run.exit_code().await, Some(143));
    sandbox.assert_nothing_left();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn even_sigkill_leaves_nothing() {
    let sandbox = sandbox!();
    let mut run = started(&sandbox, &background(ENDLESS), &[]).await;
    run.signal(Signal::KILL);
    assert_eq!(run.exit_code().await, None);
    sandbox.wait_until_nothing_left().await;
}
