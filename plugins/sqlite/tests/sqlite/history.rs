//! Histories that are long enough to span the blocks of the index by session.

use scopetree_host::store::{JobQuery, Retention, Store, Write};
use scopetree_host::{Host, JobId};
use scopetree_sqlite::SqliteStore;
use tempfile::tempdir;

use crate::support::{connect, finish_job, hear_all, new_session};

#[tokio::test]
async fn a_sessions_jobs_are_found_and_pruned_across_blocks_and_gaps() {
    let dir = tempdir().unwrap();
    let store = SqliteStore::open(dir.path()).await.unwrap();
    let host = Host::builder().store(store.clone()).build().await.unwrap();
    let sessions = [new_session(&host).await, new_session(&host).await];
    finish_job(&sessions[0], "done".into()).await;
    hear_all(&sessions[0]).await;
    host.close().await.unwrap();

    let model = store.jobs(&JobQuery::default()).await.unwrap().remove(0);
    let id = |number: usize| JobId::from(format!("job_{number}"));
    let mut writes = vec![Write::RemoveJob(model.status.job.clone())];
    for number in 0..5000 {
        let mut job = model.clone();
        (job.status.job, job.session) = (id(number), sessions[number % 2].id().clone());
        writes.push(Write::PutJob(job.into()));
    }
    writes.extend((1000..3500).map(|number| Write::RemoveJob(id(number))));
    store.commit(&writes).await.unwrap();

    let odd: Vec<_> = (1..1000).step_by(2).chain((3501..5000).step_by(2)).map(id).collect();
    let all = JobQuery::default().session(sessions[1].id());
    for (query, wanted) in [(all.clone(), &odd[..]), (all.newest(800), &odd[450..])] {
        let found = store.jobs(&query).await.unwrap();
        assert_eq!(found.into_iter().map(|job| job.status.job).collect::<Vec<_>>(), wanted);
    }

    store.prune(&Retention::new().sessions(0), model.started_ms).await.unwrap();
    let left = "SELECT (SELECT count(*) FROM jobs) + (SELECT count(*) FROM messages)
        + (SELECT count(*) FROM conversations)";
    assert_eq!(connect(dir.path()).query_row(left, [], |row| row.get(0)), Ok(0));
}
