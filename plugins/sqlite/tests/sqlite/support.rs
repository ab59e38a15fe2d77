use std::collections::BTreeMap;
use std::path::Path;

use rusqlite::Connection;
use scopetree_host::{Host, JobSpec, Session, SessionOptions};
use scopetree_sqlite::SqliteStore;

pub(crate) async fn host_in(dir: &Path) -> Host {
    let store = SqliteStore::open(dir).await.unwrap();
    Host::builder().store(store).state_dir(dir).build().await.unwrap()
}

pub(crate) async fn new_session(host: &Host) -> Session {
    host.location(".").unwrap().open(SessionOptions::new()).await.unwrap()
}

/// Runs a job to its end, and leaves its notice unread.
pub(crate) async fn finish_job(session: &Session, answer: String) {
    session.start_job(JobSpec::new("job"), async |_| Ok(answer)).await.unwrap().ended().await;
}

pub(crate) async fn hear_all(session: &Session) {
    session.take_notices().1.acknowledge().await.unwrap();
}

/// Another program's connection.
pub(crate) fn connect(dir: &Path) -> Connection {
    Connection::open(dir.join("store.db")).unwrap()
}

/// The files' contents, less SQLite's shared index, which any reader rebuilds.
pub(crate) fn contents(dir: &Path) -> BTreeMap<String, Vec<u8>> {
    let files = dir.read_dir().unwrap().map(Result::unwrap).filter(|file| file.path().is_file());
    files
        .map(|file| (file.file_name().into_string().unwrap(), std::fs::read(file.path()).unwrap()))
        .filter(|(name, _)| !name.ends_with("-shm"))
        .collect()
}
