//! A job's states (invariant 5).

use std::time::Duration;

use scopetree_host::testing::{TestHost, host_builder};
use scopetree_host::*;
use serde_json::json;
use tokio::sync::Notify;

use crate::support::*;

/// Exits 0 when it is asked to stop, unless something survives.
#[derive(Default)]
struct Obliging {
    asked: Notify,
    survivors: Vec<String>,
}

#[async_trait]
impl Work for Obliging {
    async fn wait(&self) -> Ending {
        self.asked.notified().await;
        Ending::exited(0)
    }

    async fn stop(&self, _: Duration) -> Vec<String> {
        self.asked.notify_one();
        self.survivors.clone()
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_or_a_panic_fails_the_job_and_is_announced() {
    let test = TestHost::start([]).await;
    test.session().start_job(JobSpec::new("a"), async |_| anyhow::bail!("no disk")).await.unwrap();
    test.session().start_job(JobSpec::new("b"), async |_| panic!("oops")).await.unwrap();
    for text in ["no disk", "oops"] {
        let notice = test.next_notice().await;
        assert!(
            notice.status.state == JobState::Failed && notice.text.contains(text),
            "{notice:?}"
        );
    }
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_stopped_job_stays_stopped_although_it_exits_0_and_fails_with_survivors() {
    let test = TestHost::start([]).await;
    let cases = [
        (vec![], JobState::Stopped, StopOutcome::Stopped),
        (vec!["pid 7".to_owned()], JobState::Failed, StopOutcome::Incomplete),
    ];
    for (survivors, state, outcome) in cases {
        let work = Obliging { survivors: survivors.clone(), ..Obliging::default() };
        let job = test.session().start_work(JobSpec::new("x"), async |_| Ok(work)).await.unwrap();
        let report = job.stop(secs(1)).await;
        assert_eq!(
            (report.status.state, report.outcome, &report.survivors),
            (state, outcome, &survivors)
        );
        assert_eq!(test.next_notice().await.status, report.status);
    }
    test.close().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_stop_that_races_the_end_agrees_with_the_notice_and_the_list() {
    let test = TestHost::start([]).await;
    for round in 0..1000 {
        let body = async move |_| {
            for _ in 0..round % 40 {
                tokio::task::yield_now().await;
            }
            Ok(String::new())
        };
        let job = test.session().start_job(JobSpec::new("x"), body).await.unwrap();
        let report = job.stop(secs(1)).await;
        let stopped = report.outcome == StopOutcome::Stopped;
        assert_eq!(
            report.status.state,
            if stopped { JobState::Stopped } else { JobState::Completed }
        );
        assert_eq!(test.next_notice().await.status, report.status);
        assert_eq!(test.host().store().job(job.id()).await.unwrap().unwrap().status, report.status);
    }
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_timeout_stops_the_job_and_its_cleanup_comes_before_the_notice() {
    let (test, log) = (TestHost::start([]).await, Log::default());
    let cleanup = log.clone();
    let body = async move |scope: scopetree::Scope| {
        scope.defer(async move |_| cleanup.note(slept(2).await?))?;
        slept(999).await
    };
    test.session().start_job(JobSpec::new("x").timeout(secs(5)), body).await.unwrap();
    let status = test.next_notice().await.status;
    assert_eq!(
        (status.state, status.duration_ms, log.take()),
        (JobState::TimedOut, 7000, vec!["slept 2".into()])
    );
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn work_that_will_not_stop_is_failed_and_named() {
    let test = TestHost::start([]).await;
    let body = async |scope: scopetree::Scope| Ok(scope.uninterruptible(slept(25)).await?);
    let job = test.session().start_job(JobSpec::new("x"), body).await.unwrap();
    pass(1).await;
    let report = job.stop(secs(1)).await;
    assert_eq!((report.status.state, report.outcome), (JobState::Failed, StopOutcome::Incomplete));
    assert!(report.survivors[0].contains(job.id().as_str()));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_launch_that_fails_leaves_no_job_unless_nobody_heard_the_error() {
    let test = TestHost::start([]).await;
    let launch = async |_| -> anyhow::Result<Obliging> {
        pass(2).await;
        Err(Error::new(ErrorCode::CwdNotFound, "no such place").into())
    };
    let error = test.session().start_work(JobSpec::new("x"), launch).await.unwrap_err();
    assert_eq!((error.code(), &*error.to_string()), (ErrorCode::CwdNotFound, "no such place"));
    assert_eq!((states(test.session()).await, test.notices().await), (vec![], vec![]));

    tokio::time::timeout(secs(1), test.session().start_work(JobSpec::new("x"), launch))
        .await
        .unwrap_err();
    assert_eq!(test.next_notice().await.status.reason.as_deref(), Some("no such place"));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_over_gets_no_directory_that_nothing_would_delete() {
    let test = TestHost::start([]).await;
    let (kept, context) = tokio::sync::oneshot::channel();
    let launch = async |job: JobContext| -> anyhow::Result<Obliging> {
        let dir = job.dir_async().await?;
        assert!(dir.is_dir() && dir == job.dir()?);
        kept.send((job, dir)).unwrap();
        anyhow::bail!("it cannot start")
    };
    test.session().start_work(JobSpec::new("x"), launch).await.unwrap_err();
    let (job, dir) = context.await.unwrap();
    assert!(job.dir_async().await.is_err() && !dir.exists());
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_job_tied_to_its_plugin_stops_before_the_plugins_resources_and_is_announced() {
    let log = Log::default();
    let events = log.clone();
    let pool = PluginEntry::from_fn("pool", async move |plugin: Activation| {
        let (released, owner) = (events.clone(), plugin.clone());
        plugin.scope().defer(async move |_| released.note("pool closed"))?;
        plugin.tool(Tool::new("use", "", async move |call, _: NoArguments| {
            let body = async move |scope: scopetree::Scope| {
                scope.defer(async move |_| events.note("job ended"))?;
                slept(999).await
            };
            call.start_job(JobSpec::new("x").stop_with(&owner), body).await?;
            Ok(())
        }))?;
        Ok(())
    });
    let test = TestHost::start([pool]).await;
    test.call("use", no_input()).await;
    pass(1).await;
    test.rebuild([]).await;
    assert_eq!(log.take(), ["job ended", "pool closed"]);
    let status = test.next_notice().await.status;
    assert_eq!(
        (status.state, status.reason.as_deref()),
        (JobState::Stopped, Some("its plugin was closed"))
    );
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_call_stops_its_foreground_job_and_a_cancelled_wait_stops_nothing() {
    let test = TestHost::start([work()]).await;
    test.call("start", json!({ "secs": 99 })).await;
    tokio::time::timeout(secs(1), test.call("wait", no_input())).await.unwrap_err();
    tokio::time::timeout(secs(1), test.call("start", json!({ "secs": 99, "foreground": true })))
        .await
        .unwrap_err();
    assert_eq!(test.next_notice().await.status.state, JobState::Stopped);
    assert_eq!(states(test.session()).await, [JobState::Running, JobState::Stopped]);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn limits_unknown_jobs_and_closed_sessions_are_refused_clearly() {
    let test = TestHost::start_with(host_builder().limits(Limits::new().running_jobs(1)), []).await;
    let job = test.session().start_job(JobSpec::new("x"), |_| slept(9)).await.unwrap();
    let full = test.session().start_job(JobSpec::new("y"), |_| slept(9)).await.unwrap_err();
    assert!(full.code() == ErrorCode::LimitReached && full.to_string().contains("1 running jobs"));

    let other = test.location().open(SessionOptions::new()).await.unwrap();
    assert_eq!(other.job(job.id().as_str()).await.unwrap_err().code(), ErrorCode::UnknownJob);
    other.close().await.unwrap();
    assert_eq!(
        other.start_job(JobSpec::new("z"), |_| slept(9)).await.unwrap_err().code(),
        ErrorCode::Closed
    );
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_further_stop_of_work_that_will_not_stop_is_bounded_and_truthful() {
    let test = TestHost::start([]).await;
    let spec = JobSpec::new("x");
    let job = test.session().start_job(spec, |scope| slow_to_stop(scope, 500)).await.unwrap();
    pass(1).await;
    for _ in 0..3 {
        assert_eq!(job.stop(secs(1)).await.outcome, StopOutcome::Incomplete);
    }
    pass(500).await;
    assert_eq!(job.stop(secs(1)).await.outcome, StopOutcome::AlreadyEnded);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_stopped_during_its_launch_does_not_read_as_running() {
    let test = TestHost::start([]).await;
    let launch = |_| std::future::pending::<anyhow::Result<Obliging>>();
    let stop = async {
        pass(1).await;
        test.session().live_jobs()[0].stop(secs(1)).await
    };
    let (started, report) =
        tokio::join!(test.session().start_work(JobSpec::new("x"), launch), stop);
    assert_eq!((started.is_err(), report.status.state), (true, JobState::Stopped));
    test.close().await;
}

struct Ends(Ending);

#[async_trait]
impl Work for Ends {
    async fn wait(&self) -> Ending {
        self.0.clone()
    }

    async fn stop(&self, _: Duration) -> Vec<String> {
        Vec::new()
    }
}

#[tokio::test(start_paused = true)]
async fn a_notice_has_the_exit_code_or_the_signal_and_only_0_is_a_success() {
    let test = TestHost::start([]).await;
    for (ending, expected) in [
        (Ending::exited(0), (JobState::Completed, Some(0), None)),
        (Ending::exited(3), (JobState::Failed, Some(3), None)),
        (Ending::signalled(15), (JobState::Failed, None, Some(15))),
    ] {
        test.session().start_work(JobSpec::new("x"), async |_| Ok(Ends(ending))).await.unwrap();
        let status = test.next_notice().await.status;
        assert_eq!((status.state, status.exit_code, status.signal), expected);
    }
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_job_that_has_ended_frees_its_place_at_once() {
    let limits = Limits::new().running_jobs(1);
    let test = TestHost::start_with(host_builder().limits(limits), []).await;
    let launch = async |job: JobContext| {
        job.scope().defer(async |_| slept(1).await.map(drop))?;
        Ok(Ends(Ending::exited(0)))
    };
    for _ in 0..2 {
        test.session().start_work(JobSpec::new("x"), launch).await.unwrap().ended().await;
    }
    assert_eq!(test.notices().await.len(), 2);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn work_can_report_a_timeout_that_was_enforced_elsewhere() {
    struct Overdue;

    #[async_trait]
    impl Work for Overdue {
        async fn wait(&self) -> Ending {
            Ending::timed_out()
        }

        async fn stop(&self, _: Duration) -> Vec<String> {
            Vec::new()
        }
    }

    let test = TestHost::start([]).await;
    test.session().start_work(JobSpec::new("slow"), async |_| Ok(Overdue)).await.unwrap();
    assert_eq!(test.next_notice().await.status.state, JobState::TimedOut);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_detached_job_is_refused_where_no_later_host_could_find_it() {
    let test = TestHost::start([]).await;
    let spec = JobSpec::new("x").runner("any").detached();
    let refused =
        test.session().start_work(spec, async |_| Ok(Obliging::default())).await.unwrap_err();
    assert!(refused.to_string().contains("state directory"), "{refused}");
    test.close().await;
}
