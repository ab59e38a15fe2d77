//! `job_wait`, and the notices that it replaces.

use crate::support::*;

on_both! {
    async fn results_that_a_wait_collected_are_not_announced_again(t) {
        let mut jobs = Vec::new();
        for number in 0..5 {
            let reply = t.call("shell", json!({ "command": format!("echo {number}"), "background": true })).await;
            has(&reply, json!({ "state": "running", "text": "" }));
            jobs.push(reply["job"].clone());
        }
        let reply = t.call("job_wait", json!({ "jobs": jobs[..4] })).await;
        assert_eq!(reply["jobs"].as_array().unwrap().iter().map(text).collect::<String>(), "0\n1\n2\n3\n");
        t.ends(&jobs[4]).await;
        let [notice] = &t.notices().await[..] else { panic!("one job was not waited for") };
        has(notice, json!({ "job": jobs[4], "exit_code": 0, "text": "4\n" }));
    }

    async fn any_returns_at_the_first_end_and_a_timeout_stops_nothing(t) {
        let jobs = [t.start(GATE).await, t.start("exit 2").await];
        let reply = t.call("job_wait", json!({ "jobs": jobs, "mode": "any" })).await;
        assert_eq!(reply["reason"], "ended");
        has(&reply["jobs"][0], json!({ "state": "running" }));
        has(&reply["jobs"][1], json!({ "state": "failed", "exit_code": 2 }));
        assert_eq!(t.call("job_wait", json!({ "jobs": jobs, "timeout": "10ms" })).await["reason"], "timeout");
        t.open_gate();
        has(&t.wait(&jobs[0]).await, json!({ "state": "completed" }));
    }

    async fn until_matches_old_output_and_across_reads(t) {
        let job = t.start(&format!("seq 50000; printf 'listening on '; {GATE}; printf 80; sleep 300")).await;
        t.until(&job, "listening").await;
        has(&t.until(&job, "^7\n8$").await, json!({ "matched": "7\n8" }));
        let (reply, ()) = tokio::join!(t.until(&job, r"^listening on \d+"), async { t.open_gate() });
        has(&reply, json!({ "matched": "listening on 80", "state": "running" }));
    }

    async fn until_sees_a_line_that_replaces_a_progress_bar(t) {
        let job = t.start(&format!(r"printf '50%%\r'; {GATE}; echo done")).await;
        t.until(&job, "50%").await;
        let (reply, ()) = tokio::join!(biased; t.until(&job, "^done$"), async {
            // A whole job's time, in which the wait reads the unfinished line.
            t.run("true").await;
            t.open_gate();
        });
        has(&reply, json!({ "matched": "done" }));
    }

    async fn until_gives_way_to_the_jobs_end(t) {
        let job = t.start("echo crashed; exit 1").await;
        let reply = t.call("job_wait", json!({ "jobs": [job], "until": "ready" })).await;
        assert_eq!((&reply["reason"], text(&reply["jobs"][0])), (&json!("ended"), "crashed\n"));
    }

    async fn a_background_job_lasts_while_a_child_holds_its_output(t) {
        let job = t.start(&format!("echo a; ({GATE}; echo b) & exit 0")).await;
        let handle = t.session.job(job.as_str().unwrap()).await?;
        eventually(|| handle.status().leader_exited).await;
        has(&json!(handle.status()), json!({ "state": "running", "kind": "task", "exit_code": 0 }));
        t.open_gate();
        has(&t.wait(&job).await, json!({ "state": "completed", "text": "a\nb\n" }));
    }
}

on_supervisor! {
    async fn one_reply_for_many_jobs_stays_within_its_size(t) {
        let jobs = [t.start("seq 20000").await, t.start("seq 20000").await, t.start("seq 20000").await];
        let reply = t.call("job_wait", json!({ "jobs": jobs })).await;
        let texts: Vec<_> = reply["jobs"].as_array().unwrap().iter().map(text).collect();
        assert!(texts.concat().len() <= 32 << 10 && texts.iter().all(|text| text.ends_with("\n20000\n")));
    }

    async fn calls_that_wait_neither_delay_a_rebuild_nor_suffer_from_it(t) {
        let job = t.start(&format!("{GATE}; echo background")).await;
        let command = format!("echo $$ >pids; {GATE}; echo foreground");
        let (waited, ran, ()) = tokio::join!(t.wait(&job), t.run(&command), async {
            t.written_pids().await;
            assert_eq!(t.location.activate([scopetree_tools::Jobs::new().into()]).await.unwrap().closed, ["jobs", "shell"]);
            t.open_gate();
        });
        assert_eq!([&waited, &ran].map(text), ["background\n", "foreground\n"]);
    }

    async fn until_with_new_passes_over_what_was_read(t) {
        let job = t.start(&format!("echo ready 1; {GATE}; echo ready 2; sleep 300")).await;
        t.until(&job, "ready 1\n").await;
        let mut again = json!({ "jobs": [job], "until": r"ready \d", "new": true, "timeout": 0 });
        assert_eq!(t.call("job_wait", again.clone()).await["reason"], "timeout");
        t.open_gate();
        again["timeout"] = json!("5m");
        has(&t.call("job_wait", again).await["jobs"][0], json!({ "matched": "ready 2" }));
    }

    async fn a_cancelled_wait_stops_nothing(t) {
        let job = t.start(GATE).await;
        tokio::select! { _ = t.wait(&job) => unreachable!(), _ = t.run("true") => {} }
        t.open_gate();
        t.ends(&job).await;
        has(&t.notices().await[0], json!({ "state": "completed" }));
    }
}
