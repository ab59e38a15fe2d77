//! What a result says when something other than an answer ends the run.

use scopetree_tests::{Running, Signal, sandbox};
use serde_json::json;

use crate::{GATE, background, has, shell_step};

#[tokio::test]
async fn a_service_and_a_leftover_process_are_named_as_stopped() {
    let sandbox = sandbox!();
    let script = shell_step("sleep 600", "background = true, kind = 'service'")
        + "[[step]]\ncall = [{ tool = 'shell', input.command = 'nohup sleep 600 >log 2>&1 &' }]\n\
           [[step]]\nsay = 'done'\n";
    let result = sandbox.run_script(&script, &[]).finish().await.expect_code(0).result();
    has(&result, json!({ "released": "settled", "abandoned": [] }));
    assert_eq!(result["stopped"].as_array().unwrap().len(), 2, "{result}");
    sandbox.assert_nothing_left();

    let view = sandbox.run(["run", "go", "--script", "script.toml"]).await.expect_code(0);
    assert_eq!(view.stdout.matches("stopped job_").count(), 2, "{}", view.stdout);
}

#[tokio::test]
async fn a_hang_up_that_was_ignored_at_the_start_stays_ignored() {
    let sandbox = sandbox!();
    sandbox.write("script.toml", background(GATE));
    let mut nohup = sandbox.program("nohup");
    nohup.arg(sandbox.binary()).args(["run", "go", "--json", "--script", "script.toml"]);
    let mut run = Running::start(&mut nohup);
    run.until("held").await;
    run.signal(Signal::HUP);
    sandbox.write("go", "");
    has(&run.finish().await.expect_code(0).result(), json!({ "released": "settled" }));
}

#[tokio::test]
async fn a_job_that_ended_while_the_host_was_suspended_has_not_timed_out() {
    let sandbox = sandbox!();
    let script = background(GATE).replace("background = true", "background = true, timeout = '2s'");
    let mut run = sandbox.run_script(&script, &[]);
    run.until("held").await;
    run.signal(Signal::STOP);
    sandbox.write("go", "");
    // The timeout must pass on the real clock.
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    run.signal(Signal::CONT);
    has(&run.until("notice").await, json!({ "state": "completed", "exit_code": 0 }));
    run.finish().await.expect_code(0);
}

#[tokio::test]
async fn a_state_directory_that_is_deleted_gives_a_warning_and_an_error() {
    let sandbox = sandbox!();
    let remove = format!("rm -r {}", sandbox.state().display());
    let run =
        sandbox.run_script(&(shell_step(&remove, "wait = '1h'") + "[[step]]\nsay = 'done'\n"), &[]);
    let finished = run.finish().await.expect_code(1);
    has(&finished.result(), json!({ "released": "ended", "code": "store", "is_error": true }));
    assert!(finished.events_of("warning")[0]["message"].as_str().unwrap().contains("deleted"));
    sandbox.assert_nothing_left();
}
