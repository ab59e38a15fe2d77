//! Opening the file: it is judged before anything is written to it.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE as KEEP_LOG_ON_CLOSE;
use rusqlite::{Connection, ErrorCode, MAIN_DB, OpenFlags, TransactionBehavior};

use crate::error::is_damage;
use crate::{Durability, OpenError, SqliteOptions, int};

/// Step `n` takes format `n` to `n + 1`. A released step never changes.
const MIGRATIONS: &[&str] = &[include_str!("schema/1.sql"), include_str!("schema/2.sql")];
pub(crate) const FORMAT: i64 = MIGRATIONS.len() as i64;
const APPLICATION_ID: i64 = u32::from_be_bytes(*b"scop") as i64;

const SMALLEST_PAGE: u64 = 512;
/// SQLite's limit on Unix, less the room that it keeps for `-journal`.
const LONGEST_PATH: usize = 504;
const OPEN_PATIENCE: Duration = Duration::from_secs(30);

enum Failure {
    Refused(OpenError),
    Sqlite(rusqlite::Error),
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error)
    }
}

/// The connection that writes and the one that reads, on a file in the current format.
pub(crate) fn open(
    path: &Path,
    options: &SqliteOptions,
) -> Result<(Connection, Connection), OpenError> {
    create_database(path).map_err(|error| OpenError::unavailable(path, error))?;
    if path.is_dir() {
        return Err(OpenError::unavailable(path, "it is a directory"));
    }
    let began = Instant::now();
    loop {
        let error = match try_open(path, options) {
            Ok(connections) => return Ok(connections),
            Err(Failure::Refused(error)) => return Err(error),
            Err(Failure::Sqlite(error)) => error,
        };
        if is_damage(&error) {
            return Err(OpenError::Damaged { path: path.into(), detail: error.to_string() });
        }
        // Two hosts that both switch a new file to WAL get this without the busy handler's help.
        let busy = error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy);
        if !busy || began.elapsed() > OPEN_PATIENCE {
            return Err(explain(path, error));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// SQLite has one message for many causes.
fn explain(path: &Path, error: rusqlite::Error) -> OpenError {
    let cause = match error.sqlite_error_code() {
        Some(ErrorCode::ReadOnly) => "its directory or one of its files is read-only".to_owned(),
        Some(ErrorCode::CannotOpen) if path.as_os_str().len() > LONGEST_PATH => {
            format!("SQLite takes no path longer than {LONGEST_PATH} bytes")
        }
        _ => return OpenError::unavailable(path, error),
    };
    OpenError::unavailable(path, cause)
}

fn try_open(path: &Path, options: &SqliteOptions) -> Result<(Connection, Connection), Failure> {
    let damaged = |detail| Failure::Refused(OpenError::Damaged { path: path.into(), detail });
    let size = |path: &Path| path.metadata().map_or(0, |metadata| metadata.len());
    let (log_bytes, file_bytes) = (size(&log_path(path)), size(path));
    // SQLite would take some of these for a new database, and overwrite them.
    if file_bytes < SMALLEST_PAGE && file_bytes + log_bytes > 0 {
        return Err(damaged(format!("it has only {file_bytes} bytes")));
    }
    let mut writer = connect(path)?;
    // SQLite falls back to reading, and its first read would leave a read-only log behind.
    if writer.is_readonly(MAIN_DB)? {
        return Err(Failure::Refused(OpenError::unavailable(path, "it is read-only")));
    }
    // Closing would otherwise copy a dead writer's log into a file that is being refused.
    writer.set_db_config(KEEP_LOG_ON_CLOSE, log_bytes > 0)?;
    let format = format_of(&writer, path)?;
    if format > 0 && file_bytes <= options.verify_bytes {
        let verdict: String = writer.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if verdict != "ok" {
            return Err(damaged(verdict.replace('\n', " ")));
        }
    }
    if format == 0 {
        // The file holds nothing yet, and the switch to WAL syncs it.
        writer.execute_batch("PRAGMA synchronous = OFF; PRAGMA auto_vacuum = INCREMENTAL")?;
    }
    configure(&writer, options)?;
    // A copy made by `VACUUM INTO` has lost this.
    writer.execute_batch("PRAGMA journal_mode = WAL")?;
    if format < FORMAT {
        migrate(&mut writer, path)?;
    }
    writer.set_db_config(KEEP_LOG_ON_CLOSE, false)?;
    let reader = connect(path)?;
    reader.execute_batch("PRAGMA query_only = ON")?;
    Ok((writer, reader))
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut connection = Connection::open_with_flags(path, flags)?;
    connection.busy_handler(Some(wait_while_busy))?;
    connection.set_prepared_statement_cache_capacity(64);
    Ok(connection)
}

/// Waits about two seconds in all; the host then tries again. SQLite's own handler backs off to
/// 100 ms, and starves behind a host that writes without pause.
fn wait_while_busy(attempts: i32) -> bool {
    std::thread::sleep(Duration::from_micros(50 << attempts.clamp(0, 4)));
    attempts < 2000
}

/// 0 for a new file.
fn format_of(connection: &Connection, path: &Path) -> Result<i64, Failure> {
    let header = connection.query_row(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| <(i64, i64, i64)>::try_from(row),
    )?;
    let path = path.into();
    Err(Failure::Refused(match header {
        (0, 0, 0) => return Ok(0),
        (APPLICATION_ID, format @ 1..=FORMAT, _) => return Ok(format),
        (APPLICATION_ID, found @ 1.., _) => OpenError::Newer { path, found, supported: FORMAT },
        _ => OpenError::Foreign { path },
    }))
}

fn configure(writer: &Connection, options: &SqliteOptions) -> rusqlite::Result<()> {
    writer.execute_batch(match options.durability {
        Durability::Process => "PRAGMA synchronous = NORMAL",
        Durability::Power => "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON",
    })?;
    // A checkpoint waits for the disk, so it comes only every 16 MiB of log.
    writer.execute_batch(
        "PRAGMA wal_autocheckpoint = 4096;
         PRAGMA journal_size_limit = 33554432;
         PRAGMA cache_size = -8192;
         PRAGMA temp_store = MEMORY;",
    )
}

fn migrate(writer: &mut Connection, path: &Path) -> Result<(), Failure> {
    let transaction = writer.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Another host may have been quicker.
    let format = format_of(&transaction, path)?;
    for (_, step) in MIGRATIONS.iter().enumerate().filter(|(from, _)| int(*from) >= format) {
        transaction.execute_batch(step)?;
    }
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", FORMAT)?;
    Ok(transaction.commit()?)
}

fn log_path(database: &Path) -> PathBuf {
    let mut path = database.as_os_str().to_owned();
    path.push("-wal");
    path.into()
}

/// SQLite gives its other files the mode of this one.
fn create_database(path: &Path) -> io::Result<()> {
    // Closing any descriptor of a file drops this process's POSIX locks on it, SQLite's too. So a
    // file that exists is never opened here, and no other store can connect until this is closed.
    static CREATING: Mutex<()> = Mutex::new(());
    let _creating = CREATING.lock();
    match create_private_file(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

pub(crate) fn create_private_file(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create_new(true).open(path)
}
