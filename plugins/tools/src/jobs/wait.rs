//! The `job_wait` tool.

use std::time::Duration;

use futures::{StreamExt, stream::FuturesUnordered};
use schemars::JsonSchema;
use scopetree_host::{DurationArg, Error, Job, Reply, Tool, ToolCall};
use serde::{Deserialize, Serialize};

use super::{
    report::{self, JobReport, Part, REPLY_BYTES},
    search::{self, Found, Pattern},
};

const DESCRIPTION: &str = "Waits until jobs have ended, or until their output matches `until`, \
    such as a server's ready line. Replies with each job's status and new output. A timeout stops \
    nothing: call job_wait again to go on waiting. With `new`, only output that no reply has shown \
    can match, such as the next ready line after a reload.";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// Even a timeout of 0 leaves time to search what is already there.
const SHORTEST_SEARCH: Duration = Duration::from_millis(100);
const MAX_JOBS: usize = 1024;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    /// The ids of the jobs.
    jobs: Vec<String>,
    /// Whether to wait for all of them (the default) or for any one.
    mode: Option<Mode>,
    /// How long to wait, such as "30s". Default: 10m, or less if the client has a time limit.
    timeout: Option<DurationArg>,
    /// A regex to wait for. Output that was already read and an unfinished line match too.
    until: Option<String>,
    /// Whether `until` looks only at output that you have not read.
    new: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    All,
    Any,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reason {
    Ended,
    Matched,
    Timeout,
}

impl Reason {
    /// From whether the wait found a match, or `None` if it timed out.
    pub(super) fn of(matched: Option<bool>) -> Self {
        match matched {
            None => Self::Timeout,
            Some(true) => Self::Matched,
            Some(false) => Self::Ended,
        }
    }
}

#[derive(Serialize)]
struct Waited {
    reason: Reason,
    jobs: Vec<JobReport>,
}

pub(super) fn tool() -> Tool {
    Tool::new("job_wait", DESCRIPTION, async |call: ToolCall, arguments: Arguments| {
        let ids = &arguments.jobs;
        if !(1..=MAX_JOBS).contains(&ids.len()) {
            let message = format!("jobs must list 1 to {MAX_JOBS} job ids, not {}", ids.len());
            return Err(Error::invalid(message).into());
        }
        if arguments.new == Some(true) && arguments.until.is_none() {
            return Err(Error::invalid("`new` goes only with `until`").into());
        }
        let pattern =
            Pattern::optional(call.session(), "until", arguments.until.as_deref()).await?;
        let mut jobs: Vec<Job> = Vec::new();
        for id in ids {
            let job = call.job(id).await?;
            if jobs.iter().all(|other| other.id() != job.id()) {
                jobs.push(job);
            }
        }
        Ok(Reply::later(wait(call, jobs, arguments, pattern)))
    })
}

pub(super) fn default_timeout(call: &ToolCall) -> Duration {
    call.session().brief_wait().unwrap_or(DEFAULT_TIMEOUT)
}

async fn wait(
    call: ToolCall,
    jobs: Vec<Job>,
    Arguments { mode, timeout, new, .. }: Arguments,
    pattern: Option<Pattern>,
) -> anyhow::Result<Reply> {
    let mut matches = vec![None; jobs.len()];
    let start_of =
        |job| if new == Some(true) { report::newest_seen(call.session(), job) } else { 0 };
    let waiting = async {
        let mut waits = FuturesUnordered::new();
        for (index, job) in jobs.iter().enumerate() {
            waits.push(one(index, job, start_of(job), pattern.as_ref()));
        }
        while let Some((index, matched)) = waits.next().await.transpose()? {
            matches[index] = matched;
            if mode == Some(Mode::Any) {
                break;
            }
        }
        anyhow::Ok(())
    };
    let mut timeout = timeout.map_or_else(|| default_timeout(&call), Duration::from);
    if pattern.is_some() {
        timeout = timeout.max(SHORTEST_SEARCH);
    }
    let in_time = tokio::time::timeout(timeout, waiting).await.ok().transpose()?;
    let reason = Reason::of(in_time.map(|()| matches.iter().any(Option::is_some)));
    let (mut reports, mut room) = (Vec::new(), REPLY_BYTES);
    for (job, matched) in jobs.iter().zip(matches) {
        let share = room / (jobs.len() - reports.len());
        let report = JobReport::read(&call, job, Part::Unread, share).await;
        room = room.saturating_sub(report.chunk.text.len());
        reports.push(report.with_match(matched));
    }
    Reply::json(&Waited { reason, jobs: reports })
}

async fn one(
    index: usize,
    job: &Job,
    cursor: u64,
    pattern: Option<&Pattern>,
) -> anyhow::Result<(usize, Option<Found>)> {
    let Some(pattern) = pattern else {
        super::ended(job).await;
        return Ok((index, None));
    };
    Ok((index, search::until(job, cursor, pattern).await?))
}
