//! Rule 1: `settled` is earned, and a result names what its end stops or leaves behind.

use scopetree_host::store::MemoryStore;
use scopetree_host::testing::{ScriptedModel, TestHost, host_builder};
use scopetree_host::*;
use serde_json::json;
use tokio::time::Instant;

use crate::support::*;

fn service() -> ModelReply {
    ModelReply::call("start", json!({ "secs": 9999, "kind": "service" }))
}

fn detaching() -> ScriptedModel {
    echoing(ScriptedModel::new().call("detach", no_input()).say("early"))
}

fn parent_of(child: ScriptedModel, foreground: bool) -> ScriptedModel {
    echoing(ScriptedModel::new().reply(delegate("child", foreground)).say("early"))
        .on_prompt("child", child)
}

/// A host on `store` that can have detached jobs.
async fn durable(store: &MemoryStore, plugins: &[PluginEntry]) -> TestHost {
    let builder = host_builder().store(store.clone()).state_dir("never-created");
    TestHost::start_in(".", builder, plugins.to_vec()).await
}

#[tokio::test(start_paused = true)]
async fn a_foreground_subagents_hold_ends_at_the_querys_ceiling_and_is_marked_stale() {
    let (test, began) = (TestHost::start([work()]).await, Instant::now());
    let session = test.agent(parent_of(one_job(999), true)).await;
    drain(session.query_with("go", ceiling(5)).await.unwrap()).await;
    assert_eq!(began.elapsed().as_secs(), 5);
    let job = session.job(&session.jobs().await.unwrap()[0].job).await.unwrap();
    let (reason, sleeper) = (job.status().reason.unwrap(), labelled(test.host(), "sleep").await);
    assert_eq!((job.state(), job.text().unwrap()), (JobState::Failed, "early".into()));
    assert!(reason.contains("stale") && reason.contains(sleeper[0].as_str()), "{reason}");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_subagent_that_nobody_waits_for_holds_for_as_long_as_it_takes() {
    let test = TestHost::start([work()]).await;
    let session = test.agent(parent_of(one_job(9999), false)).await;
    session.send("go").unwrap();
    pass(10_000).await;
    assert_eq!(states(&session).await, [JobState::Completed]);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_last_query_names_the_services_that_it_stops_and_another_stops_none() {
    let test = TestHost::start([work()]).await;
    let session = test.agent(echoing(ScriptedModel::new().reply(service()))).await;
    assert_eq!(ask(&session).await.1.stopped, []);
    let last = session.query_with("go", QueryOptions::new().close_session()).await.unwrap();
    let outcome = last.outcome().await;
    assert!(outcome.is_success() && outcome.abandoned.is_empty());
    assert_eq!(outcome.stopped, labelled(test.host(), "sleep").await);
    session.closed().await;
    assert_eq!(states(&session).await, [JobState::Stopped]);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_result_names_the_tasks_and_services_of_subagents() {
    let child = echoing(ScriptedModel::new().reply(start(999)).reply(service()));
    for interrupts in [false, true] {
        let test = TestHost::start([work()]).await;
        let session = test.agent(parent_of(child.clone(), false)).await;
        let query = session.query_with("go", ceiling(5)).await.unwrap();
        pass(1).await;
        if interrupts {
            session.interrupt().await;
        }
        let outcome = query.outcome().await;
        let subagent = session.jobs().await.unwrap().remove(0).job;
        let [task, service] = &labelled(test.host(), "sleep").await[..] else { panic!() };
        assert_eq!(outcome.abandoned, [subagent, task.clone()]);
        assert_eq!(outcome.stopped, Vec::from_iter((!interrupts).then(|| service.clone())));
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_tasks_of_a_subagent_that_is_a_service_are_stopped_only_with_the_session() {
    let test = TestHost::start([work()]).await;
    let session = test.agent(echoing(ScriptedModel::new()).on_prompt("child", one_job(999))).await;
    let subagent = session.start_subagent(SubagentSpec::new("child")).await.unwrap();
    session.make_service(&subagent).await;
    pass(1).await;
    let outcome = ask(&session).await.1;
    assert!(outcome.is_success() && outcome.abandoned.is_empty() && outcome.stopped.is_empty());
    let last = session.query_with("go", QueryOptions::new().close_session()).await.unwrap();
    let (outcome, task) = (last.outcome().await, labelled(test.host(), "sleep").await.remove(0));
    assert_eq!((outcome.abandoned, outcome.stopped), (vec![], vec![subagent.id().clone(), task]));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_result_names_the_call_that_was_waiting_for_approval() {
    let asks = PluginEntry::from_fn("asks", async |plugin: Activation| {
        Ok(plugin.before_call(async |_, _| Ok(Decision::Ask("why".into())))?)
    });
    let test = TestHost::start([asks, work()]).await;
    let model = ScriptedModel::new().reply(start(1)).say("early").call("wait", no_input());
    let options = agent(model).approver(async |request: ApprovalRequest| {
        pass(if request.call.tool == "wait" { 999 } else { 0 }).await;
        Ok(Approval::Allow)
    });
    let session = test.location().open(options).await.unwrap();
    let outcome = session.query_with("go", ceiling(5)).await.unwrap().outcome().await;
    let tools: Vec<_> = outcome.unapproved.iter().map(|call| &call.tool).collect();
    assert_eq!((outcome.released, tools), (Released::Ceiling, vec![&"wait".to_owned()]));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_task_that_no_plugin_can_follow_is_named_and_nothing_settles_until_one_can() {
    let (store, plugins) = (MemoryStore::new(), [detacher()]);
    let test = durable(&store, &plugins).await;
    let session = test.agent(detaching()).await;
    drain(session.query_with("go", ceiling(1)).await.unwrap()).await;
    test.close().await;

    let test = durable(&store, &[]).await;
    let session = test.location().resume(session.id(), agent(detaching())).await.unwrap();
    let (events, outcome) = ask(&session).await;
    let job = labelled(test.host(), "detached").await;
    assert_eq!((outcome.released, outcome.code), (Released::Ended, Some(ErrorCode::Unsupported)));
    assert_eq!((&outcome.abandoned, &outcome.left_running), (&job, &job));
    assert!(matches!(&events[1], Event::Warning { message, .. } if message.contains(&*job[0])));

    test.rebuild(plugins).await;
    let outcome = ask(&session).await.1;
    assert!(outcome.is_success() && outcome.text.contains("the detached result"), "{outcome:?}");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_stopped_subagents_detached_job_is_named_and_a_resume_delivers_its_result() {
    let (store, plugins) = (MemoryStore::new(), [work(), detacher()]);
    let options = agent(parent_of(detaching(), false));
    let test = durable(&store, &plugins).await;
    let session = test.location().open(options.clone()).await.unwrap();
    let query = session.query_with("go", ceiling(1).close_session()).await.unwrap();
    let (outcome, job) = (query.outcome().await, labelled(test.host(), "detached").await);
    assert!(outcome.abandoned.contains(&job[0]) && outcome.left_running == job, "{outcome:?}");
    test.close().await;

    let test = durable(&store, &plugins).await;
    let session = test.location().resume(session.id(), options).await.unwrap();
    let outcome = ask(&session).await.1;
    assert!(outcome.is_success() && outcome.text.contains("the detached result"), "{outcome:?}");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_detached_job_that_a_subagent_leaves_holds_its_parents_query() {
    let test = durable(&MemoryStore::new(), &[work(), detacher()]).await;
    let session = test.agent(parent_of(detaching(), false)).await;
    let query = session.query("go").await.unwrap();
    pass(1).await;
    session.live_jobs()[0].stop(secs(1)).await;
    let outcome = query.outcome().await;
    assert!(outcome.is_success() && outcome.text.contains("the detached result"), "{outcome:?}");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_resumed_subagent_keeps_its_parent_and_its_depth() {
    let builder = host_builder().limits(Limits::new().subagent_depth(1));
    let test = TestHost::start_with(builder, [work()]).await;
    let session = test.agent(parent_of(ScriptedModel::new().say("done"), true)).await;
    let (events, _) = ask(&session).await;
    let child = events.iter().find_map(|event| match event {
        Event::Text { session: speaker, .. } if speaker != session.id() => Some(speaker),
        _ => None,
    });
    let child = test.location().resume(child.unwrap(), agent(ScriptedModel::new())).await.unwrap();
    assert_eq!(child.parent(), Some(session.id()));
    let deeper = child.start_subagent(SubagentSpec::new("deeper")).await;
    assert_eq!(deeper.unwrap_err().code(), ErrorCode::LimitReached);
    test.close().await;
}

#[test]
fn an_event_of_a_later_release_can_be_read() {
    let event = serde_json::from_value::<Event>(json!({ "type": "from_the_future", "field": 1 }));
    assert_eq!(event.unwrap(), Event::Unknown);
}

#[tokio::test(start_paused = true)]
async fn no_job_starts_while_a_query_is_stopping_its_tasks() {
    let test = TestHost::start([]).await;
    let session = test.agent(ScriptedModel::new().say("early")).await;
    session.start_job(JobSpec::new("slow"), |job| slow_to_stop(job, 5)).await.unwrap();
    let query = session.query_with("go", ceiling(1)).await.unwrap();
    pass(2).await;
    assert!(session.start_job(JobSpec::new("late"), |_| slept(1)).await.is_err());
    assert_eq!(query.outcome().await.released, Released::Ceiling);
    test.close().await;
}
