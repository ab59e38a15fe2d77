//! One observer per job, in the host's services scope, where no rebuild can reach it.
//! It is the only code that ends a job (invariant 5), and it never awaits a session.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{FusedFuture, FutureExt};
use scopetree::Scope;
use tokio::sync::oneshot;

use super::orphans::orphans_of;

use super::SessionCore;
use crate::base::{Error, JobId, deadline_in, millis, shorten, sleep_until};
use crate::data::JobState;
use crate::env::Env;
use crate::job::{Ending, Job, Stop, Verdict, Work};
use crate::store::{JobRecord, Write};

const TAIL_BYTES: usize = 4 << 10;
const ANSWER_BYTES: usize = 1 << 20;

pub(crate) struct Observer {
    core: Arc<SessionCore>,
    job: Job,
    /// The job's own scope, under its session.
    scope: Scope,
    /// A child of the activation that the job is to be stopped with.
    plugin_guard: Option<Scope>,
    /// How the jobs ended that a dead host left under this one.
    orphan_endings: HashMap<JobId, Ending>,
}

/// Everything that goes into a job's last record.
struct Conclusion {
    ending: Ending,
    survivors: Vec<String>,
    starts_turn: bool,
}

impl Observer {
    pub(crate) fn new(core: &Arc<SessionCore>, job: &Job, activation: Option<&Scope>) -> Self {
        let scope = core.jobs_scope.child(format!("job {}", job.id()));
        let plugin_guard = activation.map(|activation| {
            let plugin_guard = activation.child(format!("stops {}", job.id()));
            let stop = Stop::new(core.env.deadlines.grace, Some("its plugin was closed"));
            let job = job.clone();
            // On an activation that is already closing this runs at once, which is right too.
            let _ = plugin_guard.defer(async move |_| {
                job.request_stop(stop);
                job.ended().await;
                Ok(())
            });
            plugin_guard
        });
        Self {
            core: core.clone(),
            job: job.clone(),
            scope,
            plugin_guard,
            orphan_endings: HashMap::new(),
        }
    }

    pub(crate) fn job(&self) -> &Job {
        &self.job
    }

    pub(crate) fn scope(&self) -> &Scope {
        &self.scope
    }

    fn env(&self) -> &Env {
        &self.core.env
    }

