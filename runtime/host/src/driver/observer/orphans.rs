//! The jobs that a subagent leaves in its own session, which nothing will open again.

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use scopetree::Scope;
use std::pin::pin;
use tokio::time::Instant;

use crate::base::{Error, Monitor, SessionId, within};
use crate::data::JobState;
use crate::driver::Observer;
use crate::env::{Env, Front};
use crate::job::Ending;
use crate::state::State;
use crate::store::{Claim, JobFilter, JobQuery, JobRecord, Write};

/// The session that started a subagent, whose plugins know the jobs that it leaves.
#[async_trait]
pub(crate) trait Heir: Send + Sync {
    /// Ends what is left of a job that died with an earlier host, and says how it ended.
    async fn clean_up(&self, record: &JobRecord) -> Ending;

    /// Follows jobs that are now stored as its own.
    async fn inherit(&self, records: Vec<JobRecord>);
}

impl Observer {
    /// Settles what a subagent has left in its session `id`, at any depth, and retries until it has.
    ///
    /// Jobs that outlive a host pass to `heir`, which then hears of their end. The others died with
    /// an earlier host.
    pub(super) async fn settle_orphans(
        &self,
        heir: &dyn Heir,
        scope: &Scope,
        id: &SessionId,
    ) -> Result<(), Error> {
        let subagent = self.core.state.read(|state| state.subagent_state(&self.job));
        if let Some(subagent) = &subagent {
            self.wait_for_jobs_of(subagent).await;
        }
        let attempt = async || {
            let kept = match &subagent {
                Some(subagent) => keep_claim(self.env(), id, subagent).await?,
                None => None,
            };
            self.settle(heir, scope, id, kept.is_some()).await
        };
        while let Err(error) = attempt().await {
            if self.env().services.is_closing() {
                return Err(error);
            }
            // Each failure has taken the store deadline.
            self.report_delay(error);
        }
        Ok(())
    }

    /// A stop that was overdue has left the subagent's session closing. Waits until that observes
    /// no job any more, which only the store can delay for long.
    async fn wait_for_jobs_of(&self, session: &Monitor<State>) {
        let (env, began) = (self.env(), Instant::now());
        let has_let_go = |state: &State| state.is_closing() && !state.has_running_jobs();
        while within(env.deadlines.close, session.until(has_let_go)).await.is_none() {
            self.report_delay(env.store_overdue(began));
        }
    }

    /// `is_own` says that this host still has the session claimed, although it does nothing more.
    fn settle<'a>(
        &'a self,
        heir: &'a dyn Heir,
        scope: &'a Scope,
        id: &'a SessionId,
        is_own: bool,
    ) -> BoxFuture<'a, Result<(), Error>> {
        async move {
            let env = self.env();
            if left_behind(env, id).await?.is_empty() {
                return Ok(());
            }
            // Only the host that has a session open settles its jobs (invariant 11).
            let held = HeldOpen::new(env, id, scope);
            let is_ours = match held {
                Some(_) => matches!(env.claim(id).await?, Claim::Granted(_)),
                None => is_own,
            };
            if !is_ours {
                return Ok(());
            }
            let jobs = left_behind(env, id).await?;
            for nested in jobs.iter().filter_map(JobRecord::subagent_session) {
                self.settle(heir, scope, &nested, false).await?;
            }
            let outlives_host =
                |job: &JobRecord| job.recoverable && job.subagent_session().is_none();
            let (mut inherited, dead): (Vec<_>, Vec<_>) = jobs.into_iter().partition(outlives_host);
            let mut writes = join_all(dead.into_iter().map(|job| self.bury(heir, job))).await;
            for job in &mut inherited {
                job.session = self.core.id.clone();
                // A store need not move a job that is put again under another session.
                writes.push(Write::RemoveJob(job.status.job.clone()));
                writes.push(Write::PutJob(job.clone().into()));
            }
            writes.extend(held.as_ref().map(|_| env.release(id)));
            self.reporting_delay(pin!(env.commit_until_stored(&writes))).await?;
            heir.inherit(inherited).await;
            Ok(())
        }
        .boxed()
    }

    /// The write that ends a job which died with its host.
    async fn bury(&self, heir: &dyn Heir, mut job: JobRecord) -> Write {
        let mut ending = heir.clean_up(&job).await;
        if job.stopping {
            ending.state = JobState::Stopped;
        }
        let age_ms = self.env().clock.now_ms().saturating_sub(job.started_ms);
        job.status.duration_ms = age_ms;
        job.status.live_processes = 0;
        ending.apply_to(&mut job.status);
        job.file_bytes = self.env().size_of_files(&job.status.job).await;
        Write::PutJob(job.into())
    }
}

/// If a closing session still has its claim, keeps it from giving that up until the result is dropped.
async fn keep_claim(
    env: &Env,
    id: &SessionId,
    session: &Monitor<State>,
) -> Result<Option<Front>, Error> {
    if session.read(State::is_closed) {
        return Ok(None);
    }
    let front = env.front_of(&env.lanes.of(id)).await?;
    if !session.read(State::has_let_go_of_claim) {
        return Ok(Some(front));
    }
    drop(front);
    session.until(State::is_closed).await;
    Ok(None)
}

/// The session's running jobs, and the unread results of its detached ones.
async fn left_behind(env: &Env, id: &SessionId) -> Result<Vec<JobRecord>, Error> {
    let [running, unread] =
        [JobFilter::Running, JobFilter::Unread].map(|filter| JobQuery::new(filter).session(id));
    let mut jobs = env.retry_briefly(|| env.store.jobs(&unread)).await?;
    jobs.retain(|job| job.status.detached);
    jobs.extend(env.retry_briefly(|| env.store.jobs(&running)).await?);
    Ok(jobs)
}

/// Keeps the rest of this host from opening a session.
struct HeldOpen<'a> {
    env: &'a Env,
    id: &'a SessionId,
    /// What a resume waits for.
    scope: Scope,
}

impl<'a> HeldOpen<'a> {
    fn new(env: &'a Env, id: &'a SessionId, parent: &Scope) -> Option<Self> {
        let scope = parent.child(format!("settles {id}"));
        if !env.mark_open(id, &scope) {
            scope.request_close();
            return None;
        }
        Some(Self { env, id, scope })
    }
}

impl Drop for HeldOpen<'_> {
    fn drop(&mut self) {
        self.env.mark_closed(self.id);
        self.scope.request_close();
    }
}
