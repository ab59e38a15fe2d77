//! What becomes of the jobs that an earlier host left in a session.

use std::sync::Arc;

use super::{Observer, Stop};
use crate::store::{JobFilter, JobQuery, JobRecord, Write};
use crate::{Ending, Error, Event, Job, JobState, Recovered, Runner, Session};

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
    if record.recoverable {
        if runner.is_none() {
            // It may well be alive, so calling it lost would be false.
            let (job, runner) = (&record.status.job, record.runner.as_deref().unwrap_or_default());
            let warning = format!("job {job} is not followed: nothing here runs {runner:?} jobs");
            session.announce(Event::warning(session.id(), warning));
            return Ok(());
        }
        // Counted first, so that a job which kills its host is not recovered for ever.
        record.recoveries = record.recoveries.saturating_add(1);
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

async fn runner_for(session: &Session, record: &JobRecord) -> Option<Arc<dyn Runner>> {
    let name = record.runner.as_deref()?;
    match session.subagent_runner(name) {
        Some(runner) => Some(runner),
        None => session.location().runner(name).await,
    }
}
