//! Looking at a host, and at the jobs that another has left.

use std::sync::Arc;

use scopetree_host::store::MemoryStore;
use scopetree_host::testing::{TestHost, host_builder};
use scopetree_host::*;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_snapshot_shows_what_holds_a_query_and_survives_serialisation() {
    let test = TestHost::start([work()]).await;
    let session = test.agent(one_job(100)).await;
    let query = session.query_with("go", ceiling(600)).await.unwrap();
    pass(10).await;

    let json = serde_json::to_string(&test.host().snapshot()).unwrap();
    let snapshot: HostSnapshot = serde_json::from_str(&json).unwrap();
    let held = snapshot.sessions().find(|seen| seen.session == *session.id()).unwrap();
    let hold = held.hold.as_ref().unwrap();
    assert_eq!((&hold.tasks[0].id, hold.ceiling_left_ms), (&held.jobs[0].job, Some(590_000)));
    assert_eq!(snapshot.locations[0].plugins[0].id, "work");
    assert_eq!(snapshot.tree.find(&format!("job {}", held.jobs[0].job)).unwrap().age(), secs(10));
    assert_eq!(snapshot.blockers().len(), 0);

    drain(query).await;
    assert_eq!(test.host().snapshot().jobs().count(), 0);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_names_what_blocks_a_close() {
    let test = TestHost::start([]).await;
    let slow = async |_| slept(5).await.map(drop);
    test.session().scope().child("upload").defer(slow).unwrap();
    let look = async {
        pass(1).await;
        test.host().snapshot()
    };
    let (closed, snapshot) = tokio::join!(test.host().close(), look);
    closed.unwrap();
    let [scopetree_host::Blocker { path, node, .. }] = &snapshot.blockers()[..] else {
        panic!("{}", snapshot.tree)
    };
    assert!(path.contains(&"upload".to_owned()), "{path:?}");
    assert_eq!(node.kind(), scopetree::NodeKind::Finalizer);
    assert!(snapshot.sessions().all(|session| session.closing));
}

struct Endless;

#[async_trait]
impl Work for Endless {
    async fn wait(&self) -> Ending {
        std::future::pending().await
    }

    async fn stop(&self, _: std::time::Duration) -> Vec<String> {
        Vec::new()
    }

    fn progress(&self) -> Progress {
        let mut progress = Progress::default();
        progress.live_processes = 3;
        progress
    }
}

#[async_trait]
impl Runner for Endless {
    async fn recover(&self, _: &store::JobRecord, _: JobContext) -> anyhow::Result<Recovered> {
        Ok(Recovered::Running(Arc::new(Self)))
    }
}

fn endless() -> PluginEntry {
    PluginEntry::from_fn("endless", async |plugin: Activation| {
        plugin.runner("endless", Endless)?;
        Ok(())
    })
}

#[tokio::test(start_paused = true)]
async fn a_detached_job_is_found_although_its_directory_is_gone() {
    let (store, state) = (MemoryStore::new(), tempfile::tempdir().unwrap());
    let builder = || host_builder().store(store.clone()).state_dir(state.path());
    let test = TestHost::start_with(builder(), [endless()]).await;
    let spec = JobSpec::new("daemon").runner("endless").detached();
    let job = test.session().start_work(spec, async |_| Ok(Endless)).await.unwrap();
    let cwd = test.location().cwd().to_owned();
    test.close().await;
    assert!(!cwd.exists());

    let host = builder().build().await.unwrap();
    let location = host.location_of(&job.session()).await.unwrap();
    location.activate([endless()]).await.unwrap();
    let running = location.settle_abandoned_jobs().await.unwrap();
    let seen: Vec<_> = running.iter().map(|status| (&status.job, status.live_processes)).collect();
    assert_eq!(seen, [(job.id(), 3)]);
    let unknown = host.location_of(&"ses_none".into()).await.unwrap_err();
    assert_eq!(unknown.code(), ErrorCode::UnknownSession);
    host.close().await.unwrap();
}
