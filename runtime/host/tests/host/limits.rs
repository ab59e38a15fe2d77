//! Rule 4: a limit belongs to the query. Rule 5: accepted input gets a turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use scopetree_host::testing::{ScriptedModel, TestHost, host_builder};
use scopetree_host::*;

use crate::support::*;

struct Counted(ScriptedModel, Arc<AtomicU32>);

#[async_trait]
impl Model for Counted {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        self.1.fetch_add(1, SeqCst);
        self.0.respond(request).await
    }
}

fn counted(model: ScriptedModel) -> (SessionOptions, Arc<AtomicU32>) {
    let calls = Arc::new(AtomicU32::new(0));
    (SessionOptions::new().backend(Agent::new(Counted(model, calls.clone()))), calls)
}

fn looping() -> ScriptedModel {
    ScriptedModel::new().otherwise(|_| ModelReply::call("wait", no_input()))
}

fn assert_ended_by_a_limit(outcome: &Outcome) {
    let expected = (Released::Ended, Some(ErrorCode::LimitReached), true);
    assert_eq!((outcome.released, outcome.code, outcome.is_error), expected, "{outcome:?}");
}

#[tokio::test(start_paused = true)]
async fn the_turn_limit_with_no_task_live_is_not_settled() {
    let test = TestHost::start([work()]).await;
    let session = test.location().open(agent(looping()).max_turns(2)).await.unwrap();
    assert_ended_by_a_limit(&ask(&session).await.1);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_full_conversation_is_not_settled() {
    let test =
        TestHost::start_with(host_builder().limits(Limits::new().messages(3)), [work()]).await;
    assert_ended_by_a_limit(&ask(&test.agent(looping()).await).await.1);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn subagents_count_against_a_limit_that_was_set_and_not_against_the_default() {
    let three =
        (0..3).fold(ScriptedModel::new(), |script, _| script.reply(delegate("loop", false)));
    let model = echoing(three).on_prompt("loop", looping());
    let test = TestHost::start([work()]).await;

    let (options, calls) = counted(model.clone());
    let session = test.location().open(options.max_turns(10)).await.unwrap();
    assert_ended_by_a_limit(&ask(&session).await.1);
    assert_eq!(calls.load(SeqCst), 10);

    let one = echoing(ScriptedModel::new().reply(delegate("loop", true)));
    let (options, calls) = counted(one.on_prompt("loop", looping()));
    let outcome = ask(&test.location().open(options).await.unwrap()).await.1;
    assert_eq!((outcome.released, calls.load(SeqCst)), (Released::Settled, 502));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn prompts_and_wakes_start_no_new_count_within_a_query() {
    for by_wake in [false, true] {
        let test = TestHost::start([work()]).await;
        let (options, calls) = counted(one_job(300));
        let session = test.location().open(options.max_turns(5)).await.unwrap();
        let nag = async {
            loop {
                pass(1).await;
                if by_wake {
                    session.schedule(WakeSpec::after(secs(0), "a file changed")).await.unwrap();
                } else {
                    session.send("a file changed").unwrap();
                }
            }
        };
        let (_, outcome) = tokio::select! { asked = ask(&session) => asked, never = nag => never };
        assert_ended_by_a_limit(&outcome);
        assert_eq!(calls.load(SeqCst), 5);
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn outside_a_query_each_prompt_and_each_wake_starts_a_new_count() {
    let test = TestHost::start([work()]).await;
    let (options, calls) = counted(looping());
    let session = test.location().open(options.max_turns(3)).await.unwrap();
    session.send("go").unwrap();
    pass(1).await;
    session.schedule(WakeSpec::after(secs(1), "again")).await.unwrap();
    pass(2).await;
    session.send("once more").unwrap();
    pass(1).await;
    assert_eq!(calls.load(SeqCst), 9);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_prompt_to_a_subagent_that_is_finishing_gets_a_turn_or_is_refused() {
    let test = TestHost::start([]).await;
    let child = echoing(ScriptedModel::new().slow_reply(secs(1), ModelReply::text("done")));
    for yields in 0..30 {
        let spec = SubagentSpec::new("go").backend(Agent::new(child.clone()));
        let job = test.session().start_subagent(spec).await.unwrap();
        tokio::time::sleep(secs(1) / 2).await;
        let sessions = test.location().sessions();
        let subagent = sessions.iter().find(|session| session.parent().is_some()).unwrap();
        tokio::time::sleep(secs(1) / 2).await;
        for _ in 0..yields {
            tokio::task::yield_now().await;
        }
        let sent = subagent.send("one more thing");
        job.ended().await;
        match sent {
            Ok(()) => assert_eq!(job.text().unwrap(), "heard: one more thing"),
            Err(error) => assert_eq!(error.code(), ErrorCode::Closed),
        }
    }
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn locations_are_limited() {
    let test = TestHost::start_with(host_builder().limits(Limits::new().locations(1)), []).await;
    assert_eq!(test.host().location(".").unwrap_err().code(), ErrorCode::LimitReached);
    test.host().location(test.location().cwd()).unwrap();
    test.location().close().await.unwrap();
    test.host().location(".").unwrap();
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_prompt_may_be_exactly_as_long_as_the_limit() {
    let builder = host_builder().limits(Limits::new().message_bytes(1000));
    let test = TestHost::start_with(builder, []).await;
    let session = test.agent(ScriptedModel::new().say("ok")).await;
    assert_eq!(session.send("x".repeat(1001)).unwrap_err().code(), ErrorCode::LimitReached);
    session.send("x".repeat(1000)).unwrap();
    test.close().await;
}
