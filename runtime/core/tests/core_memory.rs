//! A long-lived scope does not grow. The count is the whole process's, so there is only one test.

#![cfg(not(scopetree_loom))]

#[path = "support/heap.rs"]
mod heap;

use futures::FutureExt;
use scopetree::{FiberMap, Scope, SharedMap};

const BATCH: usize = 100;

/// Short children of every sort, a tenth of them failing. One of them overlaps the next batch, so
/// that children also leave from the middle.
async fn churn(root: &Scope, children: usize) {
    let mut overlapping = root.child("overlapping");
    for _ in 0..children / BATCH {
        std::mem::replace(&mut overlapping, root.child("overlapping")).request_close();
        for _ in 0..10 {
            root.fork("failing", async |_| Err::<(), _>(std::fmt::Error.into()));
        }
        for _ in 0..29 {
            root.fork("unjoined", async |_| Ok(()));
            root.child("plain").close().await.unwrap();
            root.scoped("inline", async |_| Ok(())).await.unwrap();
        }
        let joined = [(); 2].map(|()| root.fork("joined", async |_| Ok(())).join());
        futures::future::try_join_all(joined).await.unwrap();
        assert!(root.closed().now_or_never().is_none());
        drop(root.token());
    }
    overlapping.close().await.unwrap();
}

#[tokio::test]
async fn a_scope_that_sees_a_million_children_stays_flat() {
    let root = Scope::root("root");
    churn(&root, 10_000).await;
    let growth = heap::growth_during(churn(&root, 1_000_000)).await;
    assert!(growth < 16 * 1024, "grew by {growth} bytes");

    let burst = async {
        let children: Vec<_> = (0..50_000).map(|_| root.child("burst")).collect();
        root.child("survivor");
        children.iter().for_each(Scope::request_close);
    };
    let growth = heap::growth_during(burst).await;
    assert!(growth < 16 * 1024, "a burst left {growth} bytes behind");

    // Measured while it is still running, 100,000 items into an endless stream.
    let (reached, items) = (tokio::sync::Notify::new(), futures::stream::iter(0..));
    let mut endless = Box::pin(root.for_each_stream(items, 8, async |_, item| {
        tokio::task::yield_now().await;
        if item == 100_000 {
            reached.notify_one();
        }
        Ok(())
    }));
    let part = async {
        tokio::select! { _ = &mut endless => unreachable!(), () = reached.notified() => {} }
    };
    let growth = heap::growth_during(part).await;
    assert!(growth < 16 * 1024, "a stream holds {growth} bytes");
    drop(endless);

    let keys = async {
        let fibers = FiberMap::new(&root, "fibers");
        let resources = SharedMap::new(&root, "resources", async |_, key| Ok(key));
        for key in 0..2000 {
            let resources = resources.clone();
            let user = async move |scope| Ok(resources.lease(&scope, key).await?);
            fibers.fork(key, user).join().await.unwrap();
        }
        root.provide((fibers, resources));
    };
    let growth = heap::growth_during(keys).await;
    assert!(growth < 16 * 1024, "past keys left {growth} bytes behind");

    let cause = root.close().await.unwrap_err();
    assert_eq!(cause.reasons().len() + cause.omitted(), 101_000);
}
