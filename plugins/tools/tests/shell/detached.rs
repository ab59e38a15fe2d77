//! Jobs that outlive their session.

use scopetree_host::{Session, SessionOptions};

use crate::support::*;

/// Starts a detached job and closes the session. Returns the job and the pids that it wrote.
async fn leave(t: &Fixture, script: &str) -> Result<(Value, Vec<u32>)> {
    let command = format!("echo before; echo $PPID $$ >pids; {script}");
    let mut reply =
        t.call("shell", json!({ "command": command, "detached": true, "background": true })).await;
    let pids = t.written_pids().await;
    t.session.close().await?;
    assert!(pids.iter().all(|pid| alive(*pid)));
    Ok((reply["job"].take(), pids))
}

async fn resume(t: &Fixture) -> Result<Session> {
    Ok(t.location.resume(t.session.id(), SessionOptions::new()).await?)
}

on_supervisor! {
    async fn one_that_still_runs_is_followed_again(t) {
        let (job, _) = leave(t, &format!("{GATE}; echo after; exit 7")).await?;
        let session = resume(t).await?;
        has(&call(&session, "job_list", json!({})).await["jobs"][0], json!({ "state": "running", "detached": true }));
        t.open_gate();
        let reply = call(&session, "job_wait", json!({ "jobs": [job] })).await;
        has(&reply["jobs"][0], json!({ "state": "failed", "exit_code": 7, "text": "before\nafter\n" }));
    }

    async fn one_that_ended_unseen_is_announced_with_its_true_exit(t) {
        let (job, pids) = leave(t, &format!("{GATE}; echo after; exit 7")).await?;
        t.open_gate();
        eventually(|| !alive(pids[0])).await;
        let [notice] = &resume(t).await?.take_notices().0[..] else { panic!("one notice") };
        has(&json!(notice), json!({ "job": job, "state": "failed", "exit_code": 7, "text": "before\nafter\n" }));
    }

    async fn one_that_was_found_again_can_be_stopped(t) {
        let (job, pids) = leave(t, GATE).await?;
        let reply = call(&resume(t).await?, "job_stop", json!({ "job": job })).await;
        has(&reply, json!({ "state": "stopped", "outcome": "stopped" }));
        assert_gone(&pids[1..]);
    }

    async fn the_daemon_of_one_that_has_ended_is_counted_and_stopped(t) {
        let command = "sleep 300 >/dev/null 2>&1 & echo $! >pids";
        let job = t.call("shell", json!({ "command": command, "detached": true })).await["job"].take();
        let daemon = t.written_pids().await;
        t.session.close().await?;
        let session = resume(t).await?;
        has(&call(&session, "job_list", json!({})).await["jobs"][0], json!({ "state": "completed", "live_processes": 1 }));
        assert!(alive(daemon[0]));
        let reply = call(&session, "job_stop", json!({ "job": job })).await;
        has(&reply, json!({ "outcome": "already_ended", "live_processes": 0 }));
        assert_gone(&daemon);
    }

    async fn process_groups_refuse_to_detach(t) {
        t.reconfigure(t.shell.clone().process_groups(true)).await;
        let refusal = t.refused("shell", json!({ "command": "true", "detached": true })).await;
        assert!(refusal.starts_with("unsupported") && refusal.contains("supervisor"), "{refusal}");
    }
}
