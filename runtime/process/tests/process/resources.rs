//! What a host spends on its processes, and gets back.

use std::fs;

use crate::support::*;

fn count(dir: &str) -> usize {
    fs::read_dir(dir).unwrap().count()
}

fn children() -> String {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    tasks.map(|task| fs::read_to_string(task.unwrap().path().join("children")).unwrap()).collect()
}

on! { [supervisor, namespace, watchdog, process_group]
    async fn finished_processes_hold_no_descriptor_and_leave_no_zombie(t) {
        if !t.alone(&["prlimit", "--nofile=128"]).await { return Ok(()) }
        let scope = t.scope.child("first");
        t.shell("true").spawn(&scope).await?;
        scope.close().await?;
        let (before, mut unread) = (count("/proc/self/fd"), Vec::new());
        for _ in 0..300 {
            unread.push(t.finish(t.shell("echo kept")).await?);
        }
        eventually(|| count("/proc/self/fd") == before && children().is_empty()).await;
        assert_eq!(text(&unread[0]), "kept\n");
    }

    async fn parked_processes_take_no_threads(t) {
        if !t.alone(&[]).await { return Ok(()) }
        let (threads, descriptors) = (count("/proc/self/task"), count("/proc/self/fd"));
        let scope = t.scope.child("parked");
        let mut pids = Vec::new();
        for _ in 0..200 {
            pids.push(t.shell("exec sleep 300").spawn(&scope).await?.pid());
        }
        assert_eq!(count("/proc/self/task"), threads);
        assert!(count("/proc/self/fd") <= descriptors + 401);
        scope.close().await?;
        assert_gone(&pids);
        assert!(count("/proc/self/fd") <= descriptors + 1, "only the supervisor's image stays open");
        assert_eq!(children(), "");
    }

    async fn a_job_is_ended_before_its_host_when_memory_runs_out(t) {
        let score = |pid: &str| -> i32 {
            fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).unwrap().trim().parse().unwrap()
        };
        let (process, own) = (t.start("exec sleep 300").await?, score("self"));
        assert_eq!(score(&process.pid().to_string()), 1000.min(own + 500));
        assert_eq!(score(&parent(process.pid()).to_string()), own, "its parent's is not raised");
    }

    async fn a_temporary_log_goes_with_its_last_handle(t) {
        let output = t.finish(t.shell("true")).await?.output().clone();
        let path = output.path();
        assert!(path.exists());
        drop(output);
        assert!(!path.parent().unwrap().exists());
    }
}
