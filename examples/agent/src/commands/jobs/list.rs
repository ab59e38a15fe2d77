//! `scopetree jobs`.

use std::collections::hash_map::{Entry, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use scopetree_control::Client;
use scopetree_host::store::{JobFilter, JobQuery};
use scopetree_host::{HostId, JobId, JobState, JobStatus, SessionId};
use serde::Serialize;

use super::filter::Filter;
use super::inspector::{Inspector, needs_resume, resume_hint};
use crate::console;
use crate::exit::{Exit, Failure};
use crate::listing::{json_line, state_of, table_lines};
use crate::text::{brief, one_line};

const HOST_PATIENCE: Duration = Duration::from_secs(3);
/// For a file or a pipe.
const DEFAULT_COLUMNS: usize = 240;
/// A narrower terminal does without the session and the start.
const ROOMY: usize = 100;

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    status: JobStatus,
    session: SessionId,
    cwd: Option<PathBuf>,
    /// The live host that has its session open.
    host: Option<HostId>,
    started_ms: u64,
    #[serde(skip)]
    awaits_resume: bool,
}

pub(super) async fn run(
    inspector: &Inspector,
    filter: &Filter,
    json: bool,
) -> Result<Exit, Failure> {
    let now_ms = jiff::Timestamp::now().as_millisecond().unsigned_abs();
    let rows = rows(inspector, filter, now_ms).await?;
    let text = match () {
        () if json => rows.iter().map(json_line).collect::<Result<String, _>>()?,
        () if rows.is_empty() => {
            let which = if filter.is_empty() { "" } else { "such " };
            one_line(&format!("no {which}jobs in {}", inspector.state.display()), usize::MAX) + "\n"
        }
        () => table(&rows, now_ms),
    };
    super::print(text).await
}

async fn rows(inspector: &Inspector, filter: &Filter, now_ms: u64) -> Result<Vec<Row>, Failure> {
    let store = inspector.host.store();
    let mut live = inspector.settle(&store.jobs(&JobQuery::new(JobFilter::Running)).await?).await?;
    live.extend(from_live_hosts(inspector).await);

    let (mut sessions, mut rows) = (HashMap::new(), Vec::new());
    for job in filter.jobs(inspector).await? {
        if let Entry::Vacant(unread) = sessions.entry(job.session.clone()) {
            unread.insert(store.session(&job.session).await?);
        }
        let session = sessions[&job.session].as_ref();
        let host = session.and_then(|session| session.owner.clone());
        let awaits_resume = host.is_none() && needs_resume(&job);
        // The store was read last, so an ending there is newer than what a host said.
        let mut said = live.remove(&job.status.job).filter(|said| said.state == job.status.state);
        if said.is_none() && job.status.state.has_ended() && job.status.live_processes > 0 {
            said = inspector.with_leftovers(&job).await;
        }
        let status = said.unwrap_or_else(|| {
            let mut stored = job.status.clone();
            stored.live_processes = 0;
            if !stored.state.has_ended() {
                stored.duration_ms = now_ms.saturating_sub(job.started_ms);
                stored.reason = awaits_resume.then(|| resume_hint(&job));
            }
            stored
        });
        let cwd = session.map(|session| session.cwd.clone());
        rows.push(Row {
            status,
            session: job.session,
            cwd,
            host,
            started_ms: job.started_ms,
            awaits_resume,
        });
    }
    Ok(rows)
}

/// Only a job's host knows its processes. Without an answer, the stored status has to do.
async fn from_live_hosts(inspector: &Inspector) -> HashMap<JobId, JobStatus> {
    let hosts = async { Client::new(&inspector.state)?.hosts(HOST_PATIENCE).await };
    let hosts = hosts.await.inspect_err(|error| tracing::warn!("{error:#}")).unwrap_or_default();
    let mut live = HashMap::new();
    for host in hosts {
        match host.snapshot {
            Ok(snapshot) => live.extend(snapshot.jobs().map(|job| (job.job.clone(), job.clone()))),
            Err(error) => tracing::warn!("{}: {error:#}; its jobs are shown as stored", host.host),
        }
    }
    live
}

fn table(rows: &[Row], now_ms: u64) -> String {
    let columns = console::columns().unwrap_or(DEFAULT_COLUMNS);
    let time = |ms| brief(Duration::from_millis(ms));
    let cells = |row: &Row| {
        let state =
            if row.awaits_resume { "awaits resume".to_owned() } else { state_of(&row.status) };
        let started = format!("{} ago", time(now_ms.saturating_sub(row.started_ms)));
        [
            row.status.job.to_string(),
            state,
            time(row.status.duration_ms),
            started,
            row.session.to_string(),
        ]
    };
    let header = ["JOB", "STATE", "TIME", "STARTED", "SESSION"].map(String::from);
    let shown = if columns < ROOMY { 3 } else { 5 };
    let with_label =
        |cells: [String; 5], label: &str| [&cells[..shown], &[label.to_owned()]].concat();
    let body = rows.iter().map(|row| with_label(cells(row), &row.status.label));
    let table: Vec<_> = [with_label(header, "WHAT")].into_iter().chain(body).collect();
    let styles = [Style::new().bold()].into_iter().chain(rows.iter().map(|row| style(&row.status)));
    let paint = |(line, style)| {
        let style = console::style_for(&std::io::stdout(), style);
        format!("{style}{line}{style:#}\n")
    };
    table_lines(&table, columns).into_iter().zip(styles).map(paint).collect()
}

fn style(job: &JobStatus) -> Style {
    match job.state {
        JobState::Running => AnsiColor::Cyan.on_default(),
        JobState::Completed | JobState::Stopped => Style::new(),
        _ => AnsiColor::Red.on_default(),
    }
}
