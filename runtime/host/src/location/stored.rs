//! The jobs of sessions that are not open.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::Location;
use crate::base::{Error, ErrorCode, SessionId, shorten};
use crate::data::{JobState, JobStatus, StopReport};
use crate::job::{Job, Leftovers, Output};
use crate::session::{Lineage, Origin, Session, SessionOptions};
use crate::store::{JobFilter, JobQuery, JobRecord, Write};

impl Location {
    /// Brings the record of this location's abandoned jobs up to date, without running a turn.
    ///
    /// A job whose host is gone becomes `lost`; a detached one that has ended gets its true exit.
    /// Their notices wait for their sessions to be resumed. Returns the detached jobs that still run.
    pub async fn settle_abandoned_jobs(&self) -> Result<Vec<JobStatus>, Error> {
        self.settle_sessions_of(&self.running_jobs().await?).await
    }

    /// Kills what is left of this location's jobs whose host has died, and returns the jobs that
    /// are now `lost`. Whatever could not be killed is listed in their `survivors`.
    ///
    /// Unlike [`settle_abandoned_jobs`](Self::settle_abandoned_jobs), it does not open sessions
    /// whose jobs can all be recovered, so every host can call it when it starts.
    pub async fn settle_dead_jobs(&self) -> Result<Vec<JobStatus>, Error> {
        let (env, mut candidates) = (self.env(), self.running_jobs().await?);
        candidates.retain(|job| !job.recoverable);
        self.settle_sessions_of(&candidates).await?;
        let mut ended = Vec::new();
        for job in candidates {
            let now = env.retry_briefly(|| env.store.job(&job.status.job)).await?;
            ended.extend(now.map(|job| job.status).filter(|status| status.state == JobState::Lost));
        }
        Ok(ended)
    }

    async fn running_jobs(&self) -> Result<Vec<JobRecord>, Error> {
        let (env, running) = (self.env(), JobQuery::new(JobFilter::Running));
        env.retry_briefly(|| env.store.jobs(&running)).await
    }

    async fn settle_sessions_of(&self, jobs: &[JobRecord]) -> Result<Vec<JobStatus>, Error> {
        let mut alive = Vec::new();
        for id in jobs.iter().map(|job| &job.session).collect::<BTreeSet<_>>() {
            alive.extend(self.settle_session(id).await?);
        }
        Ok(alive)
    }

    /// Like [`settle_abandoned_jobs`](Self::settle_abandoned_jobs), for one of its sessions.
    pub async fn settle_session(&self, id: &SessionId) -> Result<Vec<JobStatus>, Error> {
        let env = self.env();
        let record = env.retry_briefly(|| env.store.session(id)).await?;
        match record.filter(|record| record.owner.is_none() && record.cwd == self.cwd()) {
            Some(record) => self.settle(self.lineage(id, record.parent).await?).await,
            None => Ok(Vec::new()),
        }
    }

    /// Any session's job: the live one if it runs here, or else as it is stored, to be read only.
    pub async fn job(&self, id: &str) -> Result<Job, Error> {
        let (env, key) = (self.env(), id.trim().into());
        let unknown =
            || Error::new(ErrorCode::UnknownJob, format!("there is no job {:?}", shorten(id, 64)));
        let record = env.retry_briefly(|| env.store.job(&key)).await?.ok_or_else(unknown)?;
        match self.session(&record.session) {
            Some(session) => session.job(id).await,
            None => Ok(self.stored_job(record).await),
        }
    }

    /// Stops a job whose session no host has open, without running a turn. Its notice waits for a
    /// resume. If the session is open, this is refused as [`Busy`](ErrorCode::Busy).
    ///
    /// For a subagent, or another job that only a resume can reach, the stop is recorded for then,
    /// and is [incomplete](crate::StopOutcome::Incomplete) for now.
    pub async fn stop_stored_job(&self, id: &str, grace: Duration) -> Result<StopReport, Error> {
        let (env, owner) = (self.env(), self.job(id).await?.session());
        let stored = env.retry_briefly(|| env.store.session(&owner)).await?;
        let stored = stored
            .filter(|it| it.cwd == self.cwd())
            .ok_or_else(|| Error::unknown_session(&owner))?;
        let stop = async |session: &Session| {
            let job = session.job(id).await?;
            let is_followed = session.live_jobs().iter().any(|live| live.id() == job.id());
            if !is_followed && !job.state().has_ended() {
                let intent = Write::PutJob(JobRecord { stopping: true, ..job.record() }.into());
                let front = env.front_of(&session.core().lane).await?;
                env.commit_or_refuse(front, vec![intent], Vec::new()).await?;
            }
            Ok(job.stop(grace).await)
        };
        let lineage = self.lineage(&owner, stored.parent).await?;
        let _turn = self.turn_to_open(&owner).await?;
        let session = self.inspect(lineage).await?;
        let report = stop(&session).await;
        close(&session).await.and(report)
    }

    async fn settle(&self, session: Lineage) -> Result<Vec<JobStatus>, Error> {
        let _turn = self.turn_to_open(&session.id).await?;
        let session = match self.inspect(session).await {
            Err(error) if error.code() == ErrorCode::Busy => return Ok(Vec::new()),
            session => session?,
        };
        let jobs = session.live_jobs();
        let mut alive = futures::future::join_all(jobs.iter().map(Job::status_async)).await;
        alive.retain(|status| !status.state.has_ended());
        close(&session).await.map(|()| alive)
    }

    async fn inspect(&self, session: Lineage) -> Result<Session, Error> {
        let origin = Origin::Inspected(session);
        Session::open(self, &self.0.sessions_scope, origin, SessionOptions::new()).await
    }

    pub(crate) async fn stored_job(&self, record: JobRecord) -> Job {
        let output = self.stored_output(&record).await;
        let leftovers = self.leftovers(&record).await;
        let job = Job::stored(record, self.env(), output);
        if let Some(leftovers) = leftovers {
            leftovers.attach_to(&job);
        }
        job
    }

    /// What an ended job has left running, unless another host looks after that.
    async fn leftovers(&self, record: &JobRecord) -> Option<Leftovers> {
        let (env, status) = (self.env(), &record.status);
        if !status.state.has_ended() || status.live_processes == 0 {
            return None;
        }
        let session = env.retry_briefly(|| env.store.session(&record.session)).await.ok()??;
        if !status.detached && session.owner.is_some_and(|owner| owner != env.id) {
            return None;
        }
        let runner = self.runner(record.runner.as_deref()?).await?;
        let dir = env.files.path(&status.job)?;
        let parent = &self.0.sessions_scope;
        let scope = parent.child(format!("leftovers of {}", status.job)).close_on_drop();
        let find = async |_| runner.leftovers(record, &dir, &scope).await;
        let work = parent.timeout(env.deadlines.activation, find).await.ok()??;
        Some(Leftovers::new(work, scope))
    }

    pub(crate) async fn stored_output(&self, record: &JobRecord) -> Option<Arc<dyn Output>> {
        let runner = self.runner(record.runner.as_deref()?).await?;
        let dir = self.env().files.path(&record.status.job)?;
        let open = async |_| runner.output(record, &dir).await;
        self.0.sessions_scope.timeout(self.env().deadlines.hook, open).await.ok()?
    }
}

async fn close(session: &Session) -> Result<(), Error> {
    session.close().await.map_err(|error| Error::new(ErrorCode::Failed, error))
}
