//! Retention, in steps short enough that commits do not wait long behind one.

use std::time::Duration;

use rusqlite::{Connection, Params, Row};
use scopetree_host::JobId;
use scopetree_host::store::Retention;

use crate::int;
use crate::liveness::Hosts;
use crate::read::{CHAIN, JOBS_OF_SESSION, rows};
use crate::write::run;

const SESSIONS_IN_A_STEP: usize = 32;
const JOBS_IN_A_STEP: usize = 1024;
const PAGES_IN_A_STEP: i64 = 1024;
/// A few free pages are cheaper to reuse than to give back.
const SPARE_PAGES: i64 = 64;
/// By then the host that was told to delete some files has done so, or has died.
const SECOND_DELETION_AFTER: Duration = Duration::from_secs(600);

/// One pass over the store.
#[derive(Clone)]
pub(crate) struct Pruning {
    pub(crate) retention: Retention,
    pub(crate) database_bytes: u64,
    pub(crate) now_ms: u64,
}

pub(crate) struct Step {
    /// The jobs whose files should be deleted.
    pub(crate) files: Vec<JobId>,
    pub(crate) is_last: bool,
}

impl Pruning {
    pub(crate) fn step(&self, db: &Connection, hosts: &Hosts) -> anyhow::Result<Step> {
        self.release_dead_hosts(db, hosts)?;
        let too_big = pragma(db, "page_count")? - pragma(db, "freelist_count")?
            > int(self.database_bytes) / pragma(db, "page_size")?;
        let mut files = Vec::new();
        let dropped = self.drop_sessions(db, too_big, &mut files)?
            || self.drop_jobs(db, too_big, &mut files)?
            || self.drop_files(db, &mut files)?;
        for job in &files {
            run(db, "INSERT INTO discarded_files VALUES (?1, ?2)", (job, int(self.now_ms)))?;
        }
        let is_last = !dropped && !shrink(db)?;
        if is_last {
            let sql = "DELETE FROM discarded_files WHERE since_ms < ?1 RETURNING job";
            files.extend(texts(db, sql, [self.before(SECOND_DELETION_AFTER)])?);
            hosts.sweep();
        }
        Ok(Step { files: files.into_iter().map(JobId::from).collect(), is_last })
    }

    fn before(&self, age: Duration) -> i64 {
        int(self.now_ms).saturating_sub(int(age.as_millis()))
    }

    fn release_dead_hosts(&self, db: &Connection, hosts: &Hosts) -> anyhow::Result<()> {
        for owner in texts(db, "SELECT DISTINCT owner FROM sessions WHERE owner IS NOT NULL", [])? {
            if !hosts.is_alive(&owner.as_str().into())? {
                let sql = "UPDATE sessions SET owner = NULL, used_ms = ?2 WHERE owner = ?1";
                run(db, sql, (owner, int(self.now_ms)))?;
            }
        }
        Ok(())
    }

    fn drop_sessions(
        &self,
        db: &Connection,
        too_big: bool,
        files: &mut Vec<String>,
    ) -> anyhow::Result<bool> {
        let closed = rows(
            db,
            "SELECT id, used_ms FROM sessions INDEXED BY sessions_by_use
             WHERE id = root
               AND id NOT IN (SELECT root FROM sessions WHERE owner IS NOT NULL)
               AND id NOT IN (SELECT root FROM wakes CROSS JOIN sessions s ON s.id = session)
               AND (used_ms < ?1 OR id NOT IN (
                   SELECT root FROM jobs INDEXED BY jobs_pending
                   CROSS JOIN sessions s ON s.id = session
                   WHERE phase <> 'heard' AND keeps_session AND (phase = 'running' OR s.id = root)
                   UNION ALL
                   SELECT session FROM named_values INDEXED BY values_keeping_sessions
                   WHERE keeps_session))
             ORDER BY used_ms",
            [self.retention.abandoned.map_or(0, |age| self.before(age))],
            |row| Ok(<(String, i64)>::try_from(row)?),
        )?;
        let excess = closed.len().saturating_sub(self.retention.sessions).max(too_big.into());
        let age = self.retention.age.min(self.retention.abandoned.unwrap_or(Duration::MAX));
        let expired = closed.partition_point(|(_, used_ms)| *used_ms < self.before(age));
        let roots = &closed[..excess.max(expired).min(SESSIONS_IN_A_STEP).min(closed.len())];
        for (root, _) in roots {
            for id in texts(db, "DELETE FROM sessions WHERE root = ?1 RETURNING id", [root])? {
                let messages =
                    format!("{CHAIN} DELETE FROM messages WHERE seq IN (SELECT seq FROM chain)");
                run(db, &messages, (&id, 0))?;
                run(db, "DELETE FROM conversations WHERE session = ?1", [&id])?;
                run(db, "DELETE FROM named_values WHERE session = ?1", [&id])?;
                delete_jobs(db, &format!("seq IN ({JOBS_OF_SESSION})"), [&id], files)?;
            }
        }
        Ok(!roots.is_empty())
    }

