//! The `job_wait` tool.

use std::time::Duration;

use futures::{StreamExt, stream::FuturesUnordered};
use regex::Regex;
use schemars::JsonSchema;
use scopetree_host::{DurationArg, Error, Job, Reply, Tool, ToolCall};
use serde::{Deserialize, Serialize};

use super::{
    report::{JobReport, Part, REPLY_BYTES},
    search,
};

const DESCRIPTION: &str = "Waits until jobs have ended, or until their output matches `until`, \
    such as a server's ready line. Replies with `reason` (ended, matched or timeout) and each \
    job's status and new output. A timeout stops nothing. There is no need to wait or poll just to \
    hear of a job's end: a notice tells you.";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const MAX_JOBS: usize = 1024;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    /// The ids of the jobs.
    jobs: Vec<String>,
    /// Whether to wait for all of them (the default) or for any one.
    mode: Option<Mode>,
    /// How long to wait, such as "30s". Default: 10m.
    timeout: Option<DurationArg>,
    /// A regex to wait for. Output that was already read and an unfinished line match too.
    until: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    All,
    Any,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Reason {
    Ended,
    Matched,
    Timeout,
}

#[derive(Serialize)]
struct Waited {
    reason: Reason,
    jobs: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    #[serde(flatten)]
    report: JobReport,
    #[serde(skip_serializing_if = "Option::is_none")]
    matched: Option<String>,
}

pub(super) fn tool() -> Tool {
    Tool::new("job_wait", DESCRIPTION, async |call: ToolCall, arguments: Arguments| {
        let Arguments { jobs: ids, mode, timeout, until } = arguments;
        if !(1..=MAX_JOBS).contains(&ids.len()) {
            let message = format!("jobs must list 1 to {MAX_JOBS} job ids, not {}", ids.len());
            return Err(Error::invalid(message).into());
        }
        let pattern = until.map(|until| search::pattern("until", &until)).transpose()?;
        let mut jobs: Vec<Job> = Vec::new();
        for id in &ids {
            let job = call.job(id).await?;
            if jobs.iter().all(|other| other.id() != job.id()) {
                jobs.push(job);
            }
        }
        let timeout = timeout.map_or(DEFAULT_TIMEOUT, Duration::from);
        Ok(Reply::later(wait(call, jobs, mode.unwrap_or_default(), timeout, pattern)))
    })
}

async fn wait(
    call: ToolCall,
    jobs: Vec<Job>,
    mode: Mode,
    timeout: Duration,
    pattern: Option<Regex>,
) -> anyhow::Result<Reply> {
    let mut matches = vec![None; jobs.len()];
    let waiting = async {
        let mut waits: FuturesUnordered<_> =
            jobs.iter().enumerate().map(|(index, job)| one(index, job, pattern.as_ref())).collect();
        while let Some((index, matched)) = waits.next().await.transpose()? {
            matches[index] = matched;
            if mode == Mode::Any {
                break;
            }
        }
        anyhow::Ok(())
    };
    let reason = match tokio::time::timeout(timeout, waiting).await.ok().transpose()? {
        None => Reason::Timeout,
        Some(()) if matches.iter().any(Option::is_some) => Reason::Matched,
        Some(()) => Reason::Ended,
    };
    let (mut entries, mut room) = (Vec::new(), REPLY_BYTES);
    for (job, matched) in jobs.iter().zip(matches) {
        let share = room / (jobs.len() - entries.len());
        let report = JobReport::read(&call, job, Part::Unread, share).await;
        room = room.saturating_sub(report.chunk.text.len());
        entries.push(Entry { report, matched });
    }
    Reply::json(&Waited { reason, jobs: entries })
}

async fn one(
    index: usize,
    job: &Job,
    pattern: Option<&Regex>,
) -> anyhow::Result<(usize, Option<String>)> {
    let Some(pattern) = pattern else {
        super::ended(job).await;
        return Ok((index, None));
    };
    Ok((index, search::until(job, pattern).await?))
}
