//! What the next host makes of a crashed one's jobs (invariant 11).

use std::sync::atomic::Ordering::SeqCst;

use scopetree_host::store::{JobFilter, JobQuery, JobRecord, MemoryStore, Store, Write};
use scopetree_host::testing::{ScriptedModel, TestHost, host_builder};
use scopetree_host::*;
use serde_json::json;

use crate::support::*;

/// A host that can crash and start again on the same records.
struct Machine {
    store: Flaky,
    host: Host,
    location: Location,
}

impl Machine {
    async fn start(store: Flaky) -> Self {
        let host = host_builder().store(store.clone()).build().await.unwrap();
        let location = host.location(".").unwrap();
        location.activate([work()]).await.unwrap();
        Self { store, host, location }
    }

    async fn restart(self) -> Self {
        Self::start(self.store.crash(&self.host).await).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_job_is_announced_once_and_no_restart_starts_a_turn() {
    let mut machine = Machine::start(Flaky::default()).await;
    let mut session = machine.location.open(agent(one_job(300))).await.unwrap();
    session.send("go").unwrap();
    for _ in 0..2 {
        pass(5).await;
        machine = machine.restart().await;
        session = machine.location.resume(session.id(), agent(one_job(300))).await.unwrap();
    }
    pass(999).await;
    assert_eq!((states(&session).await, replies(&session).await), (vec![JobState::Lost], 2));
    assert_eq!(notices(&ask(&session).await.0)[0].status.state, JobState::Lost);
    assert_eq!(announced(&session).await.len(), 1);
    machine.host.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_subagent_resumes_under_the_same_job_three_times() {
    let child = ScriptedModel::new().slow_reply(secs(500), ModelReply::text("found it"));
    let parent = ScriptedModel::new().call("delegate", json!({ "prompt": "child" })).say("early");
    let options = agent(echoing(parent).on_prompt("child", child));
    for (crashes, state) in [(3, JobState::Completed), (4, JobState::Lost)] {
        let mut machine = Machine::start(Flaky::default()).await;
        let mut session = machine.location.open(options.clone()).await.unwrap();
        session.send("go").unwrap();
        for _ in 0..crashes {
            pass(5).await;
            machine = machine.restart().await;
            session = machine.location.resume(session.id(), options.clone()).await.unwrap();
        }
        let outcome = session.query("").await.unwrap().outcome().await;
        assert_eq!(outcome.text.contains("found it"), state == JobState::Completed, "{outcome:?}");
        assert_eq!((states(&session).await, announced(&session).await.len()), (vec![state], 1));
        machine.host.close().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_stays_running_under_a_lost_subagent_with_its_own_backend() {
    let machine = Machine::start(Flaky::default()).await;
    let session = machine.location.open(SessionOptions::new()).await.unwrap();
    let child = ScriptedModel::new().call("delegate", json!({ "prompt": "nested" })).say("early");
    let backend = Agent::new(child.on_prompt("nested", one_job(300)));
    session.start_subagent(SubagentSpec::new("child").backend(backend)).await.unwrap();
    pass(5).await;
    let machine = machine.restart().await;
    let running = JobQuery::new(JobFilter::Running);
    assert_eq!(machine.store.jobs(&running).await.unwrap().len(), 3);

    let session = machine.location.resume(session.id(), SessionOptions::new()).await.unwrap();
    assert_eq!(states(&session).await, [JobState::Lost]);
    assert_eq!(machine.store.jobs(&running).await.unwrap(), []);
    machine.host.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_resume_does_not_get_the_session_that_is_only_being_settled() {
    let machine = Machine::start(Flaky::default()).await;
    let session = machine.location.open(agent(one_job(300))).await.unwrap();
    session.send("go").unwrap();
    pass(5).await;
    let machine = machine.restart().await;
    machine.store.slow.store(true, SeqCst);
    let resume = async {
        tokio::time::sleep(secs(1) / 2).await;
        machine.location.resume(session.id(), agent(one_job(300))).await.unwrap()
    };
    let (settled, resumed) = tokio::join!(machine.location.settle_abandoned_jobs(), resume);
    settled.unwrap();
    assert!(ask(&resumed).await.1.text.contains("lost"));
    machine.host.close().await.unwrap();
}

/// A caller that settles many sessions does each once, so its time is linear.
#[tokio::test(start_paused = true)]
async fn one_session_is_settled_without_the_others() {
    let machine = Machine::start(Flaky::default()).await;
    let mut sessions = Vec::new();
    for _ in 0..2 {
        let session = machine.location.open(SessionOptions::new()).await.unwrap();
        session.start_job(JobSpec::new("x"), async |_| std::future::pending().await).await.unwrap();
        sessions.push(session.id().clone());
    }
    let machine = machine.restart().await;
    machine.location.settle_session(&sessions[0]).await.unwrap();
    let running = machine.store.jobs(&JobQuery::new(JobFilter::Running)).await.unwrap();
    assert_eq!(running.iter().map(|job| &job.session).collect::<Vec<_>>(), [&sessions[1]]);
    machine.host.close().await.unwrap();
}

/// A runner that does not find its job again, in the way that it names.
struct Forgetful(&'static str);

#[async_trait]
impl Runner for Forgetful {
    async fn recover(&self, _: &JobRecord, _: JobContext) -> anyhow::Result<Recovered> {
        match self.0 {
            "error" => anyhow::bail!("the server is down"),
            "panic" => panic!("the server is down"),
            "hang" => std::future::pending().await,
            _ => Ok(Recovered::Ended(Ending::lost("the server has no word of it"))),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_detached_job_that_is_not_found_again_is_lost_although_a_stop_had_begun() {
    for how in ["error", "panic", "hang", "lost"] {
        let forgetful = plugin("forgetful", move |plugin| plugin.runner("ends at", Forgetful(how)));
        let (store, state) = (MemoryStore::new(), tempfile::tempdir().unwrap());
        let builder = || host_builder().store(store.clone()).state_dir(state.path());
        let first = TestHost::start_in(".", builder(), [detacher()]).await;
        first.call("detach", no_input()).await;
        let id = first.session().id().clone();
        first.close().await;
        let mut record = store.jobs(&JobQuery::new(JobFilter::Running)).await.unwrap().remove(0);
        record.stopping = true;
        store.commit(&[Write::PutJob(record.into())]).await.unwrap();

        let next = TestHost::start_in(".", builder(), [forgetful]).await;
        let session = next.location().resume(&id, SessionOptions::new()).await.unwrap();
        assert_eq!(states(&session).await, [JobState::Lost], "{how}");
        next.close().await;
    }
}
