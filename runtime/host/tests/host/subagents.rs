//! Subagents, also nested.

use scopetree_host::testing::{ScriptedModel, TestHost, host_builder};
use scopetree_host::*;
use serde_json::json;

use crate::support::*;

fn delegating(prompt: &str) -> ScriptedModel {
    echoing(ScriptedModel::new().call("delegate", json!({ "prompt": prompt })).say("early"))
}

#[tokio::test(start_paused = true)]
async fn a_parent_hears_only_the_final_answer_of_nested_subagents() {
    let test = TestHost::start([work()]).await;
    let model = delegating("child")
        .on_prompt("child", delegating("grandchild"))
        .on_prompt("grandchild", one_job(3600));
    let session = test.agent(model).await;
    let options = QueryOptions::new().ceiling(Ceiling::Unlimited);
    let (events, outcome) = drain(session.query_with("go", options).await.unwrap()).await;
    assert!(
        outcome.is_success()
            && outcome.text.contains("slept 3600")
            && !outcome.text.contains("early")
    );
    let own: Vec<_> =
        notices(&events).iter().map(|notice| notice.session == *session.id()).collect();
    assert_eq!((own, replies(&session).await), (vec![false, false, true], 3));
    assert_eq!(test.location().sessions().len(), 2, "the subagents' sessions are closed");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_subagent_survives_an_interrupt_and_ends_with_its_session() {
    let test = TestHost::start([work()]).await;
    let model = ScriptedModel::new()
        .call("delegate", json!({ "prompt": "child" }))
        .slow_reply(secs(99), start(1));
    let session = test.agent(model.on_prompt("child", one_job(999))).await;
    session.send("go").unwrap();
    pass(1).await;
    session.interrupt().await;
    pass(200).await;
    assert_eq!((session.is_in_turn(), states(&session).await), (false, vec![JobState::Running]));

    let child = test
        .location()
        .sessions()
        .into_iter()
        .find(|other| other.parent() == Some(session.id()))
        .unwrap();
    let jobs = [session.live_jobs(), child.live_jobs()].concat();
    session.close().await.unwrap();
    assert_eq!(jobs.iter().map(Job::state).collect::<Vec<_>>(), [JobState::Stopped; 2]);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn hooks_and_the_approver_keep_working_during_a_hold() {
    let guard = PluginEntry::from_fn("guard", async |plugin: Activation| {
        let ask = |call: ToolUse| {
            if call.tool == "start" { Decision::Ask("?".into()) } else { Decision::Allow }
        };
        Ok(plugin.before_call(async move |_, call| Ok(ask(call)))?)
    });
    let test = TestHost::start([guard, work()]).await;
    let child = ScriptedModel::new().slow_reply(secs(30), start(1)).say("refused");
    let options = agent(delegating("child").on_prompt("child", child))
        .approver(async |_| Ok(Approval::Deny("not now".into())));
    let (events, outcome) = ask(&test.location().open(options).await.unwrap()).await;
    let held = events.iter().position(|event| matches!(event, Event::Held { .. })).unwrap();
    assert!(
        json!(events[held..]).to_string().contains("not now") && outcome.text.contains("refused")
    );
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_failed_subagent_is_a_failed_job_and_its_cost_counts() {
    let test = TestHost::start([work()]).await;
    let mut costly = ModelReply::call("wait", no_input());
    costly.usage = Usage::new(100, 7);
    let (events, outcome) = ask(&test
        .agent(delegating("child").on_prompt("child", ScriptedModel::new().reply(costly)))
        .await)
    .await;
    let notice = notices(&events)[0];
    assert_eq!(
        (notice.status.state, &*notice.text),
        (JobState::Failed, "the script has no step 2")
    );
    assert_eq!(outcome.usage, Usage::new(100, 7));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn depth_and_count_are_limited() {
    for (limits, what) in [
        (Limits::new(), "3 levels of subagents"),
        (Limits::new().subagents(2), "2 running subagents"),
    ] {
        let test = TestHost::start_with(host_builder().limits(limits), [work()]).await;
        let (events, outcome) = ask(&test.agent(delegating("again")).await).await;
        assert!(outcome.is_success() && json!(events).to_string().contains(what), "{what}");
        test.close().await;
    }
}
