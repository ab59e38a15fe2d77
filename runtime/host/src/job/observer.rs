//! One observer a job, in the host's services scope, where no rebuild can reach it.
//! It is the only code that ends a job, and it never awaits a session.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{FusedFuture, FutureExt};
use scopetree::Scope;
use tokio::sync::oneshot;

use super::{Ending, Job, JobContext, Output, Stop, Verdict, Work};
use crate::base::{Error, deadline_in, millis, shorten, sleep_until};
use crate::data::JobState;
use crate::host::Shared;
use crate::session::Session;
use crate::store::{JobRecord, Write};

const TAIL_BYTES: usize = 4 << 10;
const ANSWER_BYTES: usize = 1 << 20;

pub(crate) struct Observer {
    session: Session,
    job: Job,
    /// The job's own scope, under its session.
    scope: Scope,
    /// A child of the activation that the job is to be stopped with.
    tie: Option<Scope>,
}

/// Everything that goes into a job's last record.
struct Conclusion {
    ending: Ending,
    survivors: Vec<String>,
    wakes: bool,
}

impl Observer {
    pub(crate) fn new(session: &Session, job: &Job, activation: Option<&Scope>) -> Self {
        let scope = session.jobs_scope().child(format!("job {}", job.id()));
        let tie = activation.map(|activation| {
            let tie = activation.child(format!("stops {}", job.id()));
            let stop =
                Stop::announced(session.host().deadlines.grace, Some("its plugin was closed"));
            let job = job.clone();
            // On an activation that is already closing this runs at once, which is right too.
            let _ = tie.defer(async move |_| {
                job.request_stop(stop);
                job.ended().await;
                Ok(())
            });
            tie
        });
        Self { session: session.clone(), job: job.clone(), scope, tie }
    }

    fn host(&self) -> &Shared {
        self.session.host()
    }

    pub(crate) fn context(&self) -> JobContext {
        let (id, scope) = (self.job.id().clone(), self.scope.clone());
        JobContext { id, scope, session: self.session.clone() }
    }

    /// Stores the job, launches it and observes it, whether or not the caller still waits.
    pub(crate) async fn launch<F, Fut, W>(self, launch: F) -> Result<(), Error>
    where
        F: FnOnce(JobContext) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<W>> + Send + 'static,
        W: Work,
    {
        let (started, on_started) = oneshot::channel();
        self.fork(async move |this, scope| {
            let context = this.context();
            let launch = async move |_| Ok(Arc::new(launch(context).await?) as Arc<dyn Work>);
            match this.store_and_launch(launch).await {
                Ok(work) => {
                    this.adopt(&work);
                    let _ = started.send(Ok(()));
                    this.observe(&scope, work).await
                }
                Err(error) => {
                    let conclusion = this.failed_launch(&error);
                    let result =
                        this.conclude_launch(&scope, conclusion, started.is_closed()).await;
                    drop(this);
                    let _ = started.send(Err(error));
                    result
                }
            }
        });
        on_started.await.unwrap_or_else(|_| Err(Error::closed("the host")))
    }

    /// Takes over a job that an earlier host started.
    pub(crate) fn resume(self, work: Arc<dyn Work>) {
        self.adopt(&work);
        self.fork(async move |this, scope| this.observe(&scope, work).await);
    }

    /// Stores the end of a job that an earlier host started. Its notice starts no turn.
    pub(crate) async fn conclude_recovered(self, ending: Ending) {
        let job = self.job.clone();
        job.decide(Verdict::Natural);
        self.fork(async move |this, scope| {
            this.conclude(&scope, Conclusion { ending, survivors: Vec::new(), wakes: false }).await
        });
        job.ended().await;
    }

    fn fork<F, Fut>(self, body: F)
    where
        F: FnOnce(Self, Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let (observers, name) =
            (self.host().observers.clone(), format!("observer {}", self.job.id()));
        observers.fork(name, move |scope| body(self, scope));
    }

    async fn store_and_launch<F, Fut>(&self, launch: F) -> Result<Arc<dyn Work>, Error>
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<Arc<dyn Work>>> + Send + 'static,
    {
        self.host().commit_or_refuse(&[Write::PutJob(self.job.record().into())]).await?;
        let mut launched = pin!(self.scope.fork("launch", launch).join());
        // A launch is left to finish, so that a stop meets real work; but not for ever.
        let overdue = async {
            self.verdict().await;
            tokio::time::sleep(self.host().deadlines.grace).await;
            self.scope.request_close();
        };
        tokio::select! {
            biased;
            work = &mut launched => Ok(work?),
            () = overdue => Ok(launched.await?),
        }
    }

