//! Long-lived sessions: prompts, interrupts, events, reaping and resuming.

use futures::StreamExt;
use scopetree_host::store::MemoryStore;
use scopetree_host::testing::{ScriptedModel, TestHost, host_builder};
use scopetree_host::*;
use serde_json::json;

use crate::support::*;

#[test]
fn handles_can_be_shared_between_tasks() {
    fn shared<T: Clone + Send + Sync + 'static>() {}
    fn movable<T: Send + 'static>() {}
    shared::<(Host, Location, Session, Job)>();
    movable::<(Query, Events)>();
}

#[tokio::test(start_paused = true)]
async fn events_replay_from_a_cursor_and_then_follow_wakes_included() {
    let test = TestHost::start([work()]).await;
    let session = test.agent(one_job(10)).await;
    session.send("go").unwrap();
    let mut first = session.events(Cursor::START);
    let (cursor, _) = first.next().await.unwrap();
    drop(first);
    pass(5).await;
    let follower = session
        .events(cursor.to_string().parse().unwrap())
        .map(|(_, event)| json!(event)["type"].clone());
    let close = async {
        pass(60).await;
        session.close().await.unwrap();
    };
    let (types, ()) = tokio::join!(follower.collect::<Vec<_>>(), close);
    let woken = ["job_ended", "turn_started", "notice", "text", "turn_ended"];
    assert_eq!(types, [&["tool_call", "tool_result", "text", "turn_ended"][..], &woken].concat());
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_fell_behind_is_told_of_the_gap() {
    let test =
        TestHost::start_with(host_builder().limits(Limits::new().replay_events(2)), [work()]).await;
    let session = test.agent(one_job(1)).await;
    ask(&session).await;
    let events: Vec<_> =
        session.events(Cursor::START).take(3).map(|(_, event)| event).collect().await;
    assert!(
        matches!(events[..], [Event::Gap { .. }, Event::TurnEnded { .. }, Event::Result(_)]),
        "{events:?}"
    );
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn an_interrupt_stops_the_foreground_job_and_leaves_a_valid_conversation() {
    let test = TestHost::start([work()]).await;
    let calls = ModelReply::call("start", json!({ "secs": 99, "foreground": true }))
        .and_call("start", json!({ "secs": 999 }));
    let seen =
        async |messages: Vec<Message>| Ok(ModelReply::text(json!(messages[2..4]).to_string()));
    let session = test.agent(echoing(ScriptedModel::new().reply(calls).then(seen))).await;
    let query = session.query("go").await.unwrap();
    pass(1).await;
    session.interrupt().await;
    assert_eq!(query.outcome().await.released, Released::Interrupted);
    pass(60).await;
    assert_eq!(
        (states(&session).await, replies(&session).await),
        (vec![JobState::Stopped, JobState::Running], 1)
    );

    session.send("and now?").unwrap();
    pass(1).await;
    let answer = session.messages().await.unwrap().pop().unwrap();
    let results: serde_json::Value = serde_json::from_str(answer.text().unwrap()).unwrap();
    assert_eq!(
        (&results[0]["output"]["error"]["code"], &results[1]["is_error"]),
        (&json!("cancelled"), &json!(false))
    );
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn live_work_and_an_owed_turn_keep_a_session_from_being_reaped() {
    let test = TestHost::start([work()]).await;
    let model = ScriptedModel::new()
        .reply(start(100))
        .say("early")
        .slow_reply(secs(50), ModelReply::text("late"));
    let session = test.location().open(agent(model.clone()).idle_limit(secs(5))).await.unwrap();
    let began = tokio::time::Instant::now();
    session.send("go").unwrap();
    session.closed().await;
    assert_eq!(began.elapsed().as_secs(), 155);
    assert_eq!(session.send("more").unwrap_err().code(), ErrorCode::Closed);

    let resumed = test.location().resume(session.id(), agent(model)).await.unwrap();
    assert_eq!(resumed.query("").await.unwrap().outcome().await.text, "late");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_forced_close_leaves_one_notice_with_the_reason_and_no_unprompted_turn() {
    let test = TestHost::start([work()]).await;
    let mut session = test.agent(one_job(999)).await;
    session.send("go").unwrap();
    for _ in 0..2 {
        pass(5).await;
        session.close().await.unwrap();
        session = test.location().resume(session.id(), agent(one_job(999))).await.unwrap();
    }
    pass(5).await;
    assert_eq!(replies(&session).await, 2);
    let (events, _) = ask(&session).await;
    let reasons: Vec<_> =
        notices(&events).iter().map(|notice| notice.status.reason.as_deref()).collect();
    assert_eq!(reasons, [Some("its session was closed")]);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn resuming_is_refused_for_an_unknown_session_another_directory_or_a_live_host() {
    let store = MemoryStore::new();
    let test = TestHost::start_with(host_builder().store(store.clone()), [work()]).await;
    test.call("start", json!({ "secs": 9 })).await;
    let (id, other) = (test.session().id(), host_builder().store(store).build().await.unwrap());
    let code = async |cwd: &std::path::Path, id| {
        other.location(cwd).unwrap().resume(id, SessionOptions::new()).await.unwrap_err().code()
    };
    let (cwd, unknown) = (test.location().cwd(), "ses_none".into());
    assert_eq!(code(cwd, id).await, ErrorCode::Busy);
    assert_eq!(code(cwd, &unknown).await, ErrorCode::UnknownSession);
    assert_eq!(code(&std::env::temp_dir(), id).await, ErrorCode::InvalidArgument);
    other.location(cwd).unwrap().settle_abandoned_jobs().await.unwrap();
    assert_eq!(test.next_notice().await.status.state, JobState::Completed);
    assert_eq!(other.location(cwd.join("missing")).unwrap_err().code(), ErrorCode::CwdNotFound);
    let missing = other.location_async(cwd.join("missing")).await;
    assert_eq!(missing.unwrap_err().code(), ErrorCode::CwdNotFound);
    assert_eq!(other.location_async(cwd.join(".")).await.unwrap().cwd(), cwd);
    other.close().await.unwrap();
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn dropping_the_host_stops_everything() {
    let host = host_builder().build().await.unwrap();
    let session = host.location(".").unwrap().open(SessionOptions::new()).await.unwrap();
    let job = session.start_job(JobSpec::new("x"), |_| slept(999)).await.unwrap();
    drop(host);
    assert_eq!(job.ended().await.state, JobState::Stopped);
}

#[tokio::test(start_paused = true)]
async fn a_closed_session_is_freed() {
    let (test, witness) = (TestHost::start([work()]).await, std::sync::Arc::new(()));
    let held = witness.clone();
    let options = agent(one_job(1)).approver(async move |_| Ok((held, Approval::Allow).1));
    let session = test.location().open(options).await.unwrap();
    ask(&session).await;
    session.start_job(JobSpec::new("unread"), |_| slept(999)).await.unwrap();
    session.close().await.unwrap();
    drop(session);
    pass(1).await;
    assert_eq!(std::sync::Arc::strong_count(&witness), 1);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn prompts_and_conversations_are_bounded() {
    let limits = Limits::new().queued_prompts(1).message_bytes(99).messages(4);
    let test = TestHost::start_with(host_builder().limits(limits), []).await;
    let session = test.agent(echoing(ScriptedModel::new())).await;
    assert_eq!(session.send("x".repeat(100)).unwrap_err().code(), ErrorCode::LimitReached);
    session.send("one").unwrap();
    assert_eq!(session.send("two").unwrap_err().code(), ErrorCode::LimitReached);
    pass(1).await;
    assert!(ask(&session).await.1.is_success());
    let (_, full) = ask(&session).await;
    assert!(full.is_error && full.text.contains("4 messages"), "{full:?}");
    assert_eq!(test.session().send("hi").unwrap_err().code(), ErrorCode::Unsupported);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_window_bounds_what_the_model_sees_but_not_the_store() {
    let test = TestHost::start([]).await;
    let model =
        ScriptedModel::new().otherwise(|messages| ModelReply::text(messages.len().to_string()));
    let session = test
        .location()
        .open(SessionOptions::new().backend(Agent::new(model).window(4)))
        .await
        .unwrap();
    for seen in ["1", "3", "3", "3"] {
        assert_eq!(ask(&session).await.1.text, seen);
    }
    assert_eq!(session.messages().await.unwrap().len(), 8);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_session_is_not_resumed_while_its_old_location_still_closes_it() {
    let test = TestHost::start([]).await;
    let spec = JobSpec::new("x");
    test.session().start_job(spec, |scope| slow_to_stop(scope, 5)).await.unwrap();
    pass(1).await;
    let resume = async {
        pass(1).await;
        let location = test.host().location(test.location().cwd()).unwrap();
        location.resume(test.session().id(), SessionOptions::new()).await.unwrap()
    };
    let (closed, resumed) = tokio::join!(test.location().close(), resume);
    closed.unwrap();
    assert_eq!(states(&resumed).await, [JobState::Stopped]);
    let record = test.host().store().session(resumed.id()).await.unwrap().unwrap();
    assert_eq!(record.owner.as_ref(), Some(test.host().id()));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_wake_that_is_being_stored_when_its_session_is_reaped_still_fires() {
    let store = Flaky::default();
    let test = TestHost::start_with(host_builder().store(store.clone()), []).await;
    let options = agent(echoing(ScriptedModel::new())).idle_limit(secs(1) / 2);
    let session = test.location().open(options).await.unwrap();
    store.slow.store(true, std::sync::atomic::Ordering::SeqCst);
    // The caller may hear that it was cut off, but the wake is stored all the same.
    let _ = session.schedule(WakeSpec::after(secs(30), "ring")).await;
    pass(60).await;
    assert_eq!(test.host().store().messages(session.id(), 0).await.unwrap().len(), 2);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn resuming_outwaits_a_host_that_only_looks_at_the_session() {
    let store = MemoryStore::new();
    let test = TestHost::start_with(host_builder().store(store.clone()), []).await;
    let other = host_builder().store(store).build().await.unwrap();
    let let_go = async {
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        test.session().close().await.unwrap();
    };
    let location = other.location(test.location().cwd()).unwrap();
    let (resumed, ()) =
        tokio::join!(location.resume(test.session().id(), SessionOptions::new()), let_go);
    assert_eq!(resumed.unwrap().id(), test.session().id());
    other.close().await.unwrap();
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn closing_the_scope_that_a_session_hands_out_leaves_the_session_working() {
    let test = TestHost::start([]).await;
    let session = test.agent(ScriptedModel::new().say("still here")).await;
    session.scope().close().await.unwrap();
    assert_eq!(session.query("hello").await.unwrap().outcome().await.text, "still here");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_session_is_idle_again_after_an_outside_call() {
    let test = TestHost::start([]).await;
    let session = test.location().open(SessionOptions::new().idle_limit(secs(5))).await.unwrap();
    drop(session.call_tool("none", no_input()).await);
    tokio::time::timeout(secs(6), session.closed()).await.unwrap();
    test.close().await;
}
