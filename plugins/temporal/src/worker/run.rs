//! Runs one job on a worker.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Context;
use scopetree::Scope;
use scopetree_host::util::millis;
use scopetree_process::{Command, Process};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Worker;
use super::pace::Pace;
use crate::client::{Client, Fault, FaultKind};
use crate::outcome::LATE_CLAIM;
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
/// Past the heartbeat timeout, so that a worker gives up on a job only after Temporal has.
const SILENCE_MARGIN: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(500);

pub(super) struct Executor {
    pub(super) worker: Worker,
    pub(super) client: Client,
    pub(super) jobs: Scope,
    /// The worker is closing, so its jobs are to be stopped.
    pub(super) halt: CancellationToken,
}

/// A job as Temporal hands it over.
pub(super) struct Task<'a> {
    id: &'a str,
    token: &'a [u8],
    heartbeat_timeout: Duration,
    /// The last heartbeat of an earlier attempt.
    earlier_report: Option<&'a [u8]>,
}

impl<'a> Task<'a> {
    pub(super) fn new(
        id: &'a str,
        token: &'a [u8],
        heartbeat_timeout: Option<Duration>,
        earlier_report: Option<&'a [u8]>,
    ) -> Self {
        let heartbeat_timeout =
            heartbeat_timeout.filter(|limit| !limit.is_zero()).unwrap_or(Duration::from_secs(30));
        Self { id, token, heartbeat_timeout, earlier_report }
    }

    fn is_given_up(&self, last_heard: Instant) -> bool {
        last_heard.elapsed() > self.heartbeat_timeout.saturating_add(SILENCE_MARGIN)
    }

    /// Repeats a call until it works, or the task is no longer this worker's.
    async fn insist<T, Call>(&self, call: impl Fn() -> Call) -> anyhow::Result<T>
    where
        Call: Future<Output = Result<T, Fault>>,
    {
        let since = Instant::now();
        loop {
            let Fault { kind, message } = match call().await {
                Ok(reply) => return Ok(reply),
                Err(fault) => fault,
            };
            anyhow::ensure!(kind != FaultKind::NotFound && !self.is_given_up(since), message);
            sleep(RETRY_AFTER).await;
        }
    }
}

/// A job that runs.
struct Run<'a> {
    executor: &'a Executor,
    task: &'a Task<'a>,
    process: Process,
    started: Instant,
    recall: watch::Sender<Option<Recall>>,
}

/// What a heartbeat can reveal that ends a job.
#[derive(Clone, Copy)]
enum Recall {
    Stop,
    /// Temporal has given up on the job, or will have.
    Disowned,
}

impl Executor {
    /// Runs a job and delivers its report. One that fails or is stopped completes the activity too.
    pub(super) async fn execute(&self, task: &Task<'_>, input: Value) {
        let delivered = self.jobs.scoped(format!("job {}", task.id), async |scope| {
            let run = scope.scoped("run", async |scope| self.run(&scope, task, input).await);
            let report = run.await.unwrap_or_else(|cause| Report {
                end: Some(End::Failed),
                reason: Some(format!("on worker {}: {}", self.worker.name, cause.summary())),
                ..self.blank_report()
            });
            tracing::info!(job = task.id, end = ?report.end, code = report.exit_code, "ended");
            task.insist(|| self.client.complete(task.token, &report)).await
        });
        if let Err(cause) = delivered.await {
            tracing::warn!("the result of {} was not delivered: {}", task.id, cause.summary());
        }
    }

    async fn run(&self, scope: &Scope, task: &Task<'_>, input: Value) -> anyhow::Result<Report> {
        if let Some(earlier) = task.earlier_report {
            let reason = Some(format!("{LATE_CLAIM}; it was not run again"));
            let earlier: Report = wire::decode_bytes(earlier).unwrap_or_default();
            let survivors = vec![format!("whatever it still runs on worker {}", earlier.worker)];
            return Ok(Report { end: Some(End::Lost), reason, survivors, ..earlier });
        }
        let request: Request = wire::decode(input).context("the request cannot be read")?;
        let claimed = self.halt.run_until_cancelled(self.claim(task)).await;
        if claimed.context("it is shutting down")?? {
            return Ok(Report { end: Some(End::Stopped), ..self.blank_report() });
        }
        let process = self.command(task.id, &request).spawn(scope).await?;
        tracing::info!(job = task.id, pid = process.pid(), "started");
        let (started, recall) = (Instant::now(), watch::Sender::new(None));
        let run = Run { executor: self, task, process, started, recall };
        tokio::select! {
            biased;
            report = run.finish(Duration::from_millis(request.limit_ms)) => Ok(report),
            never = run.beat() => match never {},
        }
    }