    fn failed_launch(&self, error: &Error) -> Conclusion {
        let mut ending = Ending::failed(error.to_string());
        if self.job.decide(Verdict::Natural) {
            return Conclusion { ending, survivors: Vec::new(), wakes: true };
        }
        ending.state = JobState::Stopped;
        Conclusion { ending, survivors: Vec::new(), wakes: false }
    }

    /// A caller who gets the error needs no notice, and the job is forgotten.
    async fn conclude_launch(
        &self,
        scope: &Scope,
        end: Conclusion,
        unheard: bool,
    ) -> anyhow::Result<()> {
        self.close_scope().await;
        if unheard {
            return self.conclude(scope, end).await;
        }
        // Someone may have found it among the live jobs meanwhile.
        self.job.0.state.update(|state| {
            let status = &mut state.record.status;
            (status.state, status.reason) = (end.ending.state, end.ending.reason);
        });
        self.host().files.remove(self.job.id());
        // If the store is what failed, this fails too, and at worst the job turns up as lost.
        let _ = self.host().store.commit(&[Write::RemoveJob(self.job.id().clone())]).await;
        Ok(())
    }

    fn adopt(&self, work: &Arc<dyn Work>) {
        let (work, output) = (Some(work.clone()), work.output());
        self.job.0.state.update(|state| {
            (state.work, state.output, state.scope) = (work, output, Some(self.scope.clone()));
            state.stop_deadline = self.host().deadlines.stop;
        });
    }

    async fn verdict(&self) -> Verdict {
        let decided = |verdict: &Verdict| !matches!(verdict, Verdict::Open);
        self.job.0.state.find(|state| Some(state.verdict.clone()).filter(decided)).await
    }

    async fn observe(&self, scope: &Scope, work: Arc<dyn Work>) -> anyhow::Result<()> {
        let Some(conclusion) = self.follow(scope, &*work).await else {
            self.close_scope().await;
            return Ok(());
        };
        self.conclude(scope, conclusion).await?;
        if let Some(tie) = &self.tie {
            tie.request_close();
        }
        tokio::select! {
            biased;
            _ = scope.scoped("leftovers", async |_| { work.drained().await; Ok(()) }) => {}
            () = self.scope.closed() => {}
        }
        self.close_scope().await;
        Ok(())
    }

    /// Waits for the verdict and carries it out. `None` means that the job is left running.
    async fn follow(&self, scope: &Scope, work: &dyn Work) -> Option<Conclusion> {
        let wait = scope.scoped("wait", async |_| Ok(work.wait().await));
        let mut wait =
            pin!(wait.map(|end| end.unwrap_or_else(|c| Ending::failed(c.summary()))).fuse());
        let mut natural = None;
        let left =
            self.job.record().timeout_ms.map(|limit| limit.saturating_sub(self.job.age_ms()));
        tokio::select! {
            biased;
            ending = &mut wait => {
                natural = Some(ending);
                self.job.decide(Verdict::Natural);
            }
            _ = self.verdict() => {}
            () = sleep_until(left.map(Duration::from_millis).and_then(deadline_in)) => {
                let stop = Stop::announced(self.host().deadlines.grace, None);
                self.job.request_stop(Stop { state: JobState::TimedOut, ..stop });
            }
        }
        match self.verdict().await {
            Verdict::Stop(stop) => Some(self.stop(scope, work, stop, wait, natural).await),
            _ => natural.map(|ending| Conclusion { ending, survivors: Vec::new(), wakes: true }),
        }
    }

    async fn stop(
        &self,
        scope: &Scope,
        work: &dyn Work,
        stop: Stop,
        mut wait: impl FusedFuture<Output = Ending> + Unpin,
        mut natural: Option<Ending>,
    ) -> Conclusion {
        self.store_intent().await;
        let limit = stop.grace.saturating_add(self.host().deadlines.stop);
        let mut overdue = pin!(sleep_until(deadline_in(limit)));
        let mut stopping =
            pin!(scope.scoped("stop", async |_| Ok(self.stop_work(work, stop.grace).await)));
        let mut survivors: Option<Vec<String>> = None;
        while survivors.as_ref().is_none_or(|left| left.is_empty() && natural.is_none()) {
            tokio::select! {
                biased;
                ending = &mut wait, if natural.is_none() => natural = Some(ending),
                left = &mut stopping, if survivors.is_none() => {
                    survivors = Some(left.unwrap_or_else(|cause| vec![cause.summary()]));
                }
                () = &mut overdue => {
                    survivors.get_or_insert_with(|| vec![format!("{} (no end in {limit:?})", self.scope.path())]);
                    break;
                }
            }
        }
        let (mut ending, survivors) =
            (natural.unwrap_or(Ending::new(stop.state)), survivors.unwrap_or_default());
        if survivors.is_empty() {
            ending.state = stop.state;
            ending.reason = stop.reason.map(str::to_owned).or(ending.reason);
        } else {
            ending.state = JobState::Failed;
            ending.reason = Some(format!("it could not be stopped: {}", survivors.join(", ")));
        }
        Conclusion { ending, survivors, wakes: stop.wakes }
    }

