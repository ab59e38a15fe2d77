//! Passing sessions from a host that is suspended, or crashes, to the next.

use std::sync::atomic::Ordering;

use scopetree_host::store::Retention;
use scopetree_host::testing::{ScriptedModel, host_builder};
use scopetree_host::*;
use serde_json::json;

use crate::support::*;

#[derive(Debug, Clone, Copy, PartialEq)]
enum End {
    Suspend,
    Crash,
}

struct Fleet {
    store: Flaky,
    host: Host,
    location: Location,
    options: SessionOptions,
    ran: Log,
}

impl Fleet {
    async fn start(model: ScriptedModel) -> (Self, Session) {
        let options = agent(model).approvals_by_id();
        let fleet = Self::on(Flaky::with_values(), options.clone(), Log::default()).await;
        let session = fleet.location.open(options).await.unwrap();
        (fleet, session)
    }

    async fn on(store: Flaky, options: SessionOptions, ran: Log) -> Self {
        let host = host_builder().store(store.clone()).build().await.unwrap();
        let location = host.location(".").unwrap();
        location.activate([work(), risky(&ran)]).await.unwrap();
        Self { store, host, location, options, ran }
    }

    /// Ends this host, and starts the next, which has opened nothing yet.
    async fn replace(&mut self, end: End) {
        if end == End::Suspend {
            self.host.suspend().await.unwrap();
        }
        let store = self.store.crash(&self.host).await;
        *self = Self::on(store, self.options.clone(), self.ran.clone()).await;
    }

    async fn deploy(&mut self, end: End) -> Session {
        self.replace(end).await;
        assert_eq!(self.host.sessions_left_open().await.unwrap().len(), 1);
        let mut taken = self.location.take_over(self.options.clone()).await.unwrap();
        assert!(self.location.take_over(self.options.clone()).await.unwrap().is_empty());
        taken.remove(0).1.unwrap()
    }
}

async fn transcript(session: &Session) -> Vec<String> {
    let messages = session.messages().await.unwrap();
    messages.iter().filter_map(Message::text).filter(|it| !it.is_empty()).map(Into::into).collect()
}

fn thinking(seconds: u64) -> ScriptedModel {
    echoing(ScriptedModel::new().slow_reply(secs(seconds), ModelReply::text("thought")))
}