    fn drop_jobs(
        &self,
        db: &Connection,
        too_big: bool,
        files: &mut Vec<String>,
    ) -> anyhow::Result<bool> {
        let (kept, count) = match too_big {
            true => (0, JOBS_IN_A_STEP / 16),
            false => (self.retention.jobs, JOBS_IN_A_STEP),
        };
        let expired = "seq IN (
            SELECT seq FROM jobs INDEXED BY jobs_heard
            WHERE phase = 'heard' AND (ended_ms < ?1 OR seq <= (
                SELECT seq FROM jobs INDEXED BY jobs_heard WHERE phase = 'heard'
                ORDER BY seq DESC LIMIT 1 OFFSET ?2))
            ORDER BY seq LIMIT ?3)";
        delete_jobs(db, expired, (self.before(self.retention.age), int(kept), int(count)), files)
    }

    fn drop_files(&self, db: &Connection, files: &mut Vec<String>) -> anyhow::Result<bool> {
        // The newest unread come first, and the oldest heard of last.
        let sql = "SELECT seq, file_bytes FROM jobs INDEXED BY jobs_with_files
                   WHERE file_bytes > 0 ORDER BY phase DESC, seq DESC";
        let sizes = rows(db, sql, [], |row| Ok(<(i64, i64)>::try_from(row)?))?;
        let mut room = int(self.retention.file_bytes);
        let beyond = sizes.into_iter().skip_while(|(_, bytes)| {
            room -= bytes;
            room >= 0
        });
        for (seq, _) in beyond.take(JOBS_IN_A_STEP) {
            let sql = "UPDATE jobs SET file_bytes = 0 WHERE seq = ?1 RETURNING id";
            files.extend(texts(db, sql, [seq])?);
        }
        Ok(!files.is_empty())
    }
}

fn delete_jobs(
    db: &Connection,
    condition: &str,
    values: impl Params,
    files: &mut Vec<String>,
) -> anyhow::Result<bool> {
    // A job that never ended was never measured.
    let sql = format!(
        "DELETE FROM jobs WHERE {condition} RETURNING id, file_bytes > 0 OR phase = 'running'"
    );
    let deleted = rows(db, &sql, values, |row| Ok(<(String, bool)>::try_from(row)?))?;
    let any = !deleted.is_empty();
    files.extend(deleted.into_iter().filter_map(|(id, has_files)| has_files.then_some(id)));
    Ok(any)
}

/// Gives free pages back to the file system, and says whether it did.
fn shrink(db: &Connection) -> anyhow::Result<bool> {
    let free = pragma(db, "freelist_count")?;
    if free <= SPARE_PAGES {
        return Ok(false);
    }
    // It frees one page for each row that is asked for.
    rows(db, &format!("PRAGMA incremental_vacuum({PAGES_IN_A_STEP})"), [], |_| Ok(()))?;
    Ok(pragma(db, "freelist_count")? < free)
}

fn pragma(db: &Connection, name: &str) -> rusqlite::Result<i64> {
    db.pragma_query_value(None, name, |row| row.get(0))
}

fn texts(db: &Connection, sql: &str, values: impl Params) -> anyhow::Result<Vec<String>> {
    rows(db, sql, values, |row: &Row<'_>| Ok(row.get(0)?))
}
