//! The baseline: one `TaskTracker`, a `CancellationToken` per scope, and
//! `run_until_cancelled_owned` per task.

use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::heap;
use crate::work::{self, CYCLES, FAN_OUT, FIBERS, TREE_DEPTH, TREE_NODES, YIELDS, nanos};

#[derive(Default)]
struct Owner {
    tracker: TaskTracker,
    token: CancellationToken,
}

impl Owner {
    fn spawn<F>(&self, token: &CancellationToken, task: F) -> JoinHandle<Option<F::Output>>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.tracker.spawn(token.clone().run_until_cancelled_owned(task))
    }

    async fn park_all(&self) {
        for _ in 0..FIBERS {
            self.spawn(&self.token, work::park());
        }
        work::until_parked(FIBERS).await;
    }

    async fn stop(&self) {
        self.token.cancel();
        self.tracker.close();
        self.tracker.wait().await;
        work::assert_none_parked();
    }
}

pub(crate) async fn spawn_join() -> f64 {
    nanos(async {
        let owner = Owner::default();
        let spawn = |index| owner.spawn(&owner.token, async move { anyhow::Ok(index) });
        let tasks: Vec<_> = (0..FIBERS).map(spawn).collect();
        let mut sum = 0;
        for task in tasks {
            sum += task.await.unwrap().unwrap().unwrap();
        }
        owner.stop().await;
        work::assert_all_joined(sum);
    })
    .await
}

pub(crate) async fn cancel() -> f64 {
    let owner = Owner::default();
    owner.park_all().await;
    nanos(owner.stop()).await
}

/// tokio has no finalizers. The cleanup is awaited by hand, tracked so that a shutdown waits for it.
pub(crate) async fn scope_cycle() -> f64 {
    let owner = Owner::default();
    nanos(async {
        for _ in 0..CYCLES {
            let child = owner.token.child_token();
            let cleanup = owner.tracker.track_future(work::finalize());
            child.cancel();
            cleanup.await.unwrap();
        }
        work::assert_all_finalized();
    })
    .await
}

pub(crate) async fn tree_cancel() -> f64 {
    fn grow(owner: &Owner, token: &CancellationToken, levels: u32) {
        owner.spawn(token, work::park());
        for _ in 0..if levels > 0 { FAN_OUT } else { 0 } {
            grow(owner, &token.child_token(), levels - 1);
        }
    }
    let owner = Owner::default();
    grow(&owner, &owner.token, TREE_DEPTH);
    work::until_parked(TREE_NODES).await;
    nanos(owner.stop()).await
}

pub(crate) async fn yield_often() -> f64 {
    let owner = Owner::default();
    nanos(async {
        let task = owner.spawn(&owner.token, work::yield_often());
        assert_eq!(task.await.unwrap().unwrap().unwrap(), YIELDS);
    })
    .await
}

pub(crate) async fn memory() -> f64 {
    let owner = Owner::default();
    let bytes = heap::growth_during(owner.park_all()).await;
    owner.stop().await;
    bytes as f64
}
