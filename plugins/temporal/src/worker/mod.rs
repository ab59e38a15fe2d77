//! The other machine's side: takes jobs from a queue and runs them.

mod activity;
mod pace;
mod run;

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use scopetree::Scope;
use scopetree_host::{Error, ErrorCode};
use temporalio_client::{ClientOptions, Connection};
use temporalio_common::worker::WorkerDeploymentOptions;
use temporalio_sdk::runtime::worker_tuner::{FixedSizeSlotSupplier, TunerHolder};
use temporalio_sdk::runtime::{PollerBehavior, RuntimeOptions};
use temporalio_sdk::{Runtime, WorkerOptions};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::run::Executor;
use crate::client::{Client, Fault};
use crate::{Server, wire};

/// How long a closing worker has to stop its jobs and tell the server.
const CLOSE_PATIENCE: Duration = Duration::from_secs(10);

/// Runs the commands sent to one queue, each as a supervised process tree.
///
/// It runs whatever it is sent, as the user that it runs as.
#[derive(Debug, Clone)]
#[must_use = "a worker does nothing until it is started"]
pub struct Worker {
    server: Server,
    queue: String,
    name: String,
    cwd: PathBuf,
    max_jobs: usize,
    heartbeat: Duration,
    idle_heartbeat: Duration,
    hidden: Vec<String>,
    passed: Vec<String>,
}

impl Worker {
    /// A worker for `queue`, with its defaults.
    pub fn new(server: Server, queue: impl Into<String>) -> Self {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname")
            .or_else(|_| std::env::var("HOSTNAME"))
            .unwrap_or_else(|_| "unknown".to_owned());
        Self {
            server,
            queue: queue.into(),
            name: format!("{}@{}", std::process::id(), host.trim()),
            cwd: PathBuf::from("."),
            max_jobs: std::thread::available_parallelism().map_or(1, NonZero::get),
            heartbeat: Duration::from_millis(250),
            idle_heartbeat: Duration::from_secs(5),
            hidden: Vec::new(),
            passed: Vec::new(),
        }
    }

    /// Names it in job statuses, in Temporal and in `SCOPETREE_WORKER`. Default: `PID@HOST`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Where jobs run, and what their `cwd` is relative to. Default: the current directory.
    pub fn cwd(mut self, dir: impl Into<PathBuf>) -> Self {
        self.cwd = dir.into();
        self
    }

    /// How many jobs run at once. The rest stay on the queue. Default: one for each CPU.
    pub fn max_jobs(mut self, jobs: usize) -> Self {
        self.max_jobs = jobs;
        self
    }

    /// How often each job reports its output and hears of a stop. Default: 250 ms.
    ///
    /// Each report is a write on the server. A job's heartbeat timeout may shorten the interval.
    pub fn heartbeat(mut self, interval: Duration) -> Self {
        self.heartbeat = interval;
        self
    }

    /// The interval that reports slow down to while a job writes no output. Default and maximum: 5
    /// s.
    ///
    /// Such a job can take that long to learn of a stop. A value below
    /// [`heartbeat`](Self::heartbeat) has no effect.
    pub fn idle_heartbeat(mut self, interval: Duration) -> Self {
        self.idle_heartbeat = interval;
        self
    }

    /// Keeps one of this process's variables from jobs, as is done with API keys.
    pub fn hide_env(mut self, name: impl Into<String>) -> Self {
        self.hidden.push(name.into());
        self
    }

    /// Lets jobs inherit a variable that would be hidden.
    pub fn pass_env(mut self, name: impl Into<String>) -> Self {
        self.passed.push(name.into());
        self
    }

    /// Connects, and takes jobs until it is [drained](RunningWorker::request_drain) or `scope` closes.
    ///
    /// The server must be up now; later outages are waited out. Closing `scope` stops the jobs that
    /// run and reports them as failed.
    pub async fn start(mut self, scope: &Scope) -> Result<RunningWorker, Error> {
        self.check()?;
        let client = Client::new(&self.server, &self.name)?;
        let connection = connect(&client).await?;
        let scope = scope.child(format!("worker {}", self.queue));
        let (ended, on_ended) = watch::channel(None);
        let running = RunningWorker { draining: CancellationToken::new(), ended: on_ended };
        let (halt, abandon) = (CancellationToken::new(), CancellationToken::new());
        let executor =
            Executor { worker: self, client, jobs: scope.child("jobs"), halt: halt.clone() };
        let (handle, abandoned) = (running.clone(), abandon.clone());
        // Added after the jobs' scope, so it runs while they can still report.
        scope.defer(async move |_| {
            handle.request_drain();
            halt.cancel();
            if tokio::time::timeout(CLOSE_PATIENCE, handle.ended()).await.is_err() {
                abandon.cancel();
                handle.ended().await?;
            }
            Ok(())
        })?;
        let (runtime, draining) = (Handle::current(), running.draining.clone());
        // The SDK's worker is not `Send`, so it gets a thread. The finalizer above waits for it.
        tokio::task::spawn_blocking(move || {
            let serve = abandoned.run_until_cancelled(serve(executor, connection, draining));
            let result = runtime.block_on(serve).unwrap_or_else(|| {
                Err(anyhow!("the worker closed before Temporal had confirmed every result"))
            });
            let failed = |error| Error::new(ErrorCode::Failed, format!("{error:#}"));
            ended.send_replace(Some(result.map_err(failed)));
            scope.request_close();
        });
        Ok(running)
    }

