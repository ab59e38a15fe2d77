//! The work that a `JoinSet` can do. It has no tree and no finalizers.

use tokio::task::JoinSet;

use crate::heap;
use crate::work::{self, FIBERS, YIELDS, nanos};

pub(crate) async fn spawn_join() -> f64 {
    nanos(async {
        let mut set: JoinSet<_> =
            (0..FIBERS).map(|index| async move { anyhow::Ok(index) }).collect();
        let mut sum = 0;
        while let Some(joined) = set.join_next().await {
            sum += joined.unwrap().unwrap();
        }
        work::assert_all_joined(sum);
    })
    .await
}

async fn park_all(set: &mut JoinSet<anyhow::Result<()>>) {
    set.extend((0..FIBERS).map(|_| work::park()));
    work::until_parked(FIBERS).await;
}

async fn stop(mut set: JoinSet<anyhow::Result<()>>) {
    set.shutdown().await;
    work::assert_none_parked();
}

pub(crate) async fn cancel() -> f64 {
    let mut set = JoinSet::new();
    park_all(&mut set).await;
    nanos(stop(set)).await
}

pub(crate) async fn yield_often() -> f64 {
    nanos(async {
        let mut set = JoinSet::new();
        set.spawn(work::yield_often());
        assert_eq!(set.join_next().await.unwrap().unwrap().unwrap(), YIELDS);
    })
    .await
}

pub(crate) async fn memory() -> f64 {
    let mut set = JoinSet::new();
    let bytes = heap::growth_during(park_all(&mut set)).await;
    stop(set).await;
    bytes as f64
}
