//! `scopetree jobs stop`.

use std::time::Duration;

use scopetree_control::{Client, Stopped};
use scopetree_host::store::JobRecord;
use scopetree_host::{ErrorCode, HostId, StopOutcome};
use tokio::time::Instant;

use super::inspector::{Inspector, needs_resume};
use crate::exit::{Exit, Failure};
use crate::listing::{json_line, state_of};
use crate::text::one_line;

/// How long the session may keep changing hands, as when its host is just starting or ending.
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY_EVERY: Duration = Duration::from_millis(100);

enum Attempt {
    Done(Box<Stopped>),
    TryAgain(String),
}

pub(super) async fn run(
    inspector: &Inspector,
    id: &str,
    grace: Duration,
    json: bool,
) -> Result<Exit, Failure> {
    let give_up = Instant::now() + PATIENCE;
    let stopped = loop {
        let job = inspector.job(id).await?;
        let attempt = match inspector.session(&job.session).await?.owner {
            Some(host) => through_host(inspector, &host, &job, grace).await?,
            None if job.status.state.has_ended() && job.status.live_processes == 0 => {
                Attempt::Done(as_stored(job))
            }
            None => without_host(inspector, &job, grace).await?,
        };
        match attempt {
            Attempt::Done(stopped) => break stopped,
            Attempt::TryAgain(_) if Instant::now() < give_up => {
                tokio::time::sleep(RETRY_EVERY).await
            }
            Attempt::TryAgain(why) => {
                return Err(Failure::failed(format!("cannot stop {id}: {why}")));
            }
        }
    };
    let (job, state) = (&stopped.status.job, state_of(&stopped.status));
    let line = match stopped.outcome {
        StopOutcome::Stopped => format!("{job} {state}"),
        StopOutcome::AlreadyEnded => format!("{job} had already ended: {state}"),
        _ => format!("{job} {state}; still alive: {}", stopped.status.survivors.join(", ")),
    };
    let text = if json { json_line(&stopped)? } else { one_line(&line, usize::MAX) + "\n" };
    let exit = super::print(text).await?;
    Ok(if stopped.outcome == StopOutcome::Incomplete { Exit::Failed } else { exit })
}

/// The host does it, so that its agent gets the notice.
async fn through_host(
    inspector: &Inspector,
    host: &HostId,
    job: &JobRecord,
    grace: Duration,
) -> Result<Attempt, Failure> {
    let why = match Client::new(&inspector.state)?.stop(host, &job.status.job, grace).await {
        Ok(Some(stopped)) => return Ok(Attempt::Done(stopped.into())),
        Ok(None) => format!("its host, {host}, has no control socket"),
        Err(error) => format!("its host, {host}: {error:#}"),
    };
    // A host whose last job has ended may exit before it replies.
    let now = inspector.job(job.status.job.as_str()).await?;
    if !now.status.state.has_ended() {
        return Ok(Attempt::TryAgain(why));
    }
    let mut stopped = as_stored(now);
    if stopped.status.state == scopetree_host::JobState::Stopped && !job.status.state.has_ended() {
        stopped.outcome = StopOutcome::Stopped;
    }
    Ok(Attempt::Done(stopped))
}

/// No turn runs, and the notice waits for whoever resumes the session next.
async fn without_host(
    inspector: &Inspector,
    job: &JobRecord,
    grace: Duration,
) -> Result<Attempt, Failure> {
    let (id, location) = (job.status.job.as_str(), inspector.location(&job.session).await?);
    let report = match location.stop_stored_job(id, grace).await {
        Err(error) if error.code() == ErrorCode::Busy => {
            return Ok(Attempt::TryAgain(error.to_string()));
        }
        report => report?,
    };
    let job = inspector.job(id).await?;
    if needs_resume(&job) {
        let session = &job.session;
        return Err(Failure::failed(format!(
            "{id} has no host; the stop is recorded, and is carried out when {session} is resumed"
        )));
    }
    Ok(Attempt::Done(Stopped::from(report).into()))
}

fn as_stored(job: JobRecord) -> Box<Stopped> {
    let mut status = job.status;
    status.live_processes = 0;
    let outcome = if status.survivors.is_empty() {
        StopOutcome::AlreadyEnded
    } else {
        StopOutcome::Incomplete
    };
    Box::new(Stopped::new(status, outcome))
}
