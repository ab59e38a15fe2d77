//! The statements behind each kind of [`Write`]. Running one twice changes nothing more.
//!
//! The frequent ones write one row that they name outright, with no `INSERT … SELECT` or upsert.
//! Otherwise SQLite copies each page that they touch in order to undo just that statement, where the
//! writer undoes the whole transaction anyway.

use anyhow::bail;
use rusqlite::{Connection, OptionalExtension, Params, params};
use scopetree_host::store::{Claim, JobRecord, Write};
use scopetree_host::{HostId, Message, SessionId};

use crate::json::print as json;
use crate::liveness::Hosts;
use crate::{int, read, values};

pub(crate) fn run(db: &Connection, sql: &str, values: impl Params) -> anyhow::Result<usize> {
    Ok(db.prepare_cached(sql)?.execute(values)?)
}

pub(crate) fn apply(db: &Connection, write: &Write) -> anyhow::Result<()> {
    match write {
        Write::CreateSession(session) => run(
            db,
            "INSERT INTO sessions (id, root, owner, used_ms, record, backend_state)
             VALUES (?1, coalesce((SELECT root FROM sessions WHERE id = ?2), ?1), ?3, ?4, ?5, ?6)
             ON CONFLICT (id) DO NOTHING",
            params![
                session.id.as_str(),
                session.parent.as_ref().map(SessionId::as_str),
                session.owner.as_ref().map(HostId::as_str),
                int(session.used_ms),
                json(session)?,
                json(&session.backend_state)?,
            ],
        ),
        Write::ReleaseSession { session, host, now_ms, .. } => run(
            db,
            "UPDATE sessions SET owner = NULL, used_ms = ?3 WHERE id = ?1 AND owner = ?2",
            (session.as_str(), host.as_str(), int(*now_ms)),
        ),
        Write::SetBackendState { session, state, .. } => run(
            db,
            "UPDATE sessions SET backend_state = ?2 WHERE id = ?1",
            (session.as_str(), json(state)?),
        ),
        Write::Append { session, number, message, .. } => append(db, session, *number, message),
        Write::PutJob(job) => put_job(db, job),
        Write::RemoveJob(job) => run(db, "DELETE FROM jobs WHERE id = ?1", [job.as_str()]),
        Write::Acknowledge(job) => run(
            db,
            "UPDATE OR FAIL jobs SET phase = 'heard' WHERE id = ?1 AND phase = 'unread'",
            [job.as_str()],
        ),
        Write::PutWake(wake) => run(
            db,
            "REPLACE INTO wakes (id, session, cwd, due_ms, record) VALUES (?1, ?2, ?3, ?4, ?5)",
            params![
                wake.id.as_str(),
                wake.session.as_str(),
                wake.cwd.to_str(),
                int(wake.due_ms),
                json(wake)?,
            ],
        ),
        Write::RemoveWake(wake) => run(db, "DELETE FROM wakes WHERE id = ?1", [wake.as_str()]),
        Write::PutValue(record) => values::put(db, record),
        Write::RemoveValue(key) => values::remove(db, key),
        _ => bail!("this version of scopetree-sqlite does not know a write that the host made"),
    }?;
    Ok(())
}

fn append(
    db: &Connection,
    session: &SessionId,
    number: u64,
    message: &Message,
) -> anyhow::Result<usize> {
    let find = "SELECT coalesce(length, 0), last_message
        FROM sessions LEFT JOIN conversations ON session = id WHERE id = ?1";
    let found = db.prepare_cached(find)?.query_row([session.as_str()], |row| row.try_into());
    let found: Option<(i64, Option<i64>)> = found.optional()?;
    let Some((_, previous)) = found.filter(|(length, _)| int(number) >= *length) else {
        return Ok(0);
    };
    run(db, "INSERT INTO messages (previous, record) VALUES (?1, ?2)", (previous, json(message)?))?;
    let link = match previous {
        None => "INSERT INTO conversations VALUES (?1, 1, ?2)",
        Some(_) => {
            "UPDATE conversations SET length = length + 1, last_message = ?2 WHERE session = ?1"
        }
    };
    run(db, link, (session.as_str(), db.last_insert_rowid()))
}

fn put_job(db: &Connection, job: &JobRecord) -> anyhow::Result<usize> {
    let phase = match job.status.state.has_ended() {
        false => "running",
        true if job.acknowledged => "heard",
        true => "unread",
    };
    let values = params![
        job.status.job.as_str(),
        job.session.as_str(),
        phase,
        job.keeps_session(),
        int(job.started_ms.saturating_add(job.status.duration_ms)),
        int(job.file_bytes),
        json(job)?,
    ];
    let replace = "UPDATE OR FAIL jobs
        SET phase = ?3, keeps_session = ?4, ended_ms = ?5, file_bytes = ?6, record = ?7
        WHERE id = ?1 AND phase = 'running'";
    // Without its session, the row has a null, and is ignored too.
    let add = "INSERT OR IGNORE INTO jobs
        (id, session, phase, keeps_session, ended_ms, file_bytes, record)
        VALUES (?1, (SELECT id FROM sessions WHERE id = ?2), ?3, ?4, ?5, ?6, ?7)";
    let [likelier, other] = if phase == "running" { [add, replace] } else { [replace, add] };
    match run(db, likelier, values)? {
        0 => run(db, other, values),
        changed => Ok(changed),
    }
}

pub(crate) fn claim(
    db: &Connection,
    hosts: &Hosts,
    id: &SessionId,
    host: &HostId,
) -> anyhow::Result<Claim> {
    let Some(mut session) = read::session(db, hosts, id)? else { return Ok(Claim::Unknown) };
    if let Some(other) = session.owner.replace(host.clone()).filter(|owner| owner != host) {
        return Ok(Claim::HeldBy(other));
    }
    run(db, "UPDATE sessions SET owner = ?2 WHERE id = ?1", (id.as_str(), host.as_str()))?;
    Ok(Claim::Granted(session))
}
