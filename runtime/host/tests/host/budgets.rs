//! Usage and budgets over a tree of subagents.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use scopetree_host::testing::{ScriptedModel, TestHost, host_builder};
use scopetree_host::*;

use crate::support::*;

const CALL_TOKENS: u64 = 100;

/// Grows a tree of 30 subagents, three levels deep, in which nobody ever answers.
struct Spender {
    budget: u64,
    seed: u64,
    calls: AtomicU64,
    spent: AtomicU64,
    late_starts: AtomicU64,
}

#[async_trait]
impl Model for Spender {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        let is_late = self.spent.load(Ordering::SeqCst) >= self.budget;
        self.late_starts.fetch_add(is_late.into(), Ordering::SeqCst);
        let mut dice =
            fastrand::Rng::with_seed(self.seed + self.calls.fetch_add(1, Ordering::SeqCst));
        tokio::time::sleep(Duration::from_millis(dice.u64(500..1000))).await;
        self.spent.fetch_add(CALL_TOKENS, Ordering::SeqCst);
        let (level, width) = match request.messages() {
            [first] => match first.text().unwrap() {
                "go" => ("1", 3),
                "1" => ("2", 3),
                "2" => ("3", 2),
                _ => ("", 0),
            },
            _ => ("", 0),
        };
        let mut reply = ModelReply::call("nothing", no_input());
        reply.calls.extend((0..width).flat_map(|_| delegate(level, false).calls));
        Ok(costing(CALL_TOKENS, reply))
    }
}

