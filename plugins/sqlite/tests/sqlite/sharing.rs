use futures::FutureExt;
use futures::future::join_all;
use scopetree_host::store::{JobQuery, Store, Write};
use scopetree_host::{ErrorCode, JobSpec, JobState, SessionOptions};
use scopetree_sqlite::SqliteStore;
use tempfile::tempdir;

use crate::support::{connect, finish_job, host_in, new_session};

#[tokio::test]
async fn many_hosts_create_and_use_one_directory_at_once() {
    let dir = tempdir().unwrap();
    let hosts = (0..8).map(async |_| {
        let host = host_in(dir.path()).await;
        let session = new_session(&host).await;
        join_all((0..20).map(|_| finish_job(&session, "done".into()))).await;
        host.close().await.unwrap();
    });
    join_all(hosts).await;
    let store = SqliteStore::open(dir.path()).await.unwrap();
    let jobs = store.jobs(&JobQuery::default()).await.unwrap();
    assert_eq!(jobs.iter().filter(|job| job.status.state == JobState::Completed).count(), 160);
}

#[tokio::test]
async fn a_live_hosts_session_and_job_are_left_alone() {
    let dir = tempdir().unwrap();
    let (one, two) = (host_in(dir.path()).await, host_in(dir.path()).await);
    let session = new_session(&one).await;
    let job = session.start_job(JobSpec::new("job"), |_| std::future::pending()).await.unwrap();

    let location = two.location(".").unwrap();
    two.prune().await.unwrap();
    location.settle_abandoned_jobs().await.unwrap();
    let refusal = location.resume(session.id(), SessionOptions::new()).await.unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::Busy);
    assert_eq!(location.job(job.id().as_str()).await.unwrap().status().state, JobState::Running);

    one.close().await.unwrap();
    let resumed = location.resume(session.id(), SessionOptions::new()).await.unwrap();
    assert_eq!(resumed.take_notices().0[0].status.state, JobState::Stopped);
    two.close().await.unwrap();
}

#[tokio::test]
async fn a_locked_file_delays_commits_but_not_reads_or_opening() {
    let dir = tempdir().unwrap();
    let host = host_in(dir.path()).await;
    let session = new_session(&host).await;
    let (finish, finished) = tokio::sync::oneshot::channel::<String>();
    let job = session.start_job(JobSpec::new("job"), async |_| Ok(finished.await?)).await.unwrap();

    let hog = connect(dir.path());
    hog.execute_batch("BEGIN IMMEDIATE").unwrap();
    finish.send("done".into()).unwrap();
    let error = host.store().commit(&[]).await.unwrap_err();
    assert!(format!("{error:#}").contains("locked"), "{error:#}");
    let reader = SqliteStore::open(dir.path()).await.unwrap();
    assert_eq!(reader.job(job.id()).await.unwrap().unwrap().status.state, JobState::Running);
    assert!(session.take_notices().0.is_empty(), "an ending is announced only once it is stored");

    drop(hog);
    job.ended().await;
    assert_eq!(reader.job(job.id()).await.unwrap().unwrap().text, "done");
    assert_eq!(session.take_notices().0.len(), 1);
    host.close().await.unwrap();
}

#[tokio::test]
async fn a_failing_commit_is_undone_whole_and_spares_its_group() {
    let dir = tempdir().unwrap();
    let host = host_in(dir.path()).await;
    let session = new_session(&host).await;
    join_all((0..4).map(|_| finish_job(&session, "done".into()))).await;
    let store = host.store();
    let ids = async || -> Vec<_> {
        let jobs = store.jobs(&JobQuery::default()).await.unwrap();
        jobs.into_iter().map(|job| job.status.job).collect()
    };
    let before = ids().await;
    let remove = |n: usize| Write::RemoveJob(before[n].clone());

    // The lock holds the writer up, so that the three commits queue and share a transaction.
    let other = connect(dir.path());
    let trigger = format!(
        "BEGIN IMMEDIATE; CREATE TRIGGER refuse BEFORE DELETE ON jobs WHEN old.id = '{}'
         BEGIN SELECT raise(ABORT, 'refused'); END",
        before[2]
    );
    other.execute_batch(&trigger).unwrap();
    let commits = [vec![], vec![remove(0)], vec![remove(1), remove(2)], vec![remove(3)]];
    let mut results = join_all(commits.iter().map(|writes| store.commit(writes)));
    assert!((&mut results).now_or_never().is_none());
    other.execute_batch("COMMIT").unwrap();

    let succeeded: Vec<_> = results.await.iter().map(Result::is_ok).collect();
    assert_eq!(succeeded, [true, true, false, true]);
    assert_eq!(ids().await, before[1..3]);
    host.close().await.unwrap();
}
