//! One observer per job, in the host's services scope, where no rebuild can reach it.
//! It is the only code that ends a job (invariant 5), and it never awaits a session.

mod conclude;
mod follow;
mod launch;
mod orphans;

use std::sync::Arc;

use scopetree::Scope;
use tracing::Span;

pub(crate) use self::orphans::Heir;
use crate::base::{Deadlines, Error};
use crate::driver::{SessionCore, trace};
use crate::env::Env;
use crate::job::{Ending, GuardedWork, Job, Stop, Verdict, Work};

pub(crate) struct Observer {
    core: Arc<SessionCore>,
    job: Job,
    /// The job's own scope, under its session.
    scope: Scope,
    /// A child of the activation that the job is to be stopped with.
    plugin_guard: Option<Scope>,
    heir: Option<Box<dyn Heir>>,
    span: Span,
}

/// Everything that goes into a job's last record.
struct Conclusion {
    ending: Ending,
    starts_turn: bool,
}

impl Conclusion {
    fn new(ending: Ending, starts_turn: bool) -> Self {
        Self { ending, starts_turn }
    }
}

impl Observer {
    pub(crate) fn new(
        core: &Arc<SessionCore>,
        job: &Job,
        activation: Option<&Scope>,
        heir: Option<Box<dyn Heir>>,
        starter: Option<&Span>,
    ) -> Self {
        let scope = core.jobs_scope.child(["job ", job.id()].concat());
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
        let span = core.trace.job_span(job, starter);
        Self { core: core.clone(), job: job.clone(), scope, plugin_guard, heir, span }
    }

    pub(crate) fn job(&self) -> &Job {
        &self.job
    }

    pub(crate) fn scope(&self) -> &Scope {
        &self.scope
    }

    fn env(&self) -> &Arc<Env> {
        &self.core.env
    }

    /// Takes over a job that an earlier host started.
    pub(crate) fn resume(self, work: Arc<dyn Work>) {
        let work = GuardedWork::shared(self.job.id(), work);
        self.adopt(&work);
        self.fork(async move |this, scope| this.observe(&scope, work).await);
    }

    /// Stores the end of a job that an earlier host started. Its notice starts no turn.
    pub(crate) async fn conclude_recovered(self, ending: Ending) -> Result<(), Error> {
        let job = self.job.clone();
        job.decide(Verdict::Natural);
        self.fork(async move |this, scope| {
            this.conclude(&scope, Conclusion::new(ending, false), true).await
        });
        job.end_stored().await
    }

    fn fork<F, Fut>(self, body: F)
    where
        F: FnOnce(Self, Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let (core, _entered) = (self.core.clone(), self.span.clone().entered());
        let name = ["observer ", self.job.id()].concat();
        core.env.observers.fork(name, move |scope| body(self, scope));
    }

    fn adopt(&self, work: &Arc<GuardedWork>) {
        self.job.set_output(work.output());
        self.job.set_work(work.clone(), self.scope.clone());
    }

    async fn observe(&self, scope: &Scope, work: Arc<GuardedWork>) -> anyhow::Result<()> {
        if let Some(conclusion) = self.follow(&work).await {
            // Before the ending is stored, since a closing session waits only for that.
            if matches!(self.job.verdict().await, Verdict::Natural) {
                self.stop_leftovers_on_close(&work);
            }
            self.conclude(scope, conclusion, !work.is_future()).await?;
            if let Some(plugin_guard) = &self.plugin_guard {
                plugin_guard.request_close();
            }
            tokio::select! {
                biased;
                () = work.drained() => {}
                () = self.scope.closed() => {}
            }
        } else if self.env().suspension.has_begun() && self.job.forget_recoveries() {
            Box::pin(self.job.store_running(self.env(), self.env().store_wait())).await;
        }
        self.close_scope().await;
        Ok(())
    }

    /// What work has left outside the job's scope must not outlive it either.
    fn stop_leftovers_on_close(&self, work: &Arc<GuardedWork>) {
        // A detached job may leave things behind, but not run on after it is reported as failed.
        if work.is_future() || self.job.is_detached() && !work.wait_has_panicked() {
            return;
        }
        let (work, job) = (work.clone(), self.job.id().clone());
        let Deadlines { grace, stop, .. } = self.env().deadlines;
        let _ = self.scope.defer(async move |_| {
            if work.may_have_leftovers() {
                let left = work.stop_within(grace, stop).await.join(", ");
                if !left.is_empty() {
                    tracing::warn!(%job, "not all that the job has left could be stopped: {left}");
                }
            }
            Ok(())
        });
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
        trace::job_ended(&self.span, self.job.state());
        drop(self.job.let_go());
        self.scope.request_close();
        if let Some(plugin_guard) = &self.plugin_guard {
            plugin_guard.request_close();
        }
    }
}
