//! What becomes of the jobs that an earlier host, or a subagent, has left in a session.

use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;

use super::{JobContext, Recovered, Runner, Session};
use crate::base::Error;
use crate::data::JobState;
use crate::driver::Heir;
use crate::job::{Ending, Job, Stop};
use crate::state::State;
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
    let mut records = load(JobFilter::Unread).await?;
    let running = load(JobFilter::Running).await?.into_iter();
    records.extend(running.filter(|job| !inspected || !job.recoverable || job.status.detached));
    take_up(session, records).await
}

#[async_trait]
impl Heir for Session {
    async fn clean_up(&self, record: &JobRecord) -> Ending {
        let env = self.env();
        let (Some(runner), Some(dir)) =
            (runner_for(self, record).await, env.files.path(&record.status.job))
        else {
            return Ending::host_died();
        };
        let clean_up = async |scope| runner.clean_up(record, &dir, &scope).await;
        match self.core().jobs_scope.timeout(env.deadlines.activation, clean_up).await {
            Ok(ending) => ending.unwrap_or_else(Ending::host_died),
            Err(cause) => Ending::host_died().survivors([format!("unknown: {}", cause.summary())]),
        }
    }

    async fn inherit(&self, records: Vec<JobRecord>) {
        // What cannot be followed now stays in the store, for the next query or resume.
        let _ = take_up(self, records).await;
    }
}

/// Tries again to follow the jobs whose plugin was missing.
pub(super) async fn follow_the_unfollowed(session: &Session) {
    for record in session.state().read(State::unfollowed) {
        if runner_for(session, &record).await.is_some() {
            let owned = session.clone();
            let recover = async move { Ok(recover_job(&owned, record).await) };
            let _ = session.work_scope().uninterruptible(recover.boxed()).await;
        }
    }
}

async fn take_up(session: &Session, records: Vec<JobRecord>) -> Result<(), Error> {
    let mut recoveries = Vec::new();
    for record in records {
        if record.status.state.has_ended() {
            let job = session.location().stored_job(record).await;
            session.state().update(|state| state.restore_notice(job));
        } else {
            session.state().update(|state| state.job_found(record.clone()));
            recoveries.push(recover_job(session, record));
        }
    }
    futures::future::join_all(recoveries).await.into_iter().collect()
}

async fn recover_job(session: &Session, mut record: JobRecord) -> Result<(), Error> {
    let env = session.env();
    let runner = runner_for(session, &record).await;
    record.recoveries = record.recoveries.saturating_add(1);
    let job = Job::observed(record.clone(), env);
    if record.recoverable {
        if runner.is_none() {
            // It may well be alive, so calling it lost would be false.
            session.state().update(|state| state.warn_of_unfollowed(&record));
            return Ok(());
        }
        if session.is_closing() {
            return Ok(());
        }
        // The count is stored first, so that a job which kills its host is not recovered for ever.
        let front = env.front_of(&session.core().lane).await?;
        env.commit_or_refuse(front, vec![Write::PutJob(record.clone().into())], Vec::new()).await?;
    }
    if !session.state().update(|state| state.follow_job(&job))? {
        return Ok(());
    }
    let observer = session.observer(&job, None, None);
    let found = match runner.filter(|_| record.recoverable) {
        Some(runner) => {
            let recover =
                async |_| runner.recover(&record, JobContext::new(session, &observer)).await;
            let found = session.core().jobs_scope.timeout(env.deadlines.activation, recover).await;
            if found.is_err() && session.is_closing() {
                // The search was cut off, which says nothing of the job.
                return Ok(());
            }
            found.unwrap_or_else(|cause| {
                Recovered::Ended(Ending::lost(format!(
                    "it was not found again: {}",
                    cause.summary()
                )))
            })
        }
        None => Recovered::Ended(session.clean_up(&record).await),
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
            // One that outlives its host may still be running, with no stop having reached it.
            let may_be_alive = record.recoverable && ending.state == JobState::Lost;
            if record.stopping && !may_be_alive {
                ending.state = JobState::Stopped;
            }
            job.set_output(session.location().stored_output(&record).await);
            observer.conclude_recovered(ending).await?;
        }
    }
    Ok(())
}

async fn runner_for(session: &Session, record: &JobRecord) -> Option<Arc<dyn Runner>> {
    let name = record.runner.as_deref()?;
    match session.subagent_runner(record) {
        Some(runner) => Some(runner),
        None => session.location().runner(name).await,
    }
}
