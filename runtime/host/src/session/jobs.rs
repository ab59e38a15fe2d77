//! A session's jobs: starting them, finding them, and hearing of their ends.

use scopetree::Scope;

use super::{JobContext, Session};
use crate::base::{Error, ErrorCode, JobId, shorten};
use crate::data::JobStatus;
use crate::driver::{Heir, Observer};
use crate::job::{Ending, FutureWork, Job, JobSpec, Work};
use crate::state::State;
use crate::store::{JobFilter, JobQuery, JobRecord};
use crate::tool::ToolCall;

/// Finished jobs that a listing shows, beside all that run.
const LISTED_JOBS: usize = 500;

impl Session {
    /// Runs a future as a job. The text or the error that it returns becomes the job's notice.
    ///
    /// Stopping the job drops the future and runs its scope's finalizers. The job starts even if
    /// this future is dropped.
    pub async fn start_job<F, Fut>(&self, spec: JobSpec, body: F) -> Result<Job, Error>
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<String>> + Send + 'static,
    {
        self.launch_future(spec, None, body).await
    }

    /// Stores a job, and then has `launch` start its [`Work`].
    ///
    /// If `launch` fails, so does this, and there is no job. A launch that outlasts the job's
    /// timeout gives a job that has `timed_out`. The job starts although this future is dropped.
    pub async fn start_work<F, Fut, W>(&self, spec: JobSpec, launch: F) -> Result<Job, Error>
    where
        F: FnOnce(JobContext) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<W>> + Send + 'static,
        W: Work,
    {
        self.launch(spec, None, launch).await
    }

    /// One of this session's jobs, running or finished.
    pub async fn job(&self, id: &str) -> Result<Job, Error> {
        let id = JobId::from(id.trim());
        if let Some(job) = self.state().read(|state| state.job(&id)) {
            return Ok(job);
        }
        let record = self.env().retry_briefly(|| self.env().store.job(&id)).await?;
        let Some(record) = record.filter(|record| record.session == *self.id()) else {
            let message = format!("this session has no job {:?}", shorten(id.as_str(), 64));
            return Err(Error::new(ErrorCode::UnknownJob, message));
        };
        let job = self.location().stored_job(record).await;
        let _evicted = self.state().update(|state| state.remember(job.clone()));
        Ok(job)
    }

    /// The session's running jobs and its latest 500, oldest first. Listing a finished job does not
    /// count as delivering its notice.
    pub async fn jobs(&self) -> Result<Vec<JobStatus>, Error> {
        Ok(self.job_records().await?.into_iter().map(|record| record.status).collect())
    }

    /// The records of the same [jobs](Self::jobs), each with its present status.
    pub async fn job_records(&self) -> Result<Vec<JobRecord>, Error> {
        let query = JobQuery::new(JobFilter::All).session(self.id()).newest(LISTED_JOBS);
        let mut live = self.live_jobs();
        let records = self.env().retry_briefly(|| self.env().store.jobs(&query)).await?;
        live.retain(|job| records.iter().all(|record| record.status.job != *job.id()));
        let present = |job: Job| async move {
            JobRecord { status: job.status_async().await, ..job.record() }
        };
        let mut listed = Vec::new();
        for job in live {
            listed.push(present(job).await);
        }
        for record in records {
            listed.push(match self.state().read(|state| state.job(&record.status.job)) {
                Some(job) => present(job).await,
                None if record.status.live_processes > 0 => {
                    present(self.location().stored_job(record).await).await
                }
                None => record,
            });
        }
        Ok(listed)
    }

    /// The jobs that are running, or that have ended but left processes behind.
    pub fn live_jobs(&self) -> Vec<Job> {
        self.state().read(State::live_jobs)
    }

    /// Turns a running task into a service, so that it holds no query. Another session's job is
    /// left as it is.
    pub async fn make_service(&self, job: &Job) {
        if job.session() != *self.id() {
            return;
        }
        self.state().update(|state| state.make_service(job));
        // Only a listing from elsewhere, or the next host, reads this before the ending replaces it.
        job.store_running(self.env(), self.env().store_wait()).await;
    }

    pub(super) fn observer(
        &self,
        job: &Job,
        stop_with: Option<&Scope>,
        call: Option<&ToolCall>,
    ) -> Observer {
        let heir = job.is_subagent().then(|| Box::new(self.clone()) as Box<dyn Heir>);
        let starter = call.and_then(ToolCall::span).or_else(|| self.core().trace.current());
        Observer::new(self.core(), job, stop_with, heir, starter.as_ref())
    }

    pub(crate) fn launch_future<F, Fut>(
        &self,
        spec: JobSpec,
        call: Option<&ToolCall>,
        body: F,
    ) -> impl Future<Output = Result<Job, Error>>
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<String>> + Send + 'static,
    {
        let body = async move |scope| Ok(Ending::completed(body(scope).await?));
        self.launch(spec, call, async move |job: JobContext| {
            Ok(FutureWork::start(job.scope(), body))
        })
    }

    pub(crate) async fn launch<F, Fut, W>(
        &self,
        spec: JobSpec,
        call: Option<&ToolCall>,
        launch: F,
    ) -> Result<Job, Error>
    where
        F: FnOnce(JobContext) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<W>> + Send + 'static,
        W: Work,
    {
        let job = self.new_job(&spec)?;
        if self.options().stored_with_first_job {
            Box::pin(self.store_once()).await?;
        }
        self.state().update(|state| state.admit_job(&job))?;
        if let Some(call) = call {
            call.watch(&job, false, spec.foreground);
        }
        let observer = self.observer(&job, spec.stop_with.as_ref(), call);
        let context = JobContext::new(self, &observer);
        observer.launch(|| launch(context)).await?;
        Ok(job)
    }

    fn new_job(&self, spec: &JobSpec) -> Result<Job, Error> {
        let record = spec.record(self.id(), self.env().clock.now_ms());
        if record.recoverable && record.runner.is_none() {
            return Err(Error::invalid("a detached or recoverable job needs a runner"));
        }
        if record.status.detached && self.env().files.is_temporary() {
            let message = "a detached job needs a host with a state directory, or no later host could find it";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        Ok(Job::observed(record, self.env()))
    }
}
