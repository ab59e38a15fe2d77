//! `notify_on` and `stall_after`.

use scopetree_host::{JobUpdate, UpdateReason};

use crate::support::*;

async fn next_updates(t: &Fixture) -> Vec<JobUpdate> {
    loop {
        let (updates, receipt) = t.session.take_updates();
        receipt.acknowledge().await.unwrap();
        if !updates.is_empty() {
            return updates;
        }
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
}

on_supervisor! {
    async fn matching_lines_and_prompts_are_told_once_and_the_notice_follows(t) {
        let command = format!("echo fine; printf 'error: go on? '; {GATE}; echo yes; echo fine; echo error 2");
        t.call("shell", json!({ "command": command, "background": true, "notify_on": "^error" })).await;
        let [first] = &next_updates(t).await[..] else { panic!("one job, one update") };
        assert_eq!(first.reason, UpdateReason::Matched);
        assert_eq!(first.text, "error: go on? \n");
        t.reconfigure(t.shell.clone()).await;
        t.open_gate();
        t.session.wait_for_notice().await;
        assert_eq!(t.session.take_updates().0[0].text, "error 2\n");
        has(&t.notices().await[0], json!({ "job": first.job, "state": "completed" }));
    }

    async fn a_flood_of_matches_gives_small_updates(t) {
        t.call("shell", json!({ "command": "seq 20000; sleep 300", "background": true, "notify_on": "." })).await;
        let update = next_updates(t).await.remove(0);
        assert!(update.text.starts_with("1\n2\n") && update.text.len() <= 4096, "{}", update.text);
    }

    async fn each_silence_is_told_once_with_the_last_output(t) {
        let command = format!("echo first; {GATE}; echo second; sleep 300");
        t.call("shell", json!({ "command": command, "background": true, "stall_after": "100ms" })).await;
        for last in ["first\n", "second\n"] {
            // A slow start is a silence too.
            while !next_updates(t).await.iter().any(|u| u.reason == UpdateReason::Stalled && u.text.ends_with(last)) {}
            tokio::time::sleep(std::time::Duration::from_millis(1300)).await;
            assert_eq!(t.session.take_updates().0, []);
            t.open_gate();
        }
    }

    async fn a_foreground_call_returns_at_its_first_update(t) {
        let stuck = json!({ "command": "sleep 300", "stall_after": "50ms", "wait": "1h" });
        has(&t.call("shell", stuck).await, json!({ "state": "running" }));
        assert_eq!(t.session.take_updates().0[0].reason, UpdateReason::Stalled);
    }

    async fn a_bad_trigger_starts_nothing(t) {
        for (name, value) in [("notify_on", "("), ("notify_on", ".{9000}"), ("stall_after", "0")] {
            let refusal = t.refused("shell", json!({ "command": "true", name: value })).await;
            assert!(refusal.starts_with("invalid_argument") && refusal.contains(name), "{refusal}");
        }
        assert!(t.session.jobs().await?.is_empty());
    }
}
