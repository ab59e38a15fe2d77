use scopetree_tests::{Finished, Sandbox, sandbox};
use serde_json::{Value, json};

use crate::support::*;

const DETACHED: &str = ", detached = true";

async fn status(sandbox: &Sandbox, job: &str) -> Value {
    json(sandbox, &["jobs"]).await.into_iter().find(|status| status["job"] == job).unwrap()
}

async fn resume(sandbox: &Sandbox, session: &str) -> Finished {
    let args = ["run", "--json", "--script", "script.toml", "--resume", session];
    sandbox.run(args).await.expect_code(0)
}

fn noticed_states(finished: &Finished, job: &str) -> Vec<String> {
    let notices = finished.events_of("notice");
    notices.iter().filter(|it| it["job"] == job).map(|it| text(&it["state"])).collect()
}

#[tokio::test]
async fn a_live_hosts_job_is_listed_followed_and_left_alone() {
    let sandbox = sandbox!();
    let Held { run, session, job } = Held::by_shell(&sandbox, GATED, "", &[]).await;
    let [seen] = &until_json(&sandbox, &["jobs"], "containment").await[..] else { panic!() };
    assert_eq!((&seen["state"], &seen["session"]), (&json!("running"), &json!(session)));
    assert!(seen["live_processes"].as_u64() > Some(0) && seen["host"].is_string(), "{seen}");
    assert_eq!(until_shown(&sandbox, &["jobs", "logs", &job], "first").await, "first\n");

    let mut follow = sandbox.start(["jobs", "logs", &job, "--follow"]);
    assert_eq!(follow.line().await.unwrap(), "first");
    sandbox.write("gate", "");
    let followed = follow.finish().await.expect_code(0);
    assert_eq!((&*followed.stdout, &*followed.stderr), ("first\nsecond\n", ""));
    assert_eq!(noticed_states(&run.finish().await.expect_code(0), &job), ["failed"]);

    assert_eq!(status(&sandbox, &job).await["exit_code"], 7);
    assert!(stdout(&sandbox, &["jobs"]).await.contains(&format!("{job}  failed (exit 7)")));
    let stop = &json(&sandbox, &["jobs", "stop", &job]).await[0];
    assert_eq!((&stop["outcome"], &stop["state"]), (&json!("already_ended"), &json!("failed")));
}

#[tokio::test]
async fn stopping_a_live_hosts_job_tells_its_agent_once() {
    let sandbox = sandbox!();
    let Held { run, job, .. } = Held::by_shell(&sandbox, GATED, "", &[]).await;
    let stop = &json(&sandbox, &["jobs", "stop", &job]).await[0];
    assert_eq!((&stop["outcome"], &stop["state"]), (&json!("stopped"), &json!("stopped")));
    let finished = run.finish().await.expect_code(0);
    assert_eq!(noticed_states(&finished, &job), ["stopped"]);
    assert_eq!(finished.result()["text"], "it is stopped");
    sandbox.assert_nothing_left();
}

#[tokio::test]
async fn a_dead_hosts_job_is_lost_and_its_notice_still_waits() {
    let sandbox = sandbox!();
    let mut held = Held::by_shell(&sandbox, GATED, "", &[]).await;
    let mut follow = sandbox.start(["jobs", "logs", "-f", &held.job]);
    assert_eq!(follow.line().await.unwrap(), "first");
    held.kill_host().await;
    follow.finish().await.expect_code(0);
    assert_eq!(status(&sandbox, &held.job).await["state"], "lost");
    assert_eq!(noticed_states(&resume(&sandbox, &held.session).await, &held.job), ["lost"]);
}

