//! Queries. Each names its index, so that it fails and does not quietly scan the history.

use std::path::Path;

use anyhow::{Context, bail};
use rusqlite::{Connection, Params, Row, params};
use scopetree_host::store::{JobFilter, JobQuery, JobRecord, SessionQuery, SessionRecord};
use scopetree_host::{HostId, JobId, Message, SessionId, Wake};
use serde::de::DeserializeOwned;

use crate::liveness::Hosts;
use crate::{int, json};

pub(crate) fn rows<T>(
    db: &Connection,
    sql: &str,
    values: impl Params,
    convert: impl FnMut(&Row<'_>) -> anyhow::Result<T>,
) -> anyhow::Result<Vec<T>> {
    db.prepare_cached(sql)?.query_and_then(values, convert)?.collect()
}

pub(crate) fn decode<T: DeserializeOwned>(row: &Row<'_>, column: usize) -> anyhow::Result<T> {
    let text = row.get_ref(column)?.as_str().context("a stored record is missing")?;
    json::parse(text).context("a stored record is damaged")
}

fn unsigned(row: &Row<'_>, column: usize) -> anyhow::Result<u64> {
    Ok(row.get::<_, i64>(column)?.try_into()?)
}

pub(crate) fn session(
    db: &Connection,
    hosts: &Hosts,
    id: &SessionId,
) -> anyhow::Result<Option<SessionRecord>> {
    let sql = "SELECT record, owner, used_ms, backend_state,
                   coalesce((SELECT length FROM conversations WHERE session = ?1), 0)
               FROM sessions WHERE id = ?1";
    let found = rows(db, sql, [id.as_str()], |row| {
        let mut session: SessionRecord = decode(row, 0)?;
        session.owner = match row.get::<_, Option<String>>(1)?.map(HostId::from) {
            Some(owner) if hosts.is_alive(&owner)? => Some(owner),
            _ => None,
        };
        session.used_ms = unsigned(row, 2)?;
        session.backend_state = decode(row, 3)?;
        session.messages = unsigned(row, 4)?;
        Ok(session)
    });
    Ok(found?.pop())
}

pub(crate) fn sessions(
    db: &Connection,
    hosts: &Hosts,
    query: &SessionQuery,
) -> anyhow::Result<Vec<SessionRecord>> {
    let (after_ms, after_id) = query.after.clone().unzip();
    let values = params![
        query.cwd.as_deref().map(Path::to_string_lossy),
        after_ms.map_or(i64::MAX, int),
        after_id.as_deref().unwrap_or_default(),
        query.has_conversation == Some(false),
        query.has_conversation == Some(true),
        query.with_pending_jobs,
        query.newest.map_or(-1, int),
    ];
    let id = |row: &Row<'_>| Ok(SessionId::from(row.get::<_, String>(0)?));
    let ids = rows(db, &select_sessions(query), values, id)?;
    ids.iter().filter_map(|id| session(db, hosts, id).transpose()).collect()
}

fn select_sessions(query: &SessionQuery) -> String {
    let source = match query.cwd {
        Some(_) => "sessions_by_cwd WHERE record ->> 'cwd' = ?1 AND",
        None => "sessions_by_use WHERE",
    };
    let has_conversation =
        "(backend_state <> 'null' OR EXISTS (SELECT 1 FROM conversations WHERE session = s.id))";
    format!(
        "SELECT id FROM sessions s INDEXED BY {source} id = root AND (used_ms, id) < (?2, ?3)
           AND NOT (?4 AND {has_conversation}) AND (NOT ?5 OR {has_conversation})
           AND (NOT ?6 OR EXISTS (SELECT 1 FROM jobs INDEXED BY jobs_pending
               WHERE phase <> 'heard' AND phase IN ('running', 'unread') AND session = s.id))
         ORDER BY used_ms DESC, id DESC LIMIT ?7"
    )
}

/// The messages of session `?1` from number `?2` on.
pub(crate) const CHAIN: &str = "
    WITH RECURSIVE chain (seq, number) AS (
        SELECT last_message, length - 1 FROM conversations WHERE session = ?1 AND length > ?2
        UNION ALL
        SELECT iif(previous < seq, previous, NULL), number - 1 FROM chain JOIN messages USING (seq)
        WHERE number > ?2)";

/// The `seq` of each job of session `?1`. It looks into each block of the index that holds any job.
pub(crate) const JOBS_OF_SESSION: &str = "
    WITH RECURSIVE blocks (block) AS (
        SELECT max(seq) >> 10 FROM jobs
        UNION ALL
        SELECT (SELECT max(seq) FROM jobs WHERE seq < block << 10) >> 10 FROM blocks
        WHERE block IS NOT NULL)
    SELECT seq FROM blocks CROSS JOIN jobs INDEXED BY jobs_by_session
    WHERE seq >> 10 = block AND session = ?1";

pub(crate) fn messages(db: &Connection, id: &SessionId, from: u64) -> anyhow::Result<Vec<Message>> {
    // A broken link gives a null, and so an error.
    let sql =
        format!("{CHAIN} SELECT record FROM chain LEFT JOIN messages USING (seq) ORDER BY number");
    rows(db, &sql, (id.as_str(), int(from)), |row| decode(row, 0))
}

fn job_record(row: &Row<'_>) -> anyhow::Result<JobRecord> {
    let mut job: JobRecord = decode(row, 0)?;
    job.acknowledged = row.get(1)?;
    job.file_bytes = unsigned(row, 2)?;
    Ok(job)
}

const SELECT_JOBS: &str = "SELECT record, phase = 'heard', file_bytes FROM jobs";

pub(crate) fn job(db: &Connection, id: &JobId) -> anyhow::Result<Option<JobRecord>> {
    Ok(rows(db, &format!("{SELECT_JOBS} WHERE id = ?1"), [id.as_str()], job_record)?.pop())
}

pub(crate) fn jobs(db: &Connection, query: &JobQuery) -> anyhow::Result<Vec<JobRecord>> {
    let session = query.session.as_ref().map(SessionId::as_str);
    let pending = |phase| {
        let of_session = if session.is_some() { "AND session = ?1" } else { "" };
        format!("INDEXED BY jobs_pending WHERE phase <> 'heard' AND phase = '{phase}' {of_session}")
    };
    let source = match query.filter {
        JobFilter::All if session.is_some() => format!("WHERE seq IN ({JOBS_OF_SESSION})"),
        JobFilter::All => String::new(),
        JobFilter::Running => pending("running"),
        JobFilter::Unread => pending("unread"),
        other => bail!("this version of scopetree-sqlite does not know the filter {other:?}"),
    };
    let values = (session, query.newest.map_or(-1, int));
    let sql = format!("{SELECT_JOBS} {source} ORDER BY seq DESC LIMIT ?2");
    let mut jobs = rows(db, &sql, values, job_record)?;
    jobs.reverse();
    Ok(jobs)
}

pub(crate) fn wakes(db: &Connection, id: &SessionId) -> anyhow::Result<Vec<Wake>> {
    let sql = "SELECT record FROM wakes INDEXED BY wakes_by_session
               WHERE session = ?1 ORDER BY due_ms";
    rows(db, sql, [id.as_str()], |row| decode(row, 0))
}

pub(crate) fn due_wakes(db: &Connection, cwd: &Path, by_ms: u64) -> anyhow::Result<Vec<Wake>> {
    let sql = "SELECT record FROM wakes INDEXED BY wakes_by_cwd
               WHERE cwd = ?1 AND due_ms <= ?2 ORDER BY due_ms";
    rows(db, sql, (cwd.to_str(), int(by_ms)), |row| decode(row, 0))
}

#[cfg(test)]
mod tests {
    use rusqlite::StatementStatus::VmStep;

    use super::*;
    use crate::SqliteOptions;

    /// The instructions that SQLite runs for `query`. Only the oldest sessions are in `/rare`.
    fn cost(stored: u32, query: &SessionQuery) -> i32 {
        let dir = tempfile::tempdir().unwrap();
        let (db, _) = crate::open::open(&dir.path().join("db"), &SqliteOptions::new()).unwrap();
        let fill = "WITH RECURSIVE up (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM up WHERE n < ?1)
            INSERT INTO sessions SELECT 's' || n, 's' || n, NULL, n, json_object('id', 's' || n,
                'cwd', iif(n < 50, '/rare', '/common'), 'used_ms', n, 'messages', 0,
                'backend_state', NULL), '1' FROM up";
        db.execute(fill, [stored]).unwrap();
        assert_eq!(sessions(&db, &Hosts::new(dir.path().into()), query).unwrap().len(), 20);
        db.prepare_cached(&select_sessions(query)).unwrap().get_status(VmStep)
    }

    #[test]
    fn listing_the_newest_sessions_costs_the_same_however_many_are_stored() {
        let newest = SessionQuery::new().with_conversation().newest(20);
        for query in [newest.clone().cwd("/rare"), newest.clone().after(99, &"s99".into()), newest]
        {
            let (few, many) = (cost(1000, &query), cost(10_000, &query));
            assert!(few > 0 && few == many, "{few} and {many} for {query:?}");
        }
    }
}
