//! `job_stop`, timeouts, and jobs whose owner ends.

use std::{collections::HashSet, time::Duration};

use futures::StreamExt;
use scopetree_host::{Deadlines, Ending, Host, JobSpec, Work, async_trait};
use scopetree_tools::Shell;

use crate::support::*;

on_both! {
    async fn a_stop_ends_the_tree_and_is_no_success(t) {
        let job = t.start("trap 'exit 0' TERM; (trap '' TERM; sleep 300 & echo $! $BASHPID $$ >pids; wait) & wait").await;
        let pids = t.written_pids().await;
        let reply = t.stop(&job).await;
        has(&reply, json!({ "state": "stopped", "outcome": "stopped", "survivors": [], "live_processes": 0 }));
        assert_gone(&pids);
        has(&t.stop(&job).await, json!({ "state": "stopped", "outcome": "already_ended", "duration_ms": reply["duration_ms"] }));
        assert!(t.notices().await.is_empty());
    }

    async fn a_stop_that_races_the_exit_has_one_state(t) {
        let race = async |round: u64| {
            let job = t.start("sleep 0.002; exit 1").await;
            tokio::time::sleep(Duration::from_millis(round % 16)).await;
            // The reply is not acknowledged, so the notice comes too.
            let reply = t.session.call_tool("job_stop", json!({ "job": job })).await.0.output;
            let state = if reply["outcome"] == "stopped" { "stopped" } else { "failed" };
            has(&reply, json!({ "state": state, "survivors": [] }));
            reply
        };
        let mut replies = futures::stream::iter(0..1000).map(race).buffer_unordered(4);
        let mut replied = Vec::new();
        while let Some(reply) = replies.next().await {
            replied.push(reply);
        }
        let mut announced = HashSet::new();
        while let notices @ [_, ..] = &t.notices().await[..] {
            for notice in notices {
                let reply = replied.iter().find(|reply| reply["job"] == notice["job"]).unwrap();
                has(notice, json!({ "state": reply["state"], "exit_code": reply["exit_code"] }));
                assert!(announced.insert(notice["job"].to_string()));
            }
        }
        assert_eq!(announced.len(), 1000);
    }

    async fn a_second_stop_shortens_the_grace_period(t) {
        let job = t.start("trap 'echo asked' TERM; echo ready; while :; do sleep 0.05; done").await;
        t.until(&job, "ready").await;
        let patient = t.call("job_stop", json!({ "job": job, "grace": "1h" }));
        let (patient, hasty) = tokio::join!(patient, async {
            t.until(&job, "asked").await;
            t.stop(&job).await
        });
        has(&patient, json!({ "state": "stopped", "outcome": "stopped", "signal": 9 }));
        has(&hasty, json!({ "state": "stopped", "survivors": [] }));
    }

    async fn a_timeout_stops_the_job(t) {
        let reply = t.call("shell", json!({ "command": "sleep 300", "timeout": "50ms" })).await;
        has(&reply, json!({ "state": "timed_out", "live_processes": 0 }));
    }

    async fn a_daemon_delays_no_notice_and_can_be_stopped(t) {
        let job = t.start("sleep 300 >/dev/null 2>&1 & echo $! >pids").await;
        t.ends(&job).await;
        has(&t.notices().await[0], json!({ "state": "completed", "live_processes": 1 }));
        has(&t.call("job_list", json!({})).await["jobs"][0], json!({ "live_processes": 1 }));
        has(&t.stop(&job).await, json!({ "state": "completed", "outcome": "already_ended", "live_processes": 0 }));
        assert_gone(&t.written_pids().await);
    }

    async fn everything_ends_with_the_session(t) {
        let daemon = t.text_of("sleep 300 >/dev/null 2>&1 & echo $!").await;
        let server = t.text_of("sleep 300 & echo $!").await;
        t.start("sleep 300 & echo $! $$ >pids; wait").await;
        let pids = [pids_in(&daemon), pids_in(&server), t.written_pids().await].concat();
        assert!(pids.len() == 4 && pids.iter().all(|pid| alive(*pid)));
        t.session.close().await?;
        assert_gone(&pids);
    }

    async fn a_cancelled_foreground_call_stops_its_command(t) {
        let pids = tokio::select! {
            _ = t.run("sleep 300 & echo $! $$ >pids; wait") => unreachable!(),
            pids = t.written_pids() => pids,
        };
        let job = t.call("job_list", json!({})).await["jobs"][0]["job"].take();
        has(&t.wait(&job).await, json!({ "state": "stopped" }));
        assert_gone(&pids);
    }
}

on_supervisor! {
    async fn a_timeout_reaches_what_left_the_session(t) {
        // The processes are listed by a second job, since a slow start may leave no time to write.
        let marker = format!("escapee{}", std::process::id());
        let escapee = format!("setsid bash -c 'exec -a {marker} sleep 300'");
        let command = format!("{escapee} & ({escapee} &); wait");
        has(&t.call("shell", json!({ "command": command, "timeout": 0.2 })).await, json!({ "state": "timed_out" }));
        assert_eq!(t.text_of(&format!("grep -lsa '^{marker}' /proc/[0-9]*/cmdline")).await, "");
    }

    async fn a_job_whose_supervisor_is_killed_is_lost(t) {
        let job = t.start(&format!("sleep 300 & echo $! $$ >pids; {GATE}; kill -KILL $PPID; wait")).await;
        let pids = t.written_pids().await;
        t.open_gate();
        let reply = t.wait(&job).await;
        has(&reply, json!({ "state": "lost", "exit_code": null }));
        assert!(reply["reason"].as_str().unwrap().contains("supervisor was killed"));
        assert_gone(&pids);
    }

    async fn a_stop_from_outside_the_host_is_reported_as_a_stop(t) {
        let command = "trap 'exit 0' TERM; echo ready; sleep 300 & wait";
        let ready = t.until(&t.start(command).await, "ready").await;
        let dir = std::path::Path::new(ready["log_path"].as_str().unwrap()).parent().unwrap();
        scopetree_process::Process::attach(t.host.scope(), dir).await?.stop(Duration::ZERO).await?;
        has(&t.wait(&ready["job"]).await, json!({ "state": "stopped" }));
    }
}

/// Its end comes long after a stop, as it does while the store fails.
struct Late;

#[async_trait]
impl Work for Late {
    async fn wait(&self) -> Ending {
        tokio::time::sleep(Duration::from_secs(100)).await;
        Ending::exited(0)
    }

    async fn stop(&self, _: Duration) -> Vec<String> {
        Vec::new()
    }
}

#[tokio::test(start_paused = true)]
async fn a_stop_whose_end_is_not_recorded_says_so_and_goes_on() {
    let scratch = tempfile::tempdir().unwrap();
    let host = Host::builder().deadlines(Deadlines::new().stop(Duration::from_secs(3600)));
    let t = Fixture::new(host, scratch.path().to_owned(), Shell::new()).await;
    let job = t.session.start_work(JobSpec::new("late"), async |_| Ok(Late)).await.unwrap();
    let refusal = t.refused("job_stop", json!({ "job": job.id() })).await;
    assert!(refusal.starts_with("failed") && refusal.contains("not recorded"), "{refusal}");
    has(&t.wait(&json!(job.id())).await, json!({ "state": "stopped" }));
    t.close().await;
}
