//! Approvals as events, answered by id.

use scopetree_host::testing::{ScriptedModel, TestHost, host_builder};
use scopetree_host::*;

use crate::support::*;

fn daring() -> ScriptedModel {
    echoing(ScriptedModel::new().call("risky", no_input()))
}

fn states_in(events: &[Event]) -> Vec<ApprovalState> {
    let state = |event: &Event| if let Event::Approval(it) = event { Some(it.state) } else { None };
    events.iter().filter_map(state).collect()
}

#[tokio::test(start_paused = true)]
async fn a_subagents_call_is_answered_through_the_top_session_once() {
    let ran = Log::default();
    let test = TestHost::start([work(), risky(&ran)]).await;
    for (answer, state, calls) in [
        (Approval::Allow, ApprovalState::Allowed, 1),
        (Approval::Deny("not today".into()), ApprovalState::Denied, 0),
    ] {
        let model =
            echoing(ScriptedModel::new().reply(delegate("dare", true))).on_prompt("dare", daring());
        let session = test.location().open(agent(model).approvals_by_id()).await.unwrap();
        let query = session.query("go").await.unwrap();
        pass(3600).await;
        let [pending] = &session.approvals()[..] else { panic!() };
        assert!(pending.session != *session.id() && pending.reason == "it is risky");
        assert!(test.session().answer_approval(&pending.id, Approval::Allow).await.is_err());
        session.answer_approval(&pending.id, answer).await.unwrap();
        let second = session.answer_approval(&pending.id, Approval::Allow).await.unwrap_err();
        assert!(second.to_string().contains("waits for approval"), "{second}");
        let (events, outcome) = drain(query).await;
        assert!(outcome.is_success());
        assert_eq!(
            (states_in(&events), ran.take().len()),
            (vec![ApprovalState::Pending, state], calls)
        );
    }
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn waiting_is_opt_in_and_an_approver_shows_as_events_too() {
    let ran = Log::default();
    let test = TestHost::start([risky(&ran)]).await;
    assert_eq!(states_in(&ask(&test.agent(daring()).await).await.0), []);
    assert!(ran.take().is_empty());
    let options = agent(daring()).approver(async |_| Ok(Approval::Allow));
    let (events, _) = ask(&test.location().open(options).await.unwrap()).await;
    assert_eq!(states_in(&events), [ApprovalState::Pending, ApprovalState::Allowed]);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_call_withdraws_its_request_for_good() {
    let test = TestHost::start([risky(&Log::default())]).await;
    let options = agent(daring()).approvals_by_id();
    let session = test.location().open(options.clone()).await.unwrap();
    let query = session.query("go").await.unwrap();
    pass(1).await;
    query.request_cancel();
    let (events, outcome) = drain(query).await;
    assert_eq!(states_in(&events), [ApprovalState::Pending, ApprovalState::Withdrawn]);
    assert_eq!(outcome.unapproved.len(), 1);
    session.close().await.unwrap();
    assert_eq!(test.location().resume(session.id(), options).await.unwrap().approvals(), []);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_subagents_request_outlasts_the_mistakes_of_the_next_host() {
    let (store, ran) = (store::MemoryStore::new(), Log::default());
    let plugins = [work(), risky(&ran)];
    let model = ScriptedModel::new().reply(delegate("dare", true));
    let options = agent(echoing(model).on_prompt("dare", daring()));
    let test = TestHost::start_with(host_builder().store(store.clone()), plugins.clone()).await;
    let session = test.location().open(options.clone().approvals_by_id()).await.unwrap();
    session.send("go").unwrap();
    pass(1).await;
    let pending = session.approvals().remove(0);
    let waiting = test.host().snapshot().sessions().map(|it| it.pending_approvals).sum::<usize>();
    assert_eq!(waiting, 1);
    test.host().suspend().await.unwrap();

    let next = host_builder().store(store).build().await.unwrap();
    let location = next.location_of(session.id()).await.unwrap();
    location.activate(plugins).await.unwrap();
    let alone = location.resume(&pending.session, options.clone()).await.unwrap_err();
    assert!(alone.to_string().contains(session.id().as_str()), "{alone}");
    let session = location.take_over(options).await.unwrap().remove(0).1.unwrap();
    pass(1).await;
    session.answer_approval(&pending.id, Approval::Allow).await.unwrap();
    pass(1).await;
    assert_eq!(ran.take().len(), 1);
    next.close().await.unwrap();
}
