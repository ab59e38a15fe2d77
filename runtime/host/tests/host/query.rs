//! The held query with the agent loop and real jobs (invariants 7 and 9).

use std::sync::atomic::Ordering::SeqCst;

use scopetree_host::testing::{ScriptedModel, TestHost, host_builder};
use scopetree_host::*;
use serde_json::json;
use tokio::time::Instant;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn the_answer_follows_the_job_and_uses_its_result() {
    let test = TestHost::start([work()]).await;
    let (events, outcome) = ask(&test.agent(one_job(30)).await).await;
    let types: Vec<_> = events.iter().map(|event| json!(event)["type"].clone()).collect();
    assert_eq!(types, ["started", "tool_call", "tool_result", "text", "held", "notice", "text"]);
    assert!(outcome.is_success() && outcome.text.contains("slept 30"), "{outcome:?}");
    for event in events {
        assert_eq!(serde_json::from_value::<Event>(json!(event)).unwrap(), event);
    }
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_task_that_ends_during_the_last_model_call_is_owed_a_turn() {
    let test = TestHost::start([work()]).await;
    let model = echoing(
        ScriptedModel::new().reply(start(1)).slow_reply(secs(5), ModelReply::text("stale")),
    );
    let (_, outcome) = ask(&test.agent(model.clone()).await).await;
    assert!(outcome.is_success() && outcome.text.contains("slept 1"), "{outcome:?}");

    let session = test.agent(model).await;
    let hurried = session.query_with("go", ceiling(0)).await.unwrap().outcome().await;
    assert_eq!((&*hurried.text, hurried.released), ("stale", Released::Ceiling));
    assert_eq!(notices(&ask(&session).await.0)[0].text, "slept 1", "the result is kept");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn the_ceiling_stops_the_tasks_and_names_them() {
    for limit in [0, 60] {
        let (test, began) = (TestHost::start([work()]).await, Instant::now());
        let session = test.agent(one_job(3600)).await;
        let (_, outcome) = drain(session.query_with("go", ceiling(limit)).await.unwrap()).await;
        let job = session.jobs().await.unwrap().remove(0);
        assert_eq!((&*outcome.text, outcome.released), ("early", Released::Ceiling));
        assert_eq!((outcome.abandoned, job.state), (vec![job.job.clone()], JobState::Stopped));
        assert_eq!(began.elapsed().as_secs(), limit);

        pass(7200).await;
        assert_eq!(replies(&session).await, 2, "the stop must start no turn");
        let (events, next) = ask(&session).await;
        assert_eq!(
            (notices(&events)[0].status.state, next.released),
            (JobState::Stopped, Released::Settled)
        );
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_zero_ceiling_leaves_a_plain_answer_settled_and_no_ceiling_waits_for_days() {
    let test = TestHost::start([work()]).await;
    let plain = test.agent(ScriptedModel::new().say("hi")).await;
    assert!(plain.query_with("go", ceiling(0)).await.unwrap().outcome().await.is_success());
    let patient = test.agent(one_job(500_000)).await;
    let options = QueryOptions::new().ceiling(Ceiling::Unlimited);
    assert!(
        patient.query_with("go", options).await.unwrap().outcome().await.text.contains("slept")
    );
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn the_ceiling_interrupts_a_turn_although_nobody_reads() {
    let test = TestHost::start([work()]).await;
    let model =
        ScriptedModel::new().reply(start(1).and_call("start", json!({ "secs": 999 }))).say("early");
    let session = test.agent(model.slow_reply(secs(999), start(1))).await;
    let query = session.query_with("go", ceiling(60)).await.unwrap();
    pass(20).await;
    let hold = session.hold().unwrap();
    assert_eq!((hold.tasks.len(), hold.ceiling_left_ms), (1, Some(40_000)));
    pass(41).await;
    assert_eq!(states(&session).await, [JobState::Completed, JobState::Stopped]);
    assert!(!session.is_in_turn());
    assert_eq!(query.outcome().await.released, Released::Ceiling);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_holds_nothing_and_ends_with_its_session() {
    let test = TestHost::start([work()]).await;
    let model =
        ScriptedModel::new().call("start", json!({ "secs": 999, "kind": "service" })).say("up");
    let session = test.agent(model).await;
    assert!(ask(&session).await.1.is_success());
    let service = session.live_jobs().remove(0);
    assert_eq!(service.state(), JobState::Running);
    session.close().await.unwrap();
    assert_eq!(service.state(), JobState::Stopped);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn dropping_the_stream_at_any_point_stops_its_turn_and_its_tasks() {
    let model =
        ScriptedModel::new().reply(start(5).and_call("start", json!({ "secs": 50 }))).say("early");
    let model = echoing(model.call("start", json!({ "secs": 5, "foreground": true })));
    for events_read in 0.. {
        let test = TestHost::start([work()]).await;
        let session = test.agent(model.clone()).await;
        let mut query = session.query("go").await.unwrap();
        let mut last = None;
        for _ in 0..events_read {
            last = query.next().await;
        }
        drop(query);
        pass(1).await;
        assert!(
            session.live_jobs().is_empty() && !session.is_in_turn(),
            "after {events_read} events"
        );
        let said = replies(&session).await;
        pass(999).await;
        assert_eq!(replies(&session).await, said);

        assert!(ask(&session).await.1.is_success(), "after {events_read} events");
        let mut jobs: Vec<_> =
            session.jobs().await.unwrap().into_iter().map(|job| job.job).collect();
        let mut heard = announced(&session).await;
        jobs.sort();
        heard.sort();
        assert_eq!(heard, jobs);
        test.close().await;
        if matches!(last, Some(Event::Result(_))) {
            assert!(events_read > 12);
            break;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_query_is_busy_but_one_after_a_drop_waits_its_turn() {
    let test = TestHost::start([work()]).await;
    let session = test.agent(one_job(999)).await;
    let first = session.query("go").await.unwrap();
    pass(1).await;
    assert_eq!(session.query("too").await.unwrap_err().code(), ErrorCode::Busy);
    drop(first);
    let (_, outcome) = ask(&session).await;
    assert!(outcome.is_success() && outcome.text.contains("stopped"), "{outcome:?}");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn cancelling_or_closing_still_gives_a_terminal() {
    for way in ["cancel", "session", "host"] {
        let test = TestHost::start([work()]).await;
        let session = test.agent(one_job(999)).await;
        let query = session.query("go").await.unwrap();
        pass(1).await;
        let job = session.live_jobs().remove(0);
        match way {
            "cancel" => query.request_cancel(),
            "session" => session.close().await.unwrap(),
            _ => test.host().close().await.unwrap(),
        }
        let (_, outcome) = drain(query).await;
        assert_eq!(
            (outcome.released, outcome.abandoned),
            (Released::Interrupted, vec![job.id().clone()])
        );
        assert_eq!(job.state(), JobState::Stopped);
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_query_does_not_take_an_earlier_prompts_answer() {
    let test = TestHost::start([work()]).await;
    let session = test
        .agent(echoing(ScriptedModel::new().slow_reply(secs(5), ModelReply::text("first"))))
        .await;
    session.send("one").unwrap();
    pass(1).await;
    let outcome = session.query_with("two", ceiling(0)).await.unwrap().outcome().await;
    assert_eq!((&*outcome.text, outcome.released), ("heard: two", Released::Settled));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_models_error_is_held_like_an_answer() {
    let test = TestHost::start([work()]).await;
    let (_, failed) =
        ask(&test.agent(ScriptedModel::new().then(async |_| anyhow::bail!("overloaded"))).await)
            .await;
    assert_eq!(
        (&*failed.text, failed.is_error, failed.released),
        ("overloaded", true, Released::Settled)
    );

    let model = ScriptedModel::new().reply(start(9)).then(async |messages: Vec<Message>| {
        anyhow::ensure!(
            messages.iter().any(|message| !message.ended_jobs().is_empty()),
            "overloaded"
        );
        Ok(ModelReply::text("recovered"))
    });
    let (events, outcome) = ask(&test.agent(model).await).await;
    assert_eq!(outcome.text, "recovered");
    let is_told = |event: &Event| match event {
        Event::Warning { message, .. } => message.starts_with("overloaded"),
        _ => false,
    };
    assert!(events.iter().any(is_told), "{events:?}");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn the_turn_limit_ends_the_query_with_an_error_and_a_new_prompt_resets_it() {
    let test = TestHost::start([work()]).await;
    let looping = ScriptedModel::new().otherwise(|_| start(999));
    let session = test.location().open(agent(looping).max_turns(3)).await.unwrap();
    for round in 1..=2 {
        let (_, outcome) = ask(&session).await;
        assert!(outcome.is_error && outcome.text.contains("limit of 3 turns"), "{outcome:?}");
        assert_eq!((outcome.abandoned.len(), replies(&session).await), (3, 3 * round));
        assert!(session.live_jobs().is_empty());
    }
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_prompt_or_a_wake_that_comes_while_a_query_stops_gets_its_turn() {
    for as_wake in [false, true] {
        let test = TestHost::start([]).await;
        let session = test.agent(echoing(ScriptedModel::new())).await;
        let query = session.query("go").await.unwrap();
        session.start_job(JobSpec::new("x"), |scope| slow_to_stop(scope, 5)).await.unwrap();
        pass(1).await;
        drop(query);
        if as_wake {
            session.schedule(WakeSpec::after(secs(2), "next")).await.unwrap();
        } else {
            session.send("next").unwrap();
        }
        pass(60).await;
        let answer = session.messages().await.unwrap().pop().unwrap();
        assert!(answer.text().unwrap().ends_with("next"), "{answer:?}");
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_turn_that_is_being_interrupted_does_not_take_a_new_querys_prompt() {
    let store = Flaky::default();
    let test = TestHost::start_with(host_builder().store(store.clone()), []).await;
    let session = test.agent(echoing(ScriptedModel::new())).await;
    ask(&session).await;
    // The wake's slow write keeps the turn waiting to take its input.
    store.slow.store(true, SeqCst);
    let after = |ms| tokio::time::sleep(std::time::Duration::from_millis(ms));
    let (wake, (), outcome) = tokio::join!(
        session.schedule(WakeSpec::after(secs(9999), "later")),
        async {
            after(100).await;
            session.send("one").unwrap();
            after(100).await;
            session.interrupt().await;
        },
        async {
            after(300).await;
            tokio::time::timeout(secs(999), session.query("two").await.unwrap().outcome()).await
        },
    );
    wake.unwrap();
    assert_eq!(outcome.expect("the query ends").text, "heard: one\n\ntwo");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_task_that_was_stopped_quietly_still_wakes_the_query_that_it_holds() {
    let test = TestHost::start([]).await;
    let session = test.agent(echoing(ScriptedModel::new().say("early").say("still waiting"))).await;
    let slow_to_stop = async |scope: scopetree::Scope| {
        scope.defer(async |_| slept(8).await.map(drop))?;
        slept(999).await
    };
    let tool = Tool::new("slow", "", async move |call: ToolCall, _: NoArguments| {
        call.start_job(JobSpec::new("slow").foreground(), slow_to_stop).await?.ended().await;
        Ok(())
    });
    test.rebuild([PluginEntry::from_fn("slow", async |plugin: Activation| Ok(plugin.tool(tool)?))])
        .await;
    tokio::time::timeout(secs(1), session.call_tool("slow", no_input())).await.unwrap_err();
    let (events, outcome) = ask(&session).await;
    assert_eq!((notices(&events).len(), outcome.released), (1, Released::Settled));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_prompt_sent_just_after_a_drop_is_answered() {
    let test = TestHost::start([work()]).await;
    let session = test.agent(one_job(999)).await;
    let query = session.query("go").await.unwrap();
    pass(1).await;
    drop(query);
    session.send("never mind").unwrap();
    pass(1).await;
    assert_eq!(replies(&session).await, 3);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn the_drain_grace_spares_a_turn_that_is_owed() {
    let test = TestHost::start([work()]).await;
    let options = QueryOptions::new().drain_grace(secs(0));
    let query = test.agent(one_job(5)).await.query_with("go", options).await.unwrap();
    assert!(query.outcome().await.is_success());
    test.close().await;
}
