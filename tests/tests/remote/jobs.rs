//! The tools, on remote jobs.

use std::time::Duration;

use scopetree_host::{ErrorCode, JobState};
use serde_json::json;

use crate::fleet::{Fleet, GATED, QUEUE, TREE, call, close, host, notice, submit};

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_command_runs_on_a_worker_and_gives_its_exit_and_output() {
    let fleet = Fleet::start().await;
    let host = host(fleet.plugin()).await;
    let run = async |mut input: serde_json::Value| {
        input["queue"] = QUEUE.into();
        call(&host, "shell", input).await
    };
    fleet.site.write("sub/file", "there\n");

    let command = r#"cat file; printf '\e[31m%s\e[0m\n' "$A" "[$TEMPORAL_API_KEY]" >&2; exit 3"#;
    let reply = run(json!({ "command": command, "cwd": "sub", "env": { "A": "é '$x'" } })).await;
    assert_eq!((&reply["state"], &reply["exit_code"]), (&json!("failed"), &json!(3)), "{reply}");
    assert_eq!(reply["text"], "there\né '$x'\n[]\n");
    assert!(reply["containment"].as_str().unwrap().starts_with("supervisor on worker"));

    assert_eq!(run(json!({ "command": "kill -KILL $$" })).await["signal"], 9);

    let reply = run(json!({ "command": "true", "cwd": "missing" })).await;
    assert_eq!(reply["state"], "failed");
    assert!(reply["reason"].as_str().unwrap().contains("missing"), "{reply}");

    let reply = run(json!({ "command": "setsid sleep 600 >/dev/null 2>&1 &" })).await;
    assert_eq!((&reply["state"], &reply["live_processes"]), (&json!("completed"), &json!(0)));
    assert_eq!(fleet.job_processes(), []);

    assert_eq!(run(json!({ "command": TREE, "timeout": "2s" })).await["state"], "timed_out");
    assert_eq!(fleet.job_processes(), []);

    let local = call(&host, "shell", json!({ "command": "echo [$SCOPETREE_WORKER]" })).await;
    assert_eq!(local["text"], "[]\n");
    close(host).await;
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn output_can_be_read_and_awaited_while_the_job_runs() {
    let fleet = Fleet::start().await;
    let host = host(fleet.plugin()).await;
    let job = submit(&host, &format!("echo ready; {GATED}; echo done")).await;
    let waited = call(&host, "job_wait", json!({ "jobs": [job], "until": "ready" })).await;
    assert_eq!(waited["reason"], "matched");
    let read = call(&host, "job_output", json!({ "job": job, "cursor": 2 })).await;
    assert_eq!((&read["text"], &read["next_cursor"]), (&json!("ady\n"), &json!(6)));
    assert!(read["state"] == "running" && read["live_processes"] != 0, "{read}");

    let refused = host.call("job_input", json!({ "job": job, "text": "y\n" })).await;
    assert_eq!(refused.error_code(), Some(ErrorCode::Unsupported));

    fleet.site.write("go", "");
    let ended = &call(&host, "job_wait", json!({ "jobs": [job] })).await["jobs"][0];
    assert_eq!((&ended["state"], &ended["text"]), (&json!("completed"), &json!("done\n")));
    close(host).await;
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_stop_ends_the_whole_tree_after_the_grace_that_was_asked_for() {
    let fleet = Fleet::start().await;
    let host = host(fleet.plugin()).await;
    let job = submit(&host, &format!("trap '' TERM; {TREE}")).await;
    fleet.lines("started", 1).await;
    let stop = call(&host, "job_stop", json!({ "job": job, "grace": 0 })).await;
    assert_eq!((&stop["state"], &stop["outcome"]), (&json!("stopped"), &json!("stopped")));
    assert_eq!(stop["signal"], 9);
    assert_eq!(fleet.job_processes(), []);

    // The cleanup outlasts the default grace.
    let job = submit(&host, &format!("trap 'sleep 4; echo tidy; exit' TERM; {GATED}")).await;
    fleet.lines("started", 2).await;
    let stop = call(&host, "job_stop", json!({ "job": job, "grace": "1m" })).await;
    assert_eq!(stop["state"], "stopped");
    let read = call(&host, "job_output", json!({ "job": job, "cursor": 0 })).await;
    assert!(read["text"].as_str().unwrap().ends_with("tidy\n"), "{read}");

    submit(&host, TREE).await;
    fleet.lines("started", 3).await;
    host.close().await;
    assert_eq!(fleet.job_processes(), []);
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_later_stop_cuts_a_long_grace_short() {
    let fleet = Fleet::start().await;
    let host = host(fleet.plugin()).await;
    let job = submit(&host, &format!("trap 'echo >> asked' TERM; {GATED}")).await;
    fleet.lines("started", 1).await;
    let patient = call(&host, "job_stop", json!({ "job": job, "grace": "1h" }));
    let hurried = async {
        fleet.lines("asked", 1).await;
        call(&host, "job_stop", json!({ "job": job, "grace": 0 })).await
    };
    let (patient, _) = tokio::join!(patient, hurried);
    assert_eq!(patient["outcome"], "incomplete", "{patient}");
    fleet.until_no_job_process().await;
    host.close().await;
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_flood_of_output_keeps_its_end_and_counts_the_rest() {
    let fleet = Fleet::start().await;
    let host = host(fleet.plugin()).await;
    // NUL is the byte that JSON makes longest.
    let job = submit(&host, "head -c 300000000 /dev/zero; echo the end").await;
    let notice = notice(&host).await;
    assert_eq!((notice.status.state, &*notice.text), (JobState::Completed, "the end\n"));
    let read = call(&host, "job_output", json!({ "job": job })).await;
    assert_eq!(read["next_cursor"], 300_000_008);
    assert_eq!(read["dropped_bytes"], 300_000_008 - (256 << 10));
    close(host).await;
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_job_that_no_worker_took_never_runs() {
    let mut fleet = Fleet::without_workers().await;
    let impatient = host(fleet.plugin().queue_timeout(Duration::from_secs(1))).await;
    submit(&impatient, "echo late >> ran").await;
    let status = notice(&impatient).await.status;
    assert_eq!(status.state, JobState::Failed);
    assert!(status.reason.unwrap().contains("no worker on queue \"builds\""));
    close(impatient).await;

    let host = host(fleet.plugin()).await;
    let job = submit(&host, "echo stopped >> ran").await;
    assert_eq!(call(&host, "job_stop", json!({ "job": job })).await["outcome"], "stopped");

    submit(&host, "echo waited >> ran").await;
    fleet.add_worker(&[]).await;
    assert_eq!(notice(&host).await.status.state, JobState::Completed);
    assert_eq!(fleet.lines("ran", 1).await, ["waited"]);
    close(host).await;
}
