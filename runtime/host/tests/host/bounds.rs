//! Rule 2: every wait has a bound. Rule 3: facts come before timers.

use std::error::Error as _;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::{FutureExt, TryFutureExt};
use scopetree::Scope;
use scopetree_host::store::{JobFilter, JobQuery, Store};
use scopetree_host::testing::{ScriptedModel, TestHost, host_builder};
use scopetree_host::*;
use serde_json::json;
use tokio::time::Instant;

use crate::support::*;

async fn on_flaky_store() -> (Flaky, TestHost) {
    let store = Flaky::default();
    let builder = host_builder().store(store.clone()).state_dir("never-created");
    (store, TestHost::start_with(builder, [work()]).await)
}

async fn timed<T>(work: impl Future<Output = T>) -> (T, u64) {
    let began = Instant::now();
    (work.await, began.elapsed().as_secs())
}

fn warnings(events: &[Event]) -> usize {
    events.iter().filter(|event| matches!(event, Event::Warning { .. })).count()
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_never_returns_is_refused_at_the_deadline_and_leaves_nothing() {
    let (store, test) = on_flaky_store().await;
    let session = test.agent(echoing(ScriptedModel::new())).await;
    store.hangs.store(true, SeqCst);
    let refusals = [
        timed(session.start_job(JobSpec::new("job"), |_| slept(1)).map_ok(drop)).await,
        timed(test.location().open(SessionOptions::new()).map_ok(drop)).await,
        timed(session.schedule(WakeSpec::after(secs(1), "wake")).map_ok(drop)).await,
    ];
    for (refused, took) in refusals {
        assert_eq!((refused.unwrap_err().code(), took), (ErrorCode::Store, 10));
    }
    store.hangs.store(false, SeqCst);
    pass(60).await;
    assert!(ask(&session).await.1.is_success());
    assert_eq!((states(&session).await, session.wakes()), (vec![], vec![]));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_refused_write_that_was_applied_is_taken_back() {
    let (store, test) = on_flaky_store().await;
    let session = test.agent(ScriptedModel::new()).await;
    store.loses_replies.store(true, SeqCst);
    let error = session.schedule(WakeSpec::after(secs(99), "wake")).await.unwrap_err();
    assert_eq!(error.source().unwrap().to_string(), "connection reset");
    store.loses_replies.store(false, SeqCst);
    pass(5).await;
    assert_eq!(store.wakes(session.id()).await.unwrap(), []);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_refused_job_is_taken_back_before_its_session_can_be_resumed() {
    let (store, test) = on_flaky_store().await;
    let session = test.agent(ScriptedModel::new()).await;
    store.loses_replies.store(true, SeqCst);
    let refused = session.start_job(JobSpec::new("job"), |_| slept(1));
    let undo_fails = async {
        pass(5).await;
        store.down.store(true, SeqCst);
    };
    assert!(tokio::join!(refused, undo_fails).0.is_err());
    pass(5).await;
    store.down.store(false, SeqCst);
    store.loses_replies.store(false, SeqCst);
    session.close().await.unwrap();
    let resumed = test.location().resume(session.id(), SessionOptions::new()).await.unwrap();
    assert_eq!(resumed.take_notices().0, []);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn an_ending_whose_commit_hangs_is_stored_by_a_later_one() {
    let (store, test) = on_flaky_store().await;
    let job = test.session().start_job(JobSpec::new("job"), |_| slept(99)).await.unwrap();
    store.hangs.store(true, SeqCst);
    let (report, took) = timed(job.stop(secs(0))).await;
    assert_eq!((report.outcome, took), (StopOutcome::Incomplete, 10));
    store.hangs.store(false, SeqCst);
    assert_eq!(test.next_notice().await.status.state, JobState::Stopped);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_turn_on_a_failing_store_warns_and_ends_and_its_messages_keep_their_order() {
    let (store, test) = on_flaky_store().await;
    let model = ScriptedModel::new().slow_reply(secs(2), ModelReply::text("first"));
    let session = test.agent(echoing(model)).await;
    let query = session.query("go").await.unwrap();
    pass(1).await;
    store.down.store(true, SeqCst);
    let ((events, outcome), took) = timed(drain(query)).await;
    assert_eq!((outcome.released, outcome.code), (Released::Ended, Some(ErrorCode::Store)));
    assert_eq!((outcome.is_error, warnings(&events), took), (true, 1, 11));
    assert!(outcome.text.contains("disk on fire"), "{outcome:?}");

    assert_eq!(timed(session.messages()).await, (Ok(vec![Message::user("go")]), 0));
    assert_eq!(session.query("again").await.unwrap_err().code(), ErrorCode::Store);
    session.send("later").unwrap();
    pass(99).await;
    store.down.store(false, SeqCst);
    pass(5).await;
    let messages = session.messages().await.unwrap();
    let texts: Vec<_> = messages.iter().filter_map(Message::text).collect();
    assert_eq!(texts, ["go", "first", "later", "heard: later"]);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn input_that_is_stored_after_its_turn_has_failed_gets_another_unless_its_query_ended() {
    for of_query in [false, true] {
        let (store, test) = on_flaky_store().await;
        let session = test.agent(echoing(ScriptedModel::new())).await;
        store.down.store(true, SeqCst);
        if of_query {
            assert_eq!(ask(&session).await.1.code, Some(ErrorCode::Store));
        } else {
            session.send("go").unwrap();
        }
        pass(60).await;
        store.down.store(false, SeqCst);
        pass(5).await;
        assert_eq!(replies(&session).await, usize::from(!of_query));
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_ending_that_cannot_be_stored_ends_the_turn_or_the_query_that_will_not_wait() {
    let foreground = ScriptedModel::new().call("start", json!({ "secs": 2, "foreground": true }));
    let nested = ScriptedModel::new().reply(delegate("child", false)).say("early");
    let impatient = QueryOptions::new().end_on_store_failure();
    for (model, options) in [
        (foreground, QueryOptions::new()),
        (one_job(2), impatient.clone()),
        (nested.on_prompt("child", one_job(2)), impatient),
    ] {
        let (store, test) = on_flaky_store().await;
        let query = test.agent(model).await.query_with("go", options).await.unwrap();
        pass(1).await;
        store.down.store(true, SeqCst);
        let ((events, outcome), took) = timed(drain(query)).await;
        assert_eq!((outcome.released, outcome.code), (Released::Ended, Some(ErrorCode::Store)));
        assert!(warnings(&events) > 0 && took <= 25, "{took} s, {events:?}");
        let (closed, closing) = timed(test.host().close()).await;
        assert!(closed.is_err() && took + closing < 60, "{took} s and {closing} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_parent_closes_a_host_on_a_failing_store_as_its_own_close_does() {
    let (store, parent) = (Flaky::default(), Scope::root("parent"));
    let builder = host_builder().store(store.clone()).parent(&parent);
    let test = TestHost::start_with(builder, []).await;
    test.session().start_job(JobSpec::new("job"), |_| slept(999)).await.unwrap();
    store.down.store(true, SeqCst);
    let (closed, took) = timed(parent.close()).await;
    assert_eq!((closed.is_err(), took), (true, 30));
}

#[tokio::test(start_paused = true)]
async fn a_close_does_not_start_afresh_to_wait_for_a_store_that_has_long_failed() {
    let (store, test) = on_flaky_store().await;
    test.session().start_job(JobSpec::new("job"), |_| slept(1)).await.unwrap();
    store.down.store(true, SeqCst);
    pass(40).await;
    let (closed, took) = timed(test.host().close()).await;
    assert_eq!((closed.is_err(), took), (true, 13));
}

struct Relayed(tokio::sync::watch::Receiver<bool>);

#[async_trait]
impl Work for Relayed {
    async fn wait(&self) -> Ending {
        let _ = self.0.clone().wait_for(|exited| *exited).await;
        Ending::exited(0)
    }

    async fn stop(&self, _: Duration) -> Vec<String> {
        self.wait().map(|_| Vec::new()).await
    }
}

/// Ends after `seconds`. As with a process, that news takes a moment to arrive.
async fn relayed(job: JobContext, seconds: u64) -> anyhow::Result<Relayed> {
    let (exit, exited) = tokio::sync::watch::channel(false);
    let ends = Instant::now() + secs(seconds);
    job.scope().fork("monitor", async move |_| {
        tokio::time::sleep_until(ends).await;
        tokio::time::sleep(Duration::from_millis(20)).await;
        Ok(exit.send_replace(true))
    });
    Ok(Relayed(exited))
}

#[tokio::test(start_paused = true)]
async fn a_host_that_was_suspended_finds_a_finished_job_finished() {
    for (length, state) in [(1, JobState::Completed), (5, JobState::TimedOut)] {
        let test = TestHost::start([]).await;
        let spec = JobSpec::new("job").timeout(secs(2));
        let job = test.session().start_work(spec, move |job| relayed(job, length)).await.unwrap();
        tokio::time::advance(secs(3)).await;
        assert_eq!(job.ended().await.state, state);
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_launch_that_hangs_times_out_or_is_refused() {
    let test = TestHost::start([]).await;
    let hang = |_| std::future::pending::<anyhow::Result<Relayed>>();
    let job = test.session().start_work(JobSpec::new("job").timeout(secs(1)), hang).await.unwrap();
    assert_eq!(job.ended().await.state, JobState::TimedOut);
    assert_eq!(test.next_notice().await.status.state, JobState::TimedOut);

    let (started, took) = timed(test.session().start_work(JobSpec::new("job"), hang)).await;
    assert_eq!((started.unwrap_err().code(), took), (ErrorCode::Cancelled, 60));
    assert_eq!(states(test.session()).await, [JobState::TimedOut]);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn making_a_job_a_service_during_its_stop_keeps_the_stored_intent() {
    let (store, test) = on_flaky_store().await;
    let spec = JobSpec::new("job").runner("any").detached();
    let job = test.session().start_work(spec, |job| relayed(job, 5)).await.unwrap();
    let meanwhile = async {
        pass(1).await;
        test.session().make_service(&job).await;
        assert!(store.jobs(&JobQuery::new(JobFilter::Running)).await.unwrap()[0].stopping);
    };
    assert_eq!(tokio::join!(job.stop(secs(9)), meanwhile).0.outcome, StopOutcome::Stopped);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_wake_of_a_closed_session_outlasts_a_failing_store() {
    let (store, test) = on_flaky_store().await;
    let options = agent(echoing(ScriptedModel::new()));
    let session = test.location().open(options.clone()).await.unwrap();
    session.schedule(WakeSpec::after(secs(5), "wake up")).await.unwrap();
    session.close().await.unwrap();
    store.down.store(true, SeqCst);
    test.location().resume_for_wakes(options);
    pass(60).await;
    store.down.store(false, SeqCst);
    pass(5).await;
    assert_eq!(replies(&test.location().session(session.id()).unwrap()).await, 1);
    test.close().await;
}