    /// Stores the job, launches it and observes it, whether or not the caller still waits.
    pub(crate) async fn launch<F, Fut, W>(self, launch: F) -> Result<(), Error>
    where
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<W>> + Send + 'static,
        W: Work,
    {
        let (started, on_started) = oneshot::channel();
        self.fork(async move |this, scope| {
            let launch = async move |_| Ok(Arc::new(launch().await?) as Arc<dyn Work>);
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

    pub(crate) fn set_orphan_endings(&mut self, endings: HashMap<JobId, Ending>) {
        self.orphan_endings = endings;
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
            this.conclude(&scope, Conclusion { ending, survivors: Vec::new(), starts_turn: false })
                .await
        });
        job.ended().await;
    }

    fn fork<F, Fut>(self, body: F)
    where
        F: FnOnce(Self, Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let (observers, name) =
            (self.env().observers.clone(), format!("observer {}", self.job.id()));
        observers.fork(name, move |scope| body(self, scope));
    }

    async fn store_and_launch<F, Fut>(&self, launch: F) -> Result<Arc<dyn Work>, Error>
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<Arc<dyn Work>>> + Send + 'static,
    {
        self.env().commit_or_refuse(&[Write::PutJob(self.job.record().into())]).await?;
        let mut launched = pin!(self.scope.fork("launch", launch).join());
        // A launch is left to finish, so that a stop meets real work; but not for ever.
        let overdue = async {
            self.job.verdict().await;
            tokio::time::sleep(self.env().deadlines.grace).await;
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
            return Conclusion { ending, survivors: Vec::new(), starts_turn: true };
        }
        ending.state = JobState::Stopped;
        Conclusion { ending, survivors: Vec::new(), starts_turn: false }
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
        self.job.mark_not_launched(end.ending);
        self.env().files.remove(self.job.id());
        // If the store is what failed, this fails too, and at worst the job turns up as lost.
        let _ = self.env().store.commit(&[Write::RemoveJob(self.job.id().clone())]).await;
        Ok(())
    }

    fn adopt(&self, work: &Arc<dyn Work>) {
        self.job.set_output(work.output());
        self.job.set_work(work.clone(), self.scope.clone(), self.env().deadlines.stop);
    }

    async fn observe(&self, scope: &Scope, work: Arc<dyn Work>) -> anyhow::Result<()> {
        let Some(conclusion) = self.follow(scope, &*work).await else {
            self.close_scope().await;
            return Ok(());
        };
        self.conclude(scope, conclusion).await?;
        if let Some(plugin_guard) = &self.plugin_guard {
            plugin_guard.request_close();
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
            _ = self.job.verdict() => {}
            () = sleep_until(left.map(Duration::from_millis).and_then(deadline_in)) => {
                let stop = Stop::new(self.env().deadlines.grace, None);
                self.job.request_stop(Stop { state: JobState::TimedOut, ..stop });
            }
        }
        match self.job.verdict().await {
            Verdict::Stop(stop) => Some(self.stop(scope, work, stop, wait, natural).await),
            _ => natural.map(|ending| Conclusion {
                ending,
                survivors: Vec::new(),
                starts_turn: true,
            }),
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
        let limit = stop.grace.saturating_add(self.env().deadlines.stop);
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
        Conclusion { ending, survivors, starts_turn: stop.starts_turn }
    }

    /// Asks again whenever a later stop has a shorter grace.
    async fn stop_work(&self, work: &dyn Work, mut grace: Duration) -> Vec<String> {
        loop {
            let hurried = self.job.grace_below(grace);
            grace = tokio::select! {
                biased;
                survivors = work.stop(grace) => return survivors,
                shorter = hurried => shorter,
            };
        }
    }

    /// Lets the next host finish the stop if this one dies. A failing store must not delay it.
    async fn store_intent(&self) {
        let record = self.job.record();
        if record.recoverable {
            let write = [Write::PutJob(JobRecord { stopping: true, ..record }.into())];
            let _ =
                tokio::time::timeout(Duration::from_secs(1), self.env().store.commit(&write)).await;
        }
    }

    /// Stores the ending, which is its notice too, and only then lets anyone see it.
    async fn conclude(&self, scope: &Scope, conclusion: Conclusion) -> anyhow::Result<()> {
        let Conclusion { ending, survivors, starts_turn } = conclusion;
        let mut record = self.job.record();
        if let Ok(status) = scope.scoped("status", async |_| Ok(self.job.status())).await {
            record.status = status;
        }
        let status = &mut record.status;
        (status.state, status.survivors) = (ending.state, survivors);
        if status.survivors.is_empty() {
            status.survivors = ending.survivors;
        }
        status.reason = ending.reason.map(|reason| shorten(&reason, TAIL_BYTES).into_owned());
        status.exit_code = ending.exit_code.or(status.exit_code);
        status.signal = ending.signal.or(status.signal);
        status.leader_exited = status.exit_code.or(status.signal).is_some();
        status.duration_ms = ending.duration.map_or_else(|| self.job.age_ms(), millis);
        record.text = match ending.text {
            Some(text) => shorten(&text, ANSWER_BYTES).into_owned(),
            None => self.tail(scope).await,
        };
        record.file_bytes = self.env().files.size(self.job.id());
        let mut writes = orphans_of(self.env(), &record, &self.orphan_endings).await;
        writes.push(Write::PutJob(record.clone().into()));
        self.env().commit_until_stored(&writes).await?;
        let _evicted =
            self.core.state.update(|state| state.job_ended(&self.job, record, starts_turn));
        Ok(())
    }

    async fn tail(&self, scope: &Scope) -> String {
        let Some(output) = self.job.kept_output() else {
            return String::new();
        };
        match scope
            .timeout(self.env().deadlines.stop, async |_| output.tail(0, TAIL_BYTES).await)
            .await
        {
            Ok(chunk) => shorten(&chunk.text, ANSWER_BYTES).into_owned(),
            Err(cause) => format!("[the output cannot be read: {}]", cause.summary()),
        }
    }

    async fn close_scope(&self) {
        if let Err(error) = self.scope.close_within(self.env().deadlines.stop).await {
            tracing::warn!(job = %self.job.id(), "the job's cleanup did not finish well: {error}");
        }
    }
}

/// However the observer ends, nobody is left waiting for it.
impl Drop for Observer {
    fn drop(&mut self) {
        self.job.decide(Verdict::Natural);
        self.core.state.update(|state| state.job_gone(&self.job));
        drop(self.job.let_go());
        self.scope.request_close();
        if let Some(plugin_guard) = &self.plugin_guard {
            plugin_guard.request_close();
        }
    }
}