#[tokio::test(start_paused = true)]
async fn stored_prompts_keep_their_order_and_a_suspend_stores_the_sent_ones() {
    for (end, expected) in [(End::Suspend, "a\n\nb\n\nc"), (End::Crash, "a\n\nc")] {
        let (mut fleet, session) = Fleet::start(thinking(1000)).await;
        session.send("go").unwrap();
        pass(1).await;
        session.enqueue("a").await.unwrap();
        session.send("b").unwrap();
        session.enqueue("c").await.unwrap();
        let session = fleet.deploy(end).await;
        pass(2000).await;
        assert_eq!(transcript(&session).await, ["go", expected, "thought"]);
        let session = fleet.deploy(end).await;
        pass(2000).await;
        assert_eq!(session.message_count(), 3, "nothing is done twice");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stored_prompt_keeps_its_closed_session_and_a_refused_one_is_gone() {
    let store = Flaky::with_values();
    let builder = host_builder().store(store.clone()).retention(Retention::new().sessions(0));
    let (host, options) = (builder.build().await.unwrap(), agent(thinking(100)));
    let session = host.location(".").unwrap().open(options.clone()).await.unwrap();
    session.send("go").unwrap();
    pass(1).await;
    store.loses_replies.store(true, Ordering::SeqCst);
    assert_eq!(session.enqueue("refused").await.unwrap_err().code(), ErrorCode::Store);
    store.loses_replies.store(false, Ordering::SeqCst);
    session.enqueue("kept").await.unwrap();
    session.close().await.unwrap();
    host.prune().await.unwrap();
    assert_eq!(host.sessions_left_open().await.unwrap(), []);
    let session = session.location().resume(session.id(), options).await.unwrap();
    pass(200).await;
    assert_eq!(transcript(&session).await, ["go", "kept", "thought"]);
    host.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn only_a_turn_that_the_end_cut_off_goes_on_and_only_on_request() {
    for end in [End::Suspend, End::Crash] {
        let (mut fleet, session) = Fleet::start(thinking(1000)).await;
        session.send("go").unwrap();
        pass(1).await;
        fleet.replace(end).await;
        let session = fleet.location.resume(session.id(), fleet.options.clone()).await.unwrap();
        pass(1).await;
        assert!(!session.is_in_turn() && session.carry_on());
        pass(1).await;
        assert!(session.is_in_turn());

        session.interrupt().await;
        pass(1).await;
        let session = fleet.deploy(end).await;
        pass(2000).await;
        assert_eq!(transcript(&session).await, ["go"], "an interrupted turn stays over");
    }
}

#[tokio::test(start_paused = true)]
async fn a_suspend_lets_the_step_in_flight_finish_and_stops_what_cannot_go_on() {
    let model = echoing(ScriptedModel::new().slow_reply(secs(2), start(9999)));
    let (mut fleet, session) = Fleet::start(model).await;
    let query = session.query("go").await.unwrap();
    pass(1).await;
    let session = fleet.deploy(End::Suspend).await;
    assert_eq!(query.outcome().await.released, Released::Interrupted);
    pass(1).await;
    let messages = session.messages().await.unwrap();
    assert!(matches!(messages[2], Message::ToolResult { is_error: false, .. }), "{messages:?}");
    assert_eq!(states(&session).await, [JobState::Stopped]);
    assert!(messages[4].text().unwrap().contains("its host was suspended"), "{messages:?}");
}

#[tokio::test(start_paused = true)]
async fn nested_subagents_outlast_any_number_of_suspends() {
    for foreground in [false, true] {
        let delegating = |prompt| echoing(ScriptedModel::new().reply(delegate(prompt, foreground)));
        let model = delegating("child")
            .on_prompt("child", delegating("grandchild"))
            .on_prompt("grandchild", thinking(1000));
        let (mut fleet, mut session) = Fleet::start(model).await;
        let query = session.query("go").await.unwrap();
        for _ in 0..6 {
            pass(10).await;
            session = fleet.deploy(End::Suspend).await;
        }
        assert_eq!(query.outcome().await.left_running.len(), 2);
        pass(1001).await;
        let jobs = fleet.host.store().jobs(&Default::default()).await.unwrap();
        assert_eq!(
            jobs.iter().map(|job| job.status.state).collect::<Vec<_>>(),
            [JobState::Completed; 2]
        );
        assert!(transcript(&session).await.pop().unwrap().contains("thought"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_subagents_steering_and_follow_up_outlast_its_host() {
    for end in [End::Suspend, End::Crash] {
        let child =
            ScriptedModel::new().say("first").slow_reply(secs(1000), ModelReply::text("second"));
        let (mut fleet, session) =
            Fleet::start(echoing(ScriptedModel::new()).on_prompt("one", child)).await;
        let first = session.start_subagent(SubagentSpec::new("one")).await.unwrap();
        first.ended().await;
        let spec = SubagentSpec::new("two").resume(first.id().as_str());
        let second = session.start_subagent(spec).await.unwrap();
        pass(1).await;
        second.write("steer", false).await.unwrap();
        let session = fleet.deploy(end).await;
        session.job(second.id()).await.unwrap().ended().await;
        let records = session.job_records().await.unwrap();
        let child = records[1].runner_state["session"].as_str().unwrap().into();
        let child = fleet.location.resume(&child, SessionOptions::new()).await.unwrap();
        assert_eq!(transcript(&child).await, ["one", "first", "two", "steer", "second"]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_approval_waits_on_under_its_id_and_its_call_runs_once() {
    for (end, is_nested) in
        [(End::Suspend, false), (End::Crash, false), (End::Suspend, true), (End::Crash, true)]
    {
        let daring = echoing(
            ScriptedModel::new()
                .reply(ModelReply::call("risky", no_input()).and_call("risky", no_input())),
        );
        let parent = echoing(ScriptedModel::new().reply(delegate("dare", false)))
            .on_prompt("dare", daring.clone());
        let (mut fleet, session) = Fleet::start(if is_nested { parent } else { daring }).await;
        session.send("go").unwrap();
        pass(1).await;
        let pending = session.approvals();
        fleet.deploy(end).await;
        pass(1).await;
        let session = fleet.deploy(end).await;
        assert!(pending.len() == 2 && pending.iter().all(|it| session.approvals().contains(it)));
        session.answer_approval(&pending[0].id, Approval::Allow).await.unwrap();
        pass(1).await;

        let session = fleet.deploy(end).await;
        assert_eq!(session.approvals(), pending[1..]);
        session.answer_approval(&pending[1].id, Approval::Deny("no".into())).await.unwrap();
        pass(1).await;
        let session = fleet.deploy(end).await;
        pass(1).await;
        assert_eq!((fleet.ran.take().len(), session.approvals()), (1, vec![]));
        let stored = fleet.host.store().messages(&pending[0].session, 2).await.unwrap();
        assert_eq!(json!(stored)[0]["is_error"], false);
        assert_eq!(
            json!(stored)[1]["output"]["error"],
            json!({ "code": "denied", "message": "no" })
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_is_kept_until_a_turn_acts_on_it() {
    let (mut fleet, session) =
        Fleet::start(echoing(ScriptedModel::new().call("risky", no_input()))).await;
    session.send("go").unwrap();
    pass(1).await;
    fleet.replace(End::Suspend).await;
    let paused = fleet.location.resume(session.id(), fleet.options.clone().paused()).await.unwrap();
    paused.answer_approval(&paused.approvals()[0].id, Approval::Allow).await.unwrap();
    fleet.deploy(End::Crash).await;
    pass(1).await;
    assert_eq!(fleet.ran.take(), ["risky"]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_had_begun_is_not_run_again_for_its_nested_approval() {
    let (mut fleet, session) =
        Fleet::start(echoing(ScriptedModel::new().call("outer", no_input()))).await;
    session.send("go").unwrap();
    pass(1).await;
    assert_eq!(session.approvals().len(), 1);
    let session = fleet.deploy(End::Suspend).await;
    pass(1).await;
    assert_eq!(session.approvals(), []);
    assert!(json!(session.messages().await.unwrap())[2].to_string().contains("cut off"));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_allowed_during_a_suspend_runs_in_the_next_host() {
    let (mut fleet, session) =
        Fleet::start(echoing(ScriptedModel::new().call("risky", no_input()))).await;
    session.send("go").unwrap();
    // Its model call keeps the suspend waiting.
    fleet.location.open(agent(thinking(1000))).await.unwrap().send("go").unwrap();
    pass(1).await;
    let allow = async {
        pass(1).await;
        session.answer_approval(&session.approvals()[0].id, Approval::Allow).await.unwrap();
    };
    tokio::join!(fleet.replace(End::Suspend), allow);
    assert!(fleet.ran.take().is_empty());
    fleet.location.resume(session.id(), fleet.options.clone()).await.unwrap();
    pass(1).await;
    assert_eq!(fleet.ran.take(), ["risky"]);
}

#[tokio::test(start_paused = true)]
async fn a_suspend_does_not_wait_for_an_idle_session() {
    let (fleet, _session) = Fleet::start(thinking(0)).await;
    let began = tokio::time::Instant::now();
    fleet.host.suspend().await.unwrap();
    assert!(began.elapsed() < secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_suspend_waits_for_a_reply_or_a_result_that_comes_within_the_grace() {
    let command = ModelReply::call("start", json!({ "secs": 2, "foreground": true }));
    for (model, last) in
        [(thinking(2), "thought"), (ScriptedModel::new().reply(command), "completed")]
    {
        let (fleet, session) = Fleet::start(model).await;
        session.send("go").unwrap();
        pass(1).await;
        fleet.host.suspend().await.unwrap();
        let stored = fleet.host.store().messages(session.id(), 0).await.unwrap();
        assert!(json!(stored.last()).to_string().contains(last), "{stored:?}");
    }
}
