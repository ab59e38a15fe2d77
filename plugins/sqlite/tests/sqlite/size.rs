use std::path::Path;

use scopetree_host::store::{JobFilter, JobQuery, Retention, Store, Write};
use scopetree_host::{Host, JobId};
use scopetree_sqlite::{SqliteOptions, SqliteStore};
use tempfile::tempdir;

use crate::support::{finish_job, hear_all, new_session};

const MIB: u64 = 1 << 20;

/// Stores 8 MiB of answers that were heard of and one that was not, prunes, and gives the size.
async fn size_after_pruning(dir: &Path, options: SqliteOptions, retention: Retention) -> u64 {
    let store = SqliteStore::open_with(dir, options).await.unwrap();
    let host = Host::builder().store(store.clone()).retention(retention).build().await.unwrap();
    let pinned = new_session(&host).await;
    finish_job(&pinned, "unread".into()).await;
    pinned.close().await.unwrap();
    for _ in 0..32 {
        let session = new_session(&host).await;
        finish_job(&session, "x".repeat(256 << 10)).await;
        hear_all(&session).await;
        session.close().await.unwrap();
    }
    host.prune().await.unwrap();
    host.close().await.unwrap();
    assert_eq!(store.jobs(&JobQuery::new(JobFilter::Unread)).await.unwrap()[0].text, "unread");
    store.path().metadata().unwrap().len()
}

#[tokio::test]
async fn retention_shrinks_the_file() {
    let dir = tempdir().unwrap();
    let size = size_after_pruning(dir.path(), SqliteOptions::new(), Retention::new().jobs(1)).await;
    assert!(size < MIB, "{size}");
}

#[tokio::test]
async fn a_size_limit_drops_only_as_much_history_as_it_must() {
    let dir = tempdir().unwrap();
    let options = SqliteOptions::new().database_bytes(2 * MIB);
    let size = size_after_pruning(dir.path(), options, Retention::new()).await;
    assert!((MIB..=2 * MIB + MIB / 4).contains(&size), "{size}");
}

#[tokio::test]
async fn files_are_named_again_in_case_the_host_died_before_deleting_them() {
    let dir = tempdir().unwrap();
    let store = SqliteStore::open(dir.path()).await.unwrap();
    let host = Host::builder().store(store.clone()).build().await.unwrap();
    let session = new_session(&host).await;
    finish_job(&session, "done".into()).await;
    host.close().await.unwrap();
    let mut job = store.jobs(&JobQuery::default()).await.unwrap().remove(0);
    let (id, now_ms) = (JobId::from("with_files"), job.started_ms);
    (job.status.job, job.file_bytes) = (id.clone(), 10);
    store.commit(&[Write::PutJob(job.into())]).await.unwrap();

    let (retention, hour_ms) = (Retention::new().file_bytes(0), 3_600_000);
    for (later_ms, named) in [(0, true), (1, false), (hour_ms, true), (2 * hour_ms, false)] {
        let files = store.prune(&retention, now_ms + later_ms).await.unwrap();
        assert_eq!(files.contains(&id), named, "after {later_ms} ms");
    }
}