#[tokio::test(start_paused = true)]
async fn a_budget_holds_over_30_nested_subagents() {
    for seed in 0..10 {
        let budget = 10_000 + seed * 730;
        let (calls, spent, late_starts) = Default::default();
        let model = Arc::new(Spender { budget, seed: seed << 32, calls, spent, late_starts });
        let test = TestHost::start([work()]).await;
        let options = SessionOptions::new().backend(Agent::new(model.clone()));
        let session =
            test.location().open(options.budget(Budget::new().tokens(budget))).await.unwrap();
        let (_, outcome) = ask(&session).await;

        assert_eq!(
            (outcome.released, outcome.code),
            (Released::Ended, Some(ErrorCode::LimitReached))
        );
        assert!(outcome.text.contains(&format!("budget of {budget} tokens")), "{}", outcome.text);
        assert_eq!(test.host().store().jobs(&Default::default()).await.unwrap().len(), 30);
        assert_eq!(model.late_starts.load(Ordering::SeqCst), 0);
        let spent = model.spent.load(Ordering::SeqCst);
        assert!((budget..budget + 31 * CALL_TOKENS).contains(&spent), "{spent} of {budget}");
        session.close().await.unwrap();
        let stored = test.host().session_info(session.id()).await.unwrap().usage;
        assert_eq!([outcome.usage, session.usage(), stored], [Usage::new(spent, 0); 3]);
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn usage_is_whole_while_subagents_run_and_after_a_resume() {
    let child =
        ScriptedModel::new().reply(costing(1200, start(60))).otherwise(|_| ModelReply::text("ok"));
    let model = echoing(ScriptedModel::new().reply(costing(100, delegate("child", false))));
    let options = agent(model.on_prompt("child", child));
    let test = TestHost::start([work()]).await;
    let session = test.location().open(options.clone()).await.unwrap();
    let query = session.query("go").await.unwrap();
    pass(10).await;
    assert_eq!(session.usage(), Usage::new(1300, 0));
    let totals = drain(query).await.0.into_iter().filter_map(|event| match event {
        Event::Usage { session, usage, .. } => Some((session, usage.input_tokens)),
        _ => None,
    });
    assert_eq!(totals.collect::<Vec<_>>(), [100, 1300].map(|total| (session.id().clone(), total)));

    session.add_usage(Usage::new(0, 5));
    session.close().await.unwrap();
    let resumed = test.location().resume(session.id(), options).await.unwrap();
    assert_eq!(resumed.usage(), Usage::new(1300, 5));
    assert_eq!(ask(&resumed).await.1.usage, Usage::default(), "a query counts only its own");
    test.close().await;
}

fn ten_a_reply() -> ScriptedModel {
    ScriptedModel::new().otherwise(|_| costing(10, ModelReply::text("ok")))
}

#[tokio::test(start_paused = true)]
async fn a_spent_budget_stays_spent_until_it_is_raised() {
    let test = TestHost::start([work()]).await;
    let limited = agent(ten_a_reply()).budget(Budget::new().tokens(10));
    let session = test.location().open(limited).await.unwrap();
    assert!(ask(&session).await.1.is_success());
    session.close().await.unwrap();
    let session = test.location().resume(session.id(), agent(ten_a_reply())).await.unwrap();
    assert_eq!(ask(&session).await.1.code, Some(ErrorCode::LimitReached));
    session.set_budget(Budget::new().tokens(20)).await.unwrap();
    assert_eq!(test.host().session_info(session.id()).await.unwrap().budget.tokens, Some(20));
    assert!(ask(&session).await.1.is_success());
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_subagents_part_ends_only_that_subagent_and_outlasts_a_follow_up() {
    let looping =
        ScriptedModel::new().otherwise(|_| costing(10, ModelReply::call("wait", no_input())));
    let named = AgentSpec::new("thrifty").budget(Budget::new().tokens(20));
    let test = TestHost::start_with(host_builder().agent(named), [work()]).await;
    let session = test.agent(echoing(ScriptedModel::new()).on_prompt("loop", looping)).await;
    let spec = SubagentSpec::new("loop");
    let spent_after = async |spec| {
        let job = session.start_subagent(spec).await.unwrap();
        assert!(job.ended().await.reason.unwrap().contains("budget"));
        (job.id().to_string(), session.usage().input_tokens)
    };
    let (job, spent) = spent_after(spec.clone().budget(Budget::new().tokens(30))).await;
    assert_eq!(spent, 30);
    assert_eq!(spent_after(spec.clone().resume(job)).await.1, 30);
    assert_eq!(spent_after(spec.agent("thrifty")).await.1, 50);
    assert!(ask(&session).await.1.is_success());
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_budget_in_dollars_needs_prices() {
    struct Unpriced;
    #[async_trait]
    impl Model for Unpriced {
        async fn respond(&self, _: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
            unreachable!()
        }
        fn lacks_price(&self) -> bool {
            true
        }
    }
    let (test, dollar) = (TestHost::start([work()]).await, Budget::new().usd(1.0));
    let open = async |options: SessionOptions| test.location().open(options.budget(dollar)).await;
    let known = open(SessionOptions::new().backend(Agent::new(Unpriced))).await.unwrap_err();
    assert_eq!(known.code(), ErrorCode::Unsupported);

    let session = open(agent(ten_a_reply())).await.unwrap();
    let subagent = SubagentSpec::new("?").backend(Agent::new(Unpriced));
    assert_eq!(session.start_subagent(subagent).await.unwrap_err(), known);
    assert!(ask(&session).await.1.is_success());
    assert_eq!(ask(&session).await.1.error, Some(known.to_string()), "found out by a call");

    let mut priced = costing(10, ModelReply::call("wait", no_input()));
    priced.usage.cost_usd = Some(0.25);
    let session =
        open(agent(ScriptedModel::new().otherwise(move |_| priced.clone()))).await.unwrap();
    let outcome = ask(&session).await.1;
    assert_eq!((outcome.code, outcome.usage.cost_usd), (Some(ErrorCode::LimitReached), Some(1.0)));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_subagent_that_is_resumed_alone_spends_its_parents_budget() {
    let test = TestHost::start([]).await;
    let limited = agent(ten_a_reply()).budget(Budget::new().tokens(30));
    let session = test.location().open(limited.paused()).await.unwrap();
    session.add_usage(Usage::new(10, 0));
    let job = session.start_subagent(SubagentSpec::new("go")).await.unwrap();
    job.ended().await;
    let mut stored = test.host().store().jobs(&store::JobQuery::new(store::JobFilter::All)).await;
    let child = stored.as_mut().unwrap()[0].runner_state["session"].as_str().unwrap().into();
    session.close().await.unwrap();

    let child = test.location().resume(&child, agent(ten_a_reply())).await.unwrap();
    assert!(ask(&child).await.1.is_success());
    assert_eq!(ask(&child).await.1.code, Some(ErrorCode::LimitReached));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_turn_that_a_budget_refuses_ends_once() {
    let test = TestHost::start([]).await;
    let limited = agent(ten_a_reply()).budget(Budget::new().tokens(0));
    let session = test.location().open(limited).await.unwrap();
    let mut events = session.events(session.cursor());
    session.send("go").unwrap();
    pass(1).await;
    session.close().await.unwrap();
    let mut ends = 0;
    while let Some(event) = events.next().await {
        ends += usize::from(matches!(event.1, Event::TurnEnded { is_error: true, .. }));
    }
    assert_eq!(ends, 1);
    test.close().await;
}
