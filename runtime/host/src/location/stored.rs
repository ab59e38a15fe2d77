//! The jobs of sessions that are not open.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Location;
use crate::base::{Error, ErrorCode, SessionId, shorten};
use crate::data::JobStatus;
use crate::job::{Job, Output};
use crate::session::{Lineage, Origin, Session, SessionOptions};
use crate::store::{JobFilter, JobQuery, JobRecord};

impl Location {
    /// Brings the record of this location's abandoned jobs up to date, without running a turn.
    ///
    /// A job whose host is gone becomes `lost`; a detached one that has ended gets its true exit.
    /// Their notices wait for their sessions to be resumed. Returns the detached jobs that still run.
    pub async fn settle_abandoned_jobs(&self) -> Result<Vec<JobStatus>, Error> {
        let mut alive = Vec::new();
        let (env, running) = (self.env(), JobQuery::new(JobFilter::Running));
        let jobs = env.retry_briefly(|| env.store.jobs(&running)).await?;
        for id in jobs.into_iter().map(|job| job.session).collect::<BTreeSet<_>>() {
            alive.extend(self.settle_session(&id).await?);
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

    async fn settle(&self, session: Lineage) -> Result<Vec<JobStatus>, Error> {
        let _turn = self.turn_to_open(&session.id).await?;
        match Session::open(
            self,
            &self.0.sessions_scope,
            Origin::Inspected(session),
            SessionOptions::new(),
        )
        .await
        {
            Ok(session) => {
                let jobs = session.live_jobs();
                let mut alive = futures::future::join_all(jobs.iter().map(Job::look)).await;
                alive.retain(|status| !status.state.has_ended());
                session.close().await.map_err(|error| Error::new(ErrorCode::Failed, error))?;
                Ok(alive)
            }
            Err(error) if error.code() == ErrorCode::Busy => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    pub(crate) async fn stored_job(&self, record: JobRecord) -> Job {
        let output = self.stored_output(&record).await;
        Job::stored(record, self.env(), output)
    }

    pub(crate) async fn stored_output(&self, record: &JobRecord) -> Option<Arc<dyn Output>> {
        let runner = self.runner(record.runner.as_deref()?).await?;
        let dir = self.env().files.path(&record.status.job)?;
        let open = async |_| runner.output(record, &dir).await;
        self.0.sessions_scope.timeout(self.env().deadlines.hook, open).await.ok()?
    }
}
