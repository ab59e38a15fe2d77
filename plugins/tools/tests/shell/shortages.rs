//! A host that is short of descriptors, disk or rights.

use std::{
    fs::{self, File},
    path::Path,
};

use scopetree_host::Host;

use crate::support::*;

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

async fn on_both(wrapper: &str, body: impl AsyncFn(&Fixture) -> Result<()>) {
    if alone(wrapper) {
        run(false, &body).await;
        run(true, &body).await;
    }
}

#[tokio::test]
async fn results_that_nobody_reads_hold_no_descriptor() {
    on_both("prlimit --nofile=128", async |t| {
        t.run("true").await;
        eventually(|| t.session.live_jobs().is_empty()).await;
        let before = descriptors();
        for stdin in ["null", "pipe", "pty"].iter().cycle().take(500) {
            let input = json!({ "command": "true", "stdin": stdin, "background": true });
            t.ends(&t.call("shell", input).await["job"]).await;
        }
        // The first job may still have had its socket when they were counted.
        eventually(|| descriptors() <= before).await;
        let list = t.call("job_list", json!({})).await;
        assert!(list["jobs"].as_array().unwrap().iter().all(|job| job["state"] == "completed"));
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn with_no_free_descriptors_a_start_is_refused_and_other_jobs_go_on() {
    on_both("prlimit --nofile=64", async |t| {
        let other = t.start(&format!("{GATE}; echo fine")).await;
        let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        let refusal = t.refused("shell", json!({ "command": "true" })).await;
        assert!(
            refusal.starts_with("limit_reached") && refusal.contains("open files"),
            "{refusal}"
        );
        drop(hoard);
        t.open_gate();
        let reply = t.wait(&other).await;
        assert_eq!(text(&reply), "fine\n");
        let logs = Path::new(reply["log_path"].as_str().unwrap()).ancestors().nth(2).unwrap();
        assert_eq!(fs::read_dir(logs)?.count(), 1, "the refused job left a directory");
        assert_eq!(t.call("job_list", json!({})).await["jobs"].as_array().unwrap().len(), 1);
        Ok(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs root, to mount a small disk in a namespace of its own"]
async fn on_a_full_disk_a_job_keeps_its_exit_and_says_what_was_lost() {
    on_both("unshare --mount", async |outer| {
        let mount = "mkdir state && mount -t tmpfs -o size=256k,nr_inodes=32 small state";
        assert_eq!(outer.text_of(mount).await, "");
        let host = Host::builder().state_dir(outer.dir.join("state"));
        let t = Fixture::new(host, outer.dir.clone(), outer.shell.clone()).await;
        let reply = t.run("seq 500000 && cd /").await;
        has(&reply, json!({ "state": "completed", "exit_code": 0, "more": false }));
        assert!(reply["dropped_bytes"].as_u64().unwrap() > 3_000_000);
        assert!(reply["reason"].as_str().unwrap().contains("No space left"));
        outer.run("touch state/{1..32}").await;
        let refusal = t.refused("shell", json!({ "command": "true" })).await;
        assert!(refusal.contains("No space left"), "{refusal}");
        t.close().await;
        assert_eq!(outer.text_of("umount state").await, "");
        Ok(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs root, to start a process that the host may not signal"]
async fn a_stop_with_a_survivor_is_incomplete_and_the_job_failed() {
    on_both("setpriv --bounding-set=-kill", async |t| {
        let command = "setpriv --reuid=65534 sh -c 'echo ready $$; exec cat' <&0 &";
        let input = json!({ "command": command, "stdin": "pipe", "background": true });
        let ready = t.until(&t.call("shell", input).await["job"], r"ready \d+\n").await;
        let pid = pids_in(text(&ready))[0];
        eventually(|| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "cat\n").await;
        let expected = json!({
            "state": "failed", "outcome": "incomplete", "live_processes": 1,
            "survivors": [format!("cat (pid {pid})")],
        });
        has(&t.stop(&ready["job"]).await, expected);
        // The host cannot end it, but the end of its input does.
        t.session.close().await.unwrap_err();
        eventually(|| !alive(pid)).await;
        Ok(())
    })
    .await;
}
