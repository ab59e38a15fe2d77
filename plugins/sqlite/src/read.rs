//! Queries. Each names its index, so that it fails and does not quietly scan the history.

use std::path::Path;

use anyhow::{Context, bail};
use rusqlite::{Connection, Params, Row, ToSql};
use scopetree_host::store::{JobFilter, JobQuery, JobRecord, SessionRecord};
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

fn decode<T: DeserializeOwned>(row: &Row<'_>, column: usize) -> anyhow::Result<T> {
    json::parse(row.get_ref(column)?.as_str()?).context("a stored record is damaged")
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
                   coalesce((SELECT max(number) + 1 FROM messages WHERE session = ?1), 0)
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

pub(crate) fn messages(db: &Connection, id: &SessionId, from: u64) -> anyhow::Result<Vec<Message>> {
    let sql = "SELECT record FROM messages WHERE session = ?1 AND number >= ?2 ORDER BY number";
    rows(db, sql, (id.as_str(), int(from)), |row| decode(row, 0))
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
    let source = match query.filter {
        JobFilter::All if query.session.is_some() => "INDEXED BY jobs_by_session WHERE true",
        JobFilter::All => "WHERE true",
        JobFilter::Running => {
            "INDEXED BY jobs_pending WHERE phase <> 'heard' AND phase = 'running'"
        }
        JobFilter::Unread => "INDEXED BY jobs_pending WHERE phase <> 'heard' AND phase = 'unread'",
        other => bail!("this version of scopetree-sqlite does not know the filter {other:?}"),
    };
    let (limit, session) =
        (query.newest.map_or(-1, int), query.session.as_ref().map(SessionId::as_str));
    let (of_session, values): (_, &[&dyn ToSql]) = match session {
        Some(_) => ("AND session = ?2", &[&limit, &session]),
        None => ("", &[&limit]),
    };
    let sql = format!("{SELECT_JOBS} {source} {of_session} ORDER BY seq DESC LIMIT ?1");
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
