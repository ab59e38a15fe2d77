//! How a worker ends.

use std::time::Duration;

use scopetree_host::JobState;
use scopetree_tests::Signal;
use serde_json::json;

use crate::fleet::{Fleet, GATED, TREE, call, close, host, notice, submit};

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_killed_workers_job_is_lost_leaves_no_process_and_is_not_run_again() {
    let mut fleet = Fleet::start().await;
    let host = host(fleet.plugin().heartbeat_timeout(Duration::from_secs(10))).await;
    let job = submit(&host, TREE).await;
    call(&host, "job_wait", json!({ "jobs": [job], "until": "up" })).await;
    fleet.take_busy_worker().await.signal(Signal::KILL);
    fleet.until_no_job_process().await;

    let lost = notice(&host).await;
    assert_eq!((lost.status.state, &*lost.text), (JobState::Lost, "up\n"));
    assert!(lost.status.reason.unwrap().contains("its worker died"));

    // The other worker is there to run it again, if anything would.
    submit(&host, "true").await;
    assert_eq!(notice(&host).await.status.state, JobState::Completed);
    assert_eq!(fleet.lines("started", 1).await.len(), 1);
    close(host).await;
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn sigterm_lets_running_jobs_finish_and_leaves_new_ones_to_the_other_worker() {
    let mut fleet = Fleet::start().await;
    let host = host(fleet.plugin()).await;
    submit(&host, &format!("{GATED}; echo $SCOPETREE_WORKER")).await;
    let mut worker = fleet.take_busy_worker().await;
    worker.signal(Signal::TERM);
    assert!(worker.line().await.unwrap().starts_with("draining"));
    fleet.site.write("go", "");
    let drained = notice(&host).await;
    assert_eq!(drained.status.state, JobState::Completed);
    worker.finish().await.expect_code(143);

    for _ in 0..8 {
        submit(&host, "echo $SCOPETREE_WORKER").await;
        let next = notice(&host).await;
        assert!(next.status.state == JobState::Completed && next.text != drained.text, "{next:?}");
    }
    close(host).await;
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_second_signal_or_the_end_of_the_drain_stops_the_jobs_and_says_so() {
    let mut fleet = Fleet::without_workers().await;
    let host = host(fleet.plugin()).await;
    for (drain, again) in [("1h", true), ("0", false)] {
        fleet.add_worker(&["--drain", drain]).await;
        submit(&host, TREE).await;
        let mut worker = fleet.take_busy_worker().await;
        worker.signal(Signal::TERM);
        worker.line().await;
        if again {
            worker.signal(Signal::TERM);
        }
        assert_eq!(worker.finish().await.expect_code(143).stderr, "");
        assert_eq!(fleet.job_processes(), []);
        let status = notice(&host).await.status;
        assert_eq!(status.state, JobState::Failed);
        assert!(status.reason.unwrap().contains("shut down"));
        std::fs::remove_file(fleet.site.cwd().join("started")).unwrap();
    }
    close(host).await;
}