    /// Leaves a heartbeat before anything runs, so a job without one is safe to offer again.
    ///
    /// Returns whether the job is to be stopped already.
    async fn claim(&self, task: &Task<'_>) -> anyhow::Result<bool> {
        let report = self.blank_report();
        let claimed = task.insist(|| self.client.heartbeat(task.token, &report)).await;
        claimed.context("it could not be claimed, so it did not run here")
    }

    fn blank_report(&self) -> Report {
        Report { worker: self.worker.name.clone(), ..Report::default() }
    }

    fn command(&self, id: &str, request: &Request) -> Command {
        let Worker { name, cwd, hidden, passed, .. } = &self.worker;
        let cwd = request.cwd.as_ref().map_or_else(|| cwd.clone(), |asked| cwd.join(asked));
        let shell = hidden.iter().fold(scopetree_tools::Shell::new(), |s, name| s.hide_env(name));
        let shell = passed.iter().fold(shell, |shell, name| shell.pass_env(name));
        Command::shell(&request.command)
            .env_clear()
            .envs(shell.job_env())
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
            recall = self.recalled() => match recall {
                Recall::Stop => (End::Stopped, None),
                Recall::Disowned => {
                    (End::Lost, Some(format!("worker {name} lost touch with Temporal, and stopped it")))
                }
            },
            () = self.executor.halt.cancelled() => {
                (End::Failed, Some(format!("worker {name} shut down, and stopped it")))
            }
            () = sleep(limit) => (End::TimedOut, Some(format!("it ran for its limit of {limit:?}"))),
        };
        let asked = if end == End::Stopped { self.asked_grace().await } else { None };
        let grace = asked.unwrap_or(Command::DEFAULT_GRACE);
        let stopped = tokio::select! {
            biased;
            stopped = self.process.stop(grace) => stopped,
            () = self.executor.halt.cancelled() => self.process.stop(Command::DEFAULT_GRACE).await,
            () = self.disowned(), if end == End::Stopped => self.process.stop(Duration::ZERO).await,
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
        let described = self.executor.client.describe(self.task.id);
        let stop = timeout(ASK_PATIENCE, described).await.ok()?.ok()?.stop?;
        Some(Duration::from_millis(stop.grace_ms))
    }

    async fn recalled(&self) -> Recall {
        let mut recall = self.recall.subscribe();
        recall.wait_for(Option::is_some).await.ok().and_then(|why| *why).unwrap_or(Recall::Disowned)
    }

    /// Nobody waits for the job any more, so the rest of a stop's grace is not owed.
    async fn disowned(&self) {
        let mut recall = self.recall.subscribe();
        let _ = recall.wait_for(|why| matches!(why, Some(Recall::Disowned))).await;
    }

    /// A stop arrives only as the answer to a heartbeat, so a silent job beats too.
    async fn beat(&self) -> Infallible {
        let (worker, longest) = (&self.executor.worker, self.task.heartbeat_timeout / 4);
        let interval = worker.heartbeat.min(longest);
        let mut pace = Pace::new(worker.idle_heartbeat.min(longest));
        let (mut heard, mut reported) = (self.started, (Some(0), None));
        loop {
            sleep(interval).await;
            let progress = (self.process.output().written().ok(), self.process.status().exit);
            let now = self.started.elapsed();
            if !pace.is_due(now, progress != reported) {
                continue;
            }
            let report = self.report(LIVE_TAIL);
            let recall = match self.executor.client.heartbeat(self.task.token, &report).await {
                Ok(stop) => {
                    (heard, reported) = (Instant::now(), progress);
                    pace.sent(now);
                    stop.then_some(Recall::Stop)
                }
                Err(fault) => (fault.kind == FaultKind::NotFound || self.task.is_given_up(heard))
                    .then_some(Recall::Disowned),
            };
            if recall.is_some() {
                self.recall.send_replace(recall);
            }
        }
    }

    fn report(&self, tail_bytes: usize) -> Report {
        let status = self.process.status();
        let output = Tail::capture(self.process.output(), tail_bytes)
            .unwrap_or_else(|error| Tail::note(format!("[the output cannot be read: {error}]")));
        Report {
            containment: Some(self.process.containment().to_string()),
            exit_code: status.exit_code(),
            signal: status.signal(),
            live_processes: self.process.members().len(),
            duration_ms: millis(self.started.elapsed()),
            output,
            ..self.executor.blank_report()
        }
    }
}
