//! Runs one job on a worker.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use futures::future::BoxFuture;
use scopetree::Scope;
use scopetree_process::{Command, Process};
use serde_json::Value;
use temporalio_common::ActivityDefinition;
use temporalio_sdk::activities::{
    ActivityContext, ActivityDefinitions, ActivityError, ActivityImplementer, ExecutableActivity,
};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Worker;
use crate::client::Client;
use crate::tail::Tail;
use crate::wire::{self, End, Report, Request};

/// Each heartbeat is a write on the server, so it carries little.
const LIVE_TAIL: usize = 16 << 10;
/// JSON can make this six times longer, which is still under Temporal's 2 MB.
const FINAL_TAIL: usize = 256 << 10;
/// The log is only ever read for its end, which gets at least three eighths of this.
const LOG_LIMIT: u64 = 16 << 20;
/// For the server to say which grace a stop has.
const ASK_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Executor {
    pub(super) worker: Worker,
    pub(super) client: Client,
    pub(super) jobs: Scope,
    /// The worker is closing, so its jobs are to be stopped.
    pub(super) halt: CancellationToken,
}

/// A job that runs.
struct Run<'a> {
    executor: &'a Executor,
    context: &'a ActivityContext,
    process: Process,
    started: Instant,
}

impl Executor {
    async fn execute(&self, context: &ActivityContext, input: Value) -> Report {
        let id = &context.info().activity_id;
        let report = self.jobs.scoped(format!("job {id}"), async |scope| {
            let request: Request = wire::decode(input).context("the request cannot be read")?;
            anyhow::ensure!(!self.halt.is_cancelled(), "it is shutting down");
            let process = self.command(id, &request).spawn(&scope).await?;
            tracing::info!(job = id, pid = process.pid(), "started");
            let run = Run { executor: self, context, process, started: Instant::now() };
            let report = tokio::select! {
                biased;
                report = run.finish(Duration::from_millis(request.limit_ms)) => report,
                never = run.beat() => never,
            };
            Ok(report)
        });
        let report = report.await.unwrap_or_else(|cause| Report {
            worker: self.worker.name.clone(),
            end: Some(End::Failed),
            reason: Some(format!("on worker {}: {}", self.worker.name, cause.summary())),
            ..Report::default()
        });
        tracing::info!(job = id, end = ?report.end, code = report.exit_code, "ended");
        report
    }

    fn command(&self, id: &str, request: &Request) -> Command {
        let Worker { name, cwd, hidden, passed, .. } = &self.worker;
        let cwd = request.cwd.as_ref().map_or_else(|| cwd.clone(), |asked| cwd.join(asked));
        let shell = hidden.iter().fold(scopetree_tools::Shell::new(), |s, name| s.hide_env(name));
        let shell = passed.iter().fold(shell, |shell, name| shell.pass_env(name));
        Command::shell(&request.command)
            .env_clear()
            .envs(shell.inherited_env())
            .envs([("SCOPETREE_JOB", id), ("SCOPETREE_WORKER", name)])
            .envs(&request.env)
            .env("PWD", &cwd)
            .current_dir(cwd)
            .output_limit(LOG_LIMIT)
    }
}

impl Run<'_> {
    /// Waits for the end, and empties the tree before it reports: no session here could own what
    /// a job leaves behind.
    async fn finish(&self, limit: Duration) -> Report {
        let name = &self.executor.worker.name;
        let (mut end, mut reason) = tokio::select! {
            biased;
            _ = self.process.wait_finished() => (End::Exited, None),
            () = self.context.cancelled() => (End::Stopped, None),
            () = self.executor.halt.cancelled() => {
                (End::Failed, Some(format!("worker {name} shut down, and stopped it")))
            }
            () = sleep(limit) => (End::TimedOut, Some(format!("it ran for its limit of {limit:?}"))),
        };
        let asked = if end == End::Stopped { self.asked_grace().await } else { None };
        if end == End::Stopped && asked.is_none() {
            reason = Some(format!("Temporal cancelled it, or was out of reach of worker {name}"));
        }
        let grace = asked.unwrap_or(Command::DEFAULT_GRACE);
        let stopped = tokio::select! {
            biased;
            stopped = self.process.stop(grace) => stopped,
            () = self.executor.halt.cancelled() => self.process.stop(Command::DEFAULT_GRACE).await,
        };
        let status = self.process.status();
        let mut survivors = Vec::new();
        if let Err(error) = stopped {
            survivors.push(format!("on worker {name}: {error}"));
            reason = survivors.first().cloned();
        }
        if status.supervisor_lost && status.duration.is_none() {
            end = End::Lost;
            reason = Some(format!("its supervisor on worker {name} was killed"));
        }
        let uncaptured = |error| format!("some of its output could not be kept: {error}");
        let reason = reason.or(status.capture_error.map(uncaptured));
        Report { end: Some(end), reason, survivors, ..self.report(FINAL_TAIL) }
    }

    /// A cancellation reaches the worker without its reason, which holds the grace.
    async fn asked_grace(&self) -> Option<Duration> {
        let described = self.executor.client.describe(&self.context.info().activity_id);
        let stop = timeout(ASK_PATIENCE, described).await.ok()?.ok()?.stop?;
        Some(Duration::from_millis(stop.grace_ms))
    }

    /// A stop arrives only as the answer to a heartbeat, so a silent job beats too.
    async fn beat(&self) -> Report {
        let often_enough = self.context.info().heartbeat_timeout.filter(|limit| !limit.is_zero());
        let interval = self.executor.worker.heartbeat;
        let interval = often_enough.map_or(interval, |limit| interval.min(limit / 4));
        loop {
            // Sleeping first spares a short job the call.
            sleep(interval).await;
            let details = wire::encode(&self.report(LIVE_TAIL));
            if let Err(error) = self.context.record_heartbeat(details).await {
                tracing::warn!("cannot send a heartbeat: {error}");
            }
        }
    }

    fn report(&self, tail_bytes: usize) -> Report {
        let status = self.process.status();
        let output = Tail::capture(self.process.output(), tail_bytes)
            .unwrap_or_else(|error| Tail::note(format!("[the output cannot be read: {error}]")));
        Report {
            worker: self.executor.worker.name.clone(),
            containment: Some(self.process.containment().to_string()),
            exit_code: status.exit_code(),
            signal: status.signal(),
            live_processes: self.process.members().len(),
            duration_ms: wire::millis(self.started.elapsed()),
            output,
            ..Report::default()
        }
    }
}

/// The activity. Even a job that fails or is stopped completes it, so that its report arrives.
pub(super) struct Shell;

impl ActivityDefinition for Shell {
    type Input = Value;
    type Output = Value;

    fn name(&self) -> &str {
        wire::ACTIVITY
    }
}

impl ExecutableActivity for Shell {
    type Implementer = Executor;
    const REQUIRES_INSTANCE: bool = true;

    fn definition() -> Self {
        Self
    }

    fn execute(
        executor: Option<Arc<Executor>>,
        context: ActivityContext,
        input: Value,
    ) -> BoxFuture<'static, Result<Value, ActivityError>> {
        async move {
            let executor = executor.context("the activity was registered without its worker")?;
            Ok(wire::encode(&executor.execute(&context, input).await))
        }
        .boxed()
    }
}

impl ActivityImplementer for Executor {
    fn register_all(self: Arc<Self>, definitions: &mut ActivityDefinitions) {
        definitions.register_activity::<Shell>(self);
    }
}
