use std::path::Path;

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use scopetree_host::store::{JobQuery, Store};
use scopetree_sqlite::{Durability, OpenError, SqliteOptions, SqliteStore};
use tempfile::{TempDir, tempdir};

use crate::support::{connect, contents, finish_job, host_in, new_session};

/// A directory whose `store.db` has some history and is open nowhere.
async fn used_store() -> TempDir {
    let (live, copy) = (tempdir().unwrap(), tempdir().unwrap());
    let host = host_in(live.path()).await;
    let session = new_session(&host).await;
    for _ in 0..10 {
        finish_job(&session, "x".repeat(3000)).await;
    }
    host.close().await.unwrap();
    std::fs::copy(live.path().join("store.db"), copy.path().join("store.db")).unwrap();
    copy
}

fn edit(dir: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = std::fs::read(dir.join("store.db")).unwrap();
    change(&mut bytes);
    std::fs::write(dir.join("store.db"), bytes).unwrap();
}

fn damage_jobs_table(dir: &Path) {
    let sql = "SELECT rootpage FROM sqlite_schema WHERE name = 'jobs'";
    let page: u32 = connect(dir).query_row(sql, [], |row| row.get(0)).unwrap();
    edit(dir, |bytes| bytes[(page as usize - 1) * 4096..][..4096].fill(0xAB));
}

async fn refused_untouched(dir: &Path) -> OpenError {
    let before = contents(dir);
    let error = SqliteStore::open(dir).await.unwrap_err();
    assert!(contents(dir) == before, "the files changed: {error}");
    assert!(error.to_string().contains("store.db"), "{error}");
    error
}

#[tokio::test]
async fn a_closed_host_leaves_everything_in_the_one_file() {
    let dir = used_store().await;
    let options = SqliteOptions::new().durability(Durability::Power);
    let store = SqliteStore::open_with(dir.path(), options).await.unwrap();
    assert_eq!(store.jobs(&JobQuery::default()).await.unwrap().len(), 10);
    store.commit(&[]).await.unwrap();
}

#[tokio::test]
async fn a_newer_file_is_refused_untouched() {
    for writer_died in [false, true] {
        let dir = used_store().await;
        let newer = connect(dir.path());
        newer.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, writer_died).unwrap();
        newer.execute_batch("PRAGMA user_version = 999").unwrap();
        drop(newer);
        let error = refused_untouched(dir.path()).await;
        assert!(matches!(error, OpenError::Newer { found: 999, .. }), "{error}");
    }
}

#[tokio::test]
async fn a_file_upgraded_by_a_newer_host_is_no_longer_written_to() {
    let dir = tempdir().unwrap();
    let store = SqliteStore::open(dir.path()).await.unwrap();
    store.commit(&[]).await.unwrap();
    connect(dir.path()).execute_batch("PRAGMA user_version = 999").unwrap();
    let error = store.commit(&[]).await.unwrap_err();
    assert!(format!("{error:#}").contains("format 999"), "{error:#}");
}

#[tokio::test]
async fn another_programs_database_is_refused_untouched() {
    for sql in ["CREATE TABLE jobs (x)", "PRAGMA user_version = 1", "PRAGMA application_id = 7"] {
        let dir = tempdir().unwrap();
        connect(dir.path()).execute_batch(sql).unwrap();
        assert!(matches!(refused_untouched(dir.path()).await, OpenError::Foreign { .. }), "{sql}");
    }
}

#[tokio::test]
async fn a_damaged_file_is_refused_untouched() {
    let harms: [fn(&Path); 5] = [
        |dir| edit(dir, |bytes| *bytes = b"x".to_vec()),
        |dir| edit(dir, |bytes| *bytes = b"not a database\n".repeat(500)),
        |dir| edit(dir, |bytes| bytes.truncate(bytes.len() / 2)),
        |dir| edit(dir, |bytes| bytes[100..4096].fill(0xAB)),
        damage_jobs_table,
    ];
    for harm in harms {
        let dir = used_store().await;
        harm(dir.path());
        let error = refused_untouched(dir.path()).await;
        assert!(matches!(error, OpenError::Damaged { .. }), "{error:?}");
    }
}

#[tokio::test]
async fn damage_that_is_found_later_stops_all_writing() {
    let dir = used_store().await;
    damage_jobs_table(dir.path());
    let unverified = SqliteOptions::new().verify_bytes(0);
    let store = SqliteStore::open_with(dir.path(), unverified).await.unwrap();
    store.jobs(&JobQuery::default()).await.unwrap_err();
    let error = store.commit(&[]).await.unwrap_err();
    assert!(format!("{error:#}").contains("damaged"), "{error:#}");
}

#[tokio::test]
async fn a_path_that_is_no_directory_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = SqliteStore::open(file.path()).await.unwrap_err();
    assert!(error.to_string().contains(file.path().to_str().unwrap()), "{error}");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_unusable_path_is_refused_with_its_cause() {
    let root = tempdir().unwrap();
    std::fs::write(root.path().join("file"), "").unwrap();
    std::fs::create_dir_all(root.path().join("taken/store.db")).unwrap();
    let long = "long-name/".repeat(60);
    let cases =
        [("file", "not a directory"), ("taken", "is a directory"), (long.as_str(), "longer than")];
    for (dir, cause) in cases {
        let error = SqliteStore::open(root.path().join(dir)).await.unwrap_err();
        let message = format!("{:#}", anyhow::Error::from(error));
        assert!(message.contains(cause), "{message}");
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_read_only_file_is_refused_untouched() {
    use std::os::unix::fs::PermissionsExt;
    let dir = used_store().await;
    let path = dir.path().join("store.db");
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o400)).unwrap();
    // Root writes to it regardless.
    if std::fs::OpenOptions::new().write(true).open(&path).is_ok() {
        SqliteStore::open(dir.path()).await.unwrap().commit(&[]).await.unwrap();
    } else {
        let message = format!("{:#}", anyhow::Error::from(refused_untouched(dir.path()).await));
        assert!(message.contains("read-only"), "{message}");
    }
}

#[cfg(unix)]
#[tokio::test]
async fn files_are_private() {
    use std::os::unix::fs::PermissionsExt;
    let root = tempdir().unwrap();
    let dir = root.path().join("new/state");
    let host = host_in(&dir).await;
    new_session(&host).await;
    let lock = format!("hosts/{}.lock", host.id());
    for name in ["", "store.db", "store.db-wal", "store.db-shm", "hosts", &lock] {
        assert_eq!(dir.join(name).metadata().unwrap().permissions().mode() & 0o077, 0, "{name}");
    }
    host.close().await.unwrap();
    assert_eq!(dir.join("hosts").read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_store_restored_from_a_vacuumed_copy_gets_its_log_back() {
    let (used, restored) = (used_store().await, tempdir().unwrap());
    let copy = restored.path().join("store.db");
    connect(used.path()).execute("VACUUM INTO ?1", [copy.to_str()]).unwrap();
    let store = SqliteStore::open(restored.path()).await.unwrap();
    assert_eq!(store.jobs(&JobQuery::default()).await.unwrap().len(), 10);
    let mode = connect(restored.path()).pragma_query_value(None, "journal_mode", |row| row.get(0));
    assert_eq!(mode, Ok("wal".to_owned()));
}
