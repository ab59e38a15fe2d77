//! What becomes of the jobs that an earlier host left in a session.

use std::sync::Arc;

use super::{Ending, Job, Observer, Recovered, Runner, Stop};
use crate::base::{Error, SessionId};
use crate::data::{Event, JobState};
use crate::host::Shared;
use crate::session::Session;
use crate::store::{JobFilter, JobQuery, JobRecord, Write};

pub(crate) const HOST_DIED: &str = "its host died while it ran; it was not run again";

/// Loads the session's unread notices, and settles or re-attaches its running jobs.
///
/// A session that is `inspected` closes again at once, which would stop a job that it had taken
/// up. So it leaves alone the recoverable jobs that are not detached.
pub(crate) async fn recover(session: &Session, inspected: bool) -> Result<(), Error> {
    let host = session.host();
    let load = async |filter| {
        let query = JobQuery::new(filter).session(session.id());
        host.retry_briefly(|| host.store.jobs(&query)).await
    };
    for record in load(JobFilter::Unread).await? {
        session.restore_notice(session.location().stored_job(record).await);
    }
    let mut running = load(JobFilter::Running).await?;
    running.retain(|job| !inspected || !job.recoverable || job.status.detached);
    let recoveries = running.into_iter().map(|record| recover_job(session, record));
    futures::future::join_all(recoveries).await.into_iter().collect()
}

async fn recover_job(session: &Session, mut record: JobRecord) -> Result<(), Error> {
    let host = session.host();
    let runner = runner_for(session, &record).await;
    record.recoveries = record.recoveries.saturating_add(1);
    if record.recoverable {
        if runner.is_none() {
            // It may well be alive, so calling it lost would be false.
            let (job, runner) = (&record.status.job, record.runner.as_deref().unwrap_or_default());
            let warning = format!("job {job} is not followed: nothing here runs {runner:?} jobs");
            session.announce(Event::warning(session.id(), warning));
            return Ok(());
        }
        // The count is stored first, so that a job which kills its host is not recovered for ever.
        host.commit_or_refuse(&[Write::PutJob(record.clone().into())]).await?;
    }
    let job = Job::observed(record.clone(), host.clock.now_ms());
    session.restore_live(&job)?;
    let observer = Observer::new(session, &job, None);
    let found = match runner.filter(|_| record.recoverable) {
        Some(runner) => {
            let recover = async |_| runner.recover(&record, observer.context()).await;
            let found = session.jobs_scope().timeout(host.deadlines.activation, recover).await;
            found.unwrap_or_else(|cause| {
                Recovered::Ended(Ending::lost(format!(
                    "it was not found again: {}",
                    cause.summary()
                )))
            })
        }
        None => Recovered::Ended(Ending::lost(HOST_DIED)),
    };
    match found {
        Recovered::Running(work) => {
            if record.stopping {
                job.request_stop(Stop::quiet(
                    host.deadlines.grace,
                    "a stop was under way when its host died",
                ));
            }
            observer.resume(work);
        }
        Recovered::Ended(mut ending) => {
            if record.stopping {
                ending.state = JobState::Stopped;
            }
            observer.set_output(session.location().stored_output(&record).await);
            observer.conclude_recovered(ending).await;
        }
    }
    Ok(())
}

/// The endings of what a dead host left running under `ended`, at any depth.
///
/// After a crash a subagent can end without opening its session, and then nothing ever will.
/// Detached and remote jobs may still be alive, so they stay as they are.
pub(crate) async fn orphans_of(host: &Shared, ended: &JobRecord) -> Vec<Write> {
    let (mut writes, mut sessions) = (Vec::new(), Vec::new());
    if ended.recoveries > 0 {
        sessions.extend(ended.subagent_session());
    }
    while let Some(id) = sessions.pop() {
        let jobs = left_running(host, &id).await.unwrap_or_else(|error| {
            tracing::warn!(session = %id, "its jobs stay listed as running: {error}");
            Vec::new()
        });
        for mut job in jobs {
            match job.subagent_session() {
                Some(session) => sessions.push(session),
                None if job.recoverable => continue,
                None => {}
            }
            job.status.state = if job.stopping { JobState::Stopped } else { JobState::Lost };
            job.status.reason = Some(HOST_DIED.to_owned());
            job.status.live_processes = 0;
            job.status.duration_ms = host.clock.now_ms().saturating_sub(job.started_ms);
            job.file_bytes = host.files.size(&job.status.job);
            writes.push(Write::PutJob(Box::new(job)));
        }
    }
    writes
}

/// The session's running jobs, unless a host has it open.
async fn left_running(host: &Shared, id: &SessionId) -> Result<Vec<JobRecord>, Error> {
    let session = host.retry_briefly(|| host.store.session(id)).await?;
    if session.is_none_or(|session| session.owner.is_some()) {
        return Ok(Vec::new());
    }
    let query = JobQuery::new(JobFilter::Running).session(id);
    host.retry_briefly(|| host.store.jobs(&query)).await
}

async fn runner_for(session: &Session, record: &JobRecord) -> Option<Arc<dyn Runner>> {
    let name = record.runner.as_deref()?;
    match session.subagent_runner(name) {
        Some(runner) => Some(runner),
        None => session.location().runner(name).await,
    }
}
