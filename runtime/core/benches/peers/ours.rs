//! The work, done with scopetree.

use scopetree::Scope;

use crate::heap;
use crate::work::{self, CYCLES, FAN_OUT, FIBERS, TREE_DEPTH, TREE_NODES, YIELDS, nanos};

pub(crate) async fn spawn_join() -> f64 {
    nanos(async {
        let root = Scope::root("bench");
        let fibers: Vec<_> =
            (0..FIBERS).map(|index| root.fork("item", async move |_| Ok(index))).collect();
        let mut sum = 0;
        for fiber in fibers {
            sum += fiber.join().await.unwrap();
        }
        root.close().await.unwrap();
        work::assert_all_joined(sum);
    })
    .await
}

async fn park_all(scope: &Scope, count: usize) {
    for _ in 0..count {
        scope.fork("parked", |_| work::park());
    }
    work::until_parked(count).await;
}

async fn stop(scope: &Scope) {
    scope.close().await.unwrap();
    work::assert_none_parked();
}

pub(crate) async fn cancel() -> f64 {
    let root = Scope::root("bench");
    park_all(&root, FIBERS).await;
    nanos(stop(&root)).await
}

pub(crate) async fn scope_cycle() -> f64 {
    let root = Scope::root("bench");
    nanos(async {
        for _ in 0..CYCLES {
            let child = root.child("cycle");
            child.defer(|_| work::finalize()).unwrap();
            child.close().await.unwrap();
        }
        work::assert_all_finalized();
    })
    .await
}

pub(crate) async fn tree_cancel() -> f64 {
    fn grow(scope: &Scope, levels: u32) {
        scope.fork("parked", |_| work::park());
        for _ in 0..if levels > 0 { FAN_OUT } else { 0 } {
            grow(&scope.child("node"), levels - 1);
        }
    }
    let root = Scope::root("bench");
    grow(&root, TREE_DEPTH);
    work::until_parked(TREE_NODES).await;
    nanos(stop(&root)).await
}

pub(crate) async fn yield_often() -> f64 {
    let root = Scope::root("bench");
    nanos(async {
        assert_eq!(root.fork("yield", |_| work::yield_often()).join().await.unwrap(), YIELDS);
    })
    .await
}

/// The cost per fiber of forking `count` of them, letting them park, and closing their scope.
pub(crate) async fn lifetime(count: usize) -> f64 {
    let total = nanos(async {
        let root = Scope::root("bench");
        park_all(&root, count).await;
        stop(&root).await;
    });
    total.await / count as f64
}

pub(crate) async fn memory() -> f64 {
    let root = Scope::root("bench");
    let bytes = heap::growth_during(park_all(&root, FIBERS)).await;
    stop(&root).await;
    bytes as f64
}