#[tokio::test]
async fn a_job_is_settled_although_its_directory_is_gone() {
    let sandbox = sandbox!();
    sandbox.write("project/file", "");
    let command = "echo first; echo > ../started; sleep 600";
    let mut held = Held::by_shell(&sandbox, command, "", &["--cwd", "project"]).await;
    until_shown(&sandbox, &["jobs", "logs", &held.job], "first").await;
    held.kill_host().await;
    std::fs::remove_dir_all(sandbox.cwd().join("project")).unwrap();
    assert_eq!(status(&sandbox, &held.job).await["state"], "lost");
    assert_eq!(stdout(&sandbox, &["jobs", "logs", &held.job]).await, "first\n");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_detached_job_is_followed_to_its_true_exit() {
    let sandbox = sandbox!();
    let mut held = Held::by_shell(&sandbox, GATED, DETACHED, &[]).await;
    held.kill_host().await;
    let seen = status(&sandbox, &held.job).await;
    assert_eq!((&seen["state"], &seen["host"]), (&json!("running"), &Value::Null));
    assert!(seen["live_processes"].as_u64() > Some(0), "{seen}");

    let mut follow = sandbox.start(["jobs", "logs", &held.job, "--follow"]);
    assert_eq!(follow.line().await.unwrap(), "first");
    sandbox.write("gate", "");
    assert_eq!(follow.finish().await.expect_code(0).stdout, "first\nsecond\n");
    let seen = status(&sandbox, &held.job).await;
    assert_eq!((&seen["state"], &seen["exit_code"]), (&json!("failed"), &json!(7)));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_detached_job_with_no_host_is_stopped_and_announced_on_resume() {
    let sandbox = sandbox!();
    let mut held = Held::by_shell(&sandbox, GATED, DETACHED, &[]).await;
    held.kill_host().await;
    assert_eq!(json(&sandbox, &["jobs", "stop", &held.job]).await[0]["outcome"], "stopped");
    sandbox.wait_until_nothing_left().await;
    assert_eq!(status(&sandbox, &held.job).await["state"], "stopped");
    assert_eq!(noticed_states(&resume(&sandbox, &held.session).await, &held.job), ["stopped"]);
}

#[tokio::test]
async fn a_dead_hosts_subagent_and_its_stop_await_the_resume() {
    let sandbox = sandbox!();
    let mut held = Held::by_script(&sandbox, &subagent_script(), &[]).await;
    held.kill_host().await;
    let shown = stdout(&sandbox, &["jobs"]).await;
    assert!(
        shown.contains(&format!("{}  awaits resume", held.job)) && shown.contains("lost"),
        "{shown}"
    );
    let followed = sandbox.run(["jobs", "logs", "-f", &held.job]).await.expect_code(0);
    assert!(followed.stderr.contains("has not ended"), "{}", followed.stderr);
    let stop = sandbox.run(["jobs", "stop", &held.job]).await.expect_code(1);
    assert!(stop.stderr.contains("the stop is recorded"), "{}", stop.stderr);
    assert_eq!(noticed_states(&resume(&sandbox, &held.session).await, &held.job), ["stopped"]);
}

#[tokio::test]
async fn a_long_log_is_printed_whole_and_a_deleted_one_says_so() {
    let sandbox = sandbox!();
    let command = format!("seq 100000; {GATED}");
    let Held { run, job, .. } = Held::by_shell(&sandbox, &command, "", &[]).await;
    sandbox.write("gate", "");
    run.finish().await.expect_code(0);
    let numbers: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    assert!(stdout(&sandbox, &["jobs", "logs", &job]).await == numbers + "first\nsecond\n");

    let mut head = sandbox.start(["jobs", "logs", &job]);
    head.close_stdout();
    assert_eq!(head.exit_code().await, Some(0));

    std::fs::remove_dir_all(sandbox.state().join("jobs").join(&job)).unwrap();
    let tail = sandbox.run(["jobs", "logs", &job]).await.expect_code(0);
    assert!(tail.stdout.ends_with("second\n") && tail.stderr.contains("only its end"), "{tail:?}");
}

#[tokio::test]
async fn the_config_is_not_read() {
    let sandbox = sandbox!();
    let mut held = Held::by_shell(&sandbox, GATED, "", &[]).await;
    held.kill_host().await;
    let config = sandbox.write_config("[[plugin]]\nid = 'audit'\npath = 'audit.jsonl'");
    for args in [&["jobs"][..], &["jobs", "logs", &held.job], &["jobs", "stop", &held.job]] {
        stdout(&sandbox, args).await;
    }
    assert!(!config.with_file_name("audit.jsonl").exists());
    sandbox.write_config("not TOML");
    assert_eq!(status(&sandbox, &held.job).await["state"], "lost");
}

#[tokio::test]
async fn an_unknown_job_is_bad_usage_and_looking_creates_nothing() {
    let sandbox = sandbox!();
    assert!(stdout(&sandbox, &["jobs"]).await.starts_with("no jobs in "));
    assert_eq!(stdout(&sandbox, &["jobs", "--json"]).await, "");
    for action in ["logs", "stop"] {
        let stderr = sandbox.run(["jobs", action, "job_nope"]).await.expect_code(2).stderr;
        assert!(stderr.contains("there is no job job_nope"), "{stderr}");
    }
    assert!(!sandbox.state().exists());
    assert!(stdout(&sandbox, &["jobs", "--state", "."]).await.starts_with("no jobs in "));
    assert!(!sandbox.cwd().join("store.db").exists());
}