    fn check(&mut self) -> Result<(), Error> {
        wire::check_queue(&self.queue)?;
        if !(1..=10_000).contains(&self.max_jobs) {
            let jobs = self.max_jobs;
            return Err(Error::invalid(format!("a worker runs 1 to 10000 jobs, not {jobs}")));
        }
        // The host waits only so long for a stop to be confirmed.
        if self.idle_heartbeat > Duration::from_secs(5) {
            let interval = self.idle_heartbeat;
            return Err(Error::invalid(format!(
                "an idle heartbeat takes up to 5s, not {interval:?}"
            )));
        }
        if !(Duration::from_millis(50)..=Duration::from_secs(5)).contains(&self.heartbeat) {
            let interval = self.heartbeat;
            return Err(Error::invalid(format!("a heartbeat takes 50ms to 5s, not {interval:?}")));
        }
        self.cwd = self.cwd.canonicalize().ok().filter(|cwd| cwd.is_dir()).ok_or_else(|| {
            Error::new(ErrorCode::CwdNotFound, format!("{} is no directory", self.cwd.display()))
        })?;
        Ok(())
    }
}

async fn connect(client: &Client) -> Result<Connection, Error> {
    let failed = |fault: Fault| {
        Error::new(ErrorCode::Failed, format!("cannot use {}: {}", client.place, fault.message))
    };
    client.find_namespace().await.map_err(failed)?;
    client.connection().await.map_err(failed)
}

async fn serve(
    executor: Executor,
    connection: Connection,
    draining: CancellationToken,
) -> anyhow::Result<()> {
    let executor = Arc::new(executor);
    let Worker { server, queue, max_jobs, .. } = &executor.worker;
    let slots = || FixedSizeSlotSupplier::new(*max_jobs);
    let tuner = TunerHolder::builder()
        .activity_task_slot_supplier(slots())
        .workflow_task_slot_supplier(slots())
        .local_activity_task_slot_supplier(slots())
        .nexus_task_slot_supplier(slots());
    let options = WorkerOptions::new(queue)
        .register_activity::<activity::Shell>(executor.clone())
        .tuner(tuner.build())
        // With a second poll open, a worker that has frozen could take a job's last offer too.
        .activity_task_poller_behavior(PollerBehavior::SimpleMaximum(1))
        .max_cached_workflows(0)
        // The default hashes the whole executable.
        .deployment_options(WorkerDeploymentOptions::from_build_id(
            concat!("scopetree-", env!("CARGO_PKG_VERSION")).to_owned(),
        ));
    let runtime = RuntimeOptions::builder().heartbeat_interval(None).build();
    let runtime = Runtime::from_current_tokio(runtime.map_err(anyhow::Error::msg)?)?;
    let client =
        temporalio_client::Client::new(connection, ClientOptions::new(&server.namespace).build())?;
    let mut worker = temporalio_sdk::Worker::new(&runtime, client, options.build())?;
    let shut_down = worker.shutdown_handle();
    let drain = async {
        draining.cancelled().await;
        shut_down();
        std::future::pending().await
    };
    tokio::select! {
        result = worker.run() => result.with_context(|| format!("cannot serve queue {queue:?}")),
        never = drain => never,
    }
}

/// A handle to a started [`Worker`]. Dropping it does nothing to the worker.
#[derive(Debug, Clone)]
pub struct RunningWorker {
    draining: CancellationToken,
    ended: watch::Receiver<Option<Result<(), Error>>>,
}

impl RunningWorker {
    /// Takes no more jobs, and lets the worker end once those that run are reported.
    pub fn request_drain(&self) {
        self.draining.cancel();
    }

    /// Waits until the worker has drained, was closed, or has failed. Cancel safe.
    pub async fn ended(&self) -> Result<(), Error> {
        let mut ended = self.ended.clone();
        let result = ended.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or_else(|| Err(Error::new(ErrorCode::Failed, "the worker's thread panicked")))
    }
}
