//! The baseline: the same work in hand-written tokio, which promises less.

use futures::{StreamExt, TryStreamExt};
use tokio::task::{JoinHandle, JoinSet};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, info_span};

use crate::heap;
use crate::work::{self, AT_A_TIME, BATCH, CONNECTIONS, ITEMS, LIMIT, REQUESTS, nanos};

/// Instruments only in the traced rows, so that the others pay nothing for it.
macro_rules! spawn {
    ($owner:expr, $task:expr) => {
        if TRACED { $owner.spawn($task.in_current_span()) } else { $owner.spawn($task) }
    };
}

async fn serve<const TRACED: bool>() -> anyhow::Result<usize> {
    let resource = work::acquire().await?;
    let replies = tokio::time::timeout(LIMIT, async {
        let mut forks = JoinSet::new();
        for _ in 0..work::FORKS_PER_REQUEST {
            spawn!(forks, work::after_a_wait(resource));
        }
        let mut replies = 0;
        while let Some(reply) = forks.join_next().await {
            replies += reply??;
        }
        Ok(replies)
    });
    let replies = replies.await;
    work::release(resource).await?;
    replies?
}

pub(crate) async fn request<const TRACED: bool>() -> f64 {
    let connection = async || {
        let mut replies = 0;
        for _ in 0..REQUESTS / CONNECTIONS {
            let reply = match serve::<TRACED>() {
                request if TRACED => {
                    request.instrument(info_span!("scope", name = "request")).await
                }
                request => request.await,
            };
            replies += reply.unwrap();
        }
        replies
    };
    nanos(async move {
        let mut connections = JoinSet::new();
        for _ in 0..CONNECTIONS {
            spawn!(connections, connection());
        }
        work::assert_all_served(connections.join_all().await.into_iter().sum());
    })
    .await
}

pub(crate) async fn for_each<const TRACED: bool>() -> f64 {
    nanos(async {
        let items = futures::stream::iter(0..ITEMS).map(work::after_a_wait);
        let values: Vec<_> = items.buffer_unordered(AT_A_TIME).try_collect().await.unwrap();
        work::assert_all_summed(values.into_iter().sum());
    })
    .await
}

pub(crate) async fn race<const TRACED: bool>() -> f64 {
    nanos(async {
        let mut sum = 0;
        for item in 0..ITEMS {
            sum += tokio::select! {
                value = work::after_a_wait(item) => value.unwrap(),
                value = work::never() => value.unwrap(),
            };
        }
        work::assert_all_summed(sum);
    })
    .await
}

pub(crate) async fn timeout<const TRACED: bool>() -> f64 {
    nanos(async {
        let mut sum = 0;
        for item in 0..ITEMS {
            sum += tokio::time::timeout(LIMIT, work::at_once(item)).await.unwrap().unwrap();
        }
        work::assert_all_summed(sum);
    })
    .await
}

/// Tasks that can be stopped and waited for.
#[derive(Default)]
struct Owner {
    tracker: TaskTracker,
    token: CancellationToken,
}

impl Owner {
    fn spawn<F>(&self, task: F) -> JoinHandle<Option<F::Output>>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.tracker.spawn(self.token.clone().run_until_cancelled_owned(task))
    }

    async fn park_all<const TRACED: bool>(&self) {
        for _ in 0..ITEMS {
            spawn!(self, work::park());
        }
        work::until_parked(ITEMS).await;
    }

    async fn stop(self) {
        self.token.cancel();
        self.tracker.close();
        self.tracker.wait().await;
        work::assert_none_parked();
    }
}

type Task = JoinHandle<Option<anyhow::Result<usize>>>;

async fn in_batches(start: impl Fn(&Owner, usize) -> Task) -> f64 {
    nanos(async move {
        let (owner, mut sum) = (Owner::default(), 0);
        for first in (0..ITEMS).step_by(BATCH) {
            for task in (first..first + BATCH).map(|item| start(&owner, item)).collect::<Vec<_>>() {
                sum += task.await.unwrap().unwrap().unwrap();
            }
        }
        owner.stop().await;
        work::assert_all_summed(sum);
    })
    .await
}

pub(crate) async fn fork_join<const TRACED: bool>() -> f64 {
    in_batches(|owner, item| spawn!(owner, work::at_once(item))).await
}

pub(crate) async fn token<const TRACED: bool>() -> f64 {
    in_batches(|owner, item| {
        let token = owner.token.child_token();
        owner.tracker.spawn(token.clone().run_until_cancelled_owned(async move {
            anyhow::ensure!(!token.is_cancelled());
            work::at_once(item).await
        }))
    })
    .await
}

pub(crate) async fn cancel<const TRACED: bool>() -> f64 {
    let owner = Owner::default();
    owner.park_all::<TRACED>().await;
    nanos(owner.stop()).await
}

pub(crate) async fn memory<const TRACED: bool>() -> f64 {
    let owner = Owner::default();
    let bytes = heap::growth_during(owner.park_all::<TRACED>()).await;
    owner.stop().await;
    bytes as f64
}
