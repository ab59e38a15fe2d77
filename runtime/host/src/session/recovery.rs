//! What becomes of the jobs that an earlier host left in a session.

use std::sync::Arc;

use super::{JobContext, Recovered, Runner, Session};
use crate::base::Error;
use crate::data::JobState;
use crate::driver::{Observer, left_under};
use crate::job::{Ending, Job, Stop};
use crate::store::{JobFilter, JobQuery, JobRecord, Write};

/// Loads the session's unread notices, and settles or re-attaches its running jobs.
///
/// A session that is `inspected` closes again at once, which would stop a job that it had taken
/// up. So it leaves alone the recoverable jobs that are not detached.
pub(super) async fn recover(session: &Session, inspected: bool) -> Result<(), Error> {
    let env = session.env();
    let load = async |filter| {
        let query = JobQuery::new(filter).session(session.id());
        env.retry_briefly(|| env.store.jobs(&query)).await
    };
    for record in load(JobFilter::Unread).await? {
        let job = session.location().stored_job(record).await;
        session.state().update(|state| state.restore_notice(job));
    }
    let mut running = load(JobFilter::Running).await?;
    running.retain(|job| !inspected || !job.recoverable || job.status.detached);
    let recoveries = running.into_iter().map(|record| recover_job(session, record));
    futures::future::join_all(recoveries).await.into_iter().collect()
}

async fn recover_job(session: &Session, mut record: JobRecord) -> Result<(), Error> {
    let env = session.env();
    let runner = runner_for(session, &record).await;
    record.recoveries = record.recoveries.saturating_add(1);
    if record.recoverable {
        if runner.is_none() {
            // It may well be alive, so calling it lost would be false.
            let (job, runner) = (&record.status.job, record.runner.as_deref().unwrap_or_default());
            let warning = format!("job {job} is not followed: nothing here runs {runner:?} jobs");
            session.state().update(|state| state.warn(warning));
            return Ok(());
        }
        // The count is stored first, so that a job which kills its host is not recovered for ever.
        env.commit_or_refuse(&[Write::PutJob(record.clone().into())]).await?;
    }
    let job = Job::observed(record.clone(), env.clock.now_ms());
    session.state().update(|state| state.restore_job(&job))?;
    let mut observer = Observer::new(session.core(), &job, None);
    // A subagent may end without ever opening the session that its own jobs are in.
    let orphans = left_under(env, &record).await.into_iter().map(async |orphan| {
        let ending = clean_up(session, &orphan).await;
        (orphan.status.job, ending)
    });
    observer.set_orphan_endings(futures::future::join_all(orphans).await.into_iter().collect());
    let found = match runner.filter(|_| record.recoverable) {
        Some(runner) => {
            let recover =
                async |_| runner.recover(&record, JobContext::new(session, &observer)).await;
            let found = session.core().jobs_scope.timeout(env.deadlines.activation, recover).await;
            found.unwrap_or_else(|cause| {
                Recovered::Ended(Ending::lost(format!(
                    "it was not found again: {}",
                    cause.summary()
                )))
            })
        }
        None => Recovered::Ended(clean_up(session, &record).await),
    };
    match found {
        Recovered::Running(work) => {
            if record.stopping {
                job.request_stop(Stop::without_turn(
                    env.deadlines.grace,
                    "a stop was under way when its host died",
                ));
            }
            observer.resume(work);
        }
        Recovered::Ended(mut ending) => {
            if record.stopping {
                ending.state = JobState::Stopped;
            }
            job.set_output(session.location().stored_output(&record).await);
            observer.conclude_recovered(ending).await;
        }
    }
    Ok(())
}

/// Has the runner end what is left of a job that cannot be taken up again.
async fn clean_up(session: &Session, record: &JobRecord) -> Ending {
    let env = session.env();
    let (Some(runner), Some(dir)) =
        (runner_for(session, record).await, env.files.path(&record.status.job))
    else {
        return Ending::host_died();
    };
    let clean_up = async |scope| runner.clean_up(record, &dir, &scope).await;
    match session.core().jobs_scope.timeout(env.deadlines.activation, clean_up).await {
        Ok(ending) => ending.unwrap_or_else(Ending::host_died),
        Err(cause) => Ending::host_died().survivors([format!("unknown: {}", cause.summary())]),
    }
}

async fn runner_for(session: &Session, record: &JobRecord) -> Option<Arc<dyn Runner>> {
    let name = record.runner.as_deref()?;
    match session.subagent_runner(name) {
        Some(runner) => Some(runner),
        None => session.location().runner(name).await,
    }
}
