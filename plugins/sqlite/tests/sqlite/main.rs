//! The SQLite store, on real files.

mod history;
mod opening;
mod sharing;
mod size;
mod support;

use scopetree_host::store::MemoryStore;
use scopetree_host::testing::store_conformance;
use scopetree_sqlite::SqliteStore;

#[tokio::test]
async fn the_sqlite_store_conforms() {
    let root = tempfile::tempdir().unwrap();
    let mut dirs = (0..).map(|n| root.path().join(n.to_string()));
    store_conformance(|| {
        let dir = dirs.next().unwrap();
        async move { SqliteStore::open(dir).await.unwrap() }
    })
    .await;
}

#[tokio::test]
async fn the_memory_store_conforms() {
    store_conformance(async || MemoryStore::new()).await;
}