    /// Asks again whenever a later stop has a shorter grace.
    async fn stop_work(&self, work: &dyn Work, mut grace: Duration) -> Vec<String> {
        loop {
            let hurried = self.grace_below(grace);
            grace = tokio::select! {
                biased;
                survivors = work.stop(grace) => return survivors,
                shorter = hurried => shorter,
            };
        }
    }

    async fn grace_below(&self, grace: Duration) -> Duration {
        let shorter = move |state: &super::State| match &state.verdict {
            Verdict::Stop(stop) if stop.grace < grace => Some(stop.grace),
            _ => None,
        };
        self.job.0.state.find(shorter).await
    }

    /// Lets the next host finish the stop if this one dies. A failing store must not delay it.
    async fn store_intent(&self) {
        let record = self.job.record();
        if record.recoverable {
            let write = [Write::PutJob(JobRecord { stopping: true, ..record }.into())];
            let _ = tokio::time::timeout(Duration::from_secs(1), self.host().store.commit(&write))
                .await;
        }
    }

    /// Stores the ending, which is its notice too, and only then lets anyone see it.
    async fn conclude(&self, scope: &Scope, conclusion: Conclusion) -> anyhow::Result<()> {
        let Conclusion { ending, survivors, wakes } = conclusion;
        let mut record = self.job.record();
        if let Ok(status) = scope.scoped("status", async |_| Ok(self.job.status())).await {
            record.status = status;
        }
        let status = &mut record.status;
        (status.state, status.survivors) = (ending.state, survivors);
        status.reason = ending.reason.map(|reason| shorten(&reason, TAIL_BYTES).into_owned());
        status.exit_code = ending.exit_code.or(status.exit_code);
        status.signal = ending.signal.or(status.signal);
        status.leader_exited = status.exit_code.or(status.signal).is_some();
        status.duration_ms = ending.duration.map_or_else(|| self.job.age_ms(), millis);
        record.text = match ending.text {
            Some(text) => shorten(&text, ANSWER_BYTES).into_owned(),
            None => self.tail(scope).await,
        };
        record.file_bytes = self.host().files.size(self.job.id());
        let mut writes = super::recovery::orphans_of(self.host(), &record).await;
        writes.push(Write::PutJob(record.clone().into()));
        self.host().commit_surely(&writes).await?;
        self.session.job_ended(&self.job, wakes, || {
            self.job.0.state.update(|state| (state.record, state.observed) = (record, false));
        });
        Ok(())
    }

    async fn tail(&self, scope: &Scope) -> String {
        let Some(output) = self.job.0.state.read(|state| state.output.clone()) else {
            return String::new();
        };
        match scope
            .timeout(self.host().deadlines.stop, async |_| output.tail(0, TAIL_BYTES).await)
            .await
        {
            Ok(chunk) => shorten(&chunk.text, ANSWER_BYTES).into_owned(),
            Err(cause) => format!("[the output cannot be read: {}]", cause.summary()),
        }
    }

    async fn close_scope(&self) {
        if let Err(error) = self.scope.close_within(self.host().deadlines.stop).await {
            tracing::warn!(job = %self.job.id(), "the job's cleanup did not finish well: {error}");
        }
    }

    pub(crate) fn set_output(&self, output: Option<Arc<dyn Output>>) {
        self.job.0.state.update(|state| state.output = output);
    }
}

/// However the observer ends, nobody is left waiting for it.
impl Drop for Observer {
    fn drop(&mut self) {
        self.job.decide(Verdict::Natural);
        self.session.job_gone(&self.job);
        let work = self.job.0.state.update(|state| {
            state.observed = false;
            state.work.take()
        });
        drop(work);
        self.scope.request_close();
        if let Some(tie) = &self.tie {
            tie.request_close();
        }
    }
}
