//! Jobs that behave like processes: they end in their own time, and a detached one outlives its host.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::world::Life;
use crate::base::{JobId, SessionId, millis};
use crate::data::JobKind;
use crate::job::{Ending, JobSpec, Output, ProcessInfo, Progress, Work};
use crate::session::{JobContext, Recovered, Runner};
use crate::store::JobRecord;

pub(super) const RUNNER: &str = "simulated";
const FOR_EVER_MS: u64 = 1_000_000_000;

/// The truth about a job that was launched.
#[derive(Debug, Clone)]
pub(super) struct Process {
    pub(super) root: SessionId,
    pub(super) kind: JobKind,
    pub(super) detached: bool,
    pub(super) started_ms: u64,
    pub(super) ends_ms: u64,
    /// It was killed, or the host has said that it cannot tell or cannot stop it.
    pub(super) gone: bool,
}

impl Process {
    pub(super) fn is_alive(&self, now_ms: u64) -> bool {
        !self.gone && now_ms < self.ends_ms
    }
}

type Launched = BoxFuture<'static, anyhow::Result<SimulatedWork>>;

/// A random job, and how to launch it.
pub(super) fn plan(life: &Life) -> (JobSpec, impl FnOnce(JobContext) -> Launched + Send + use<>) {
    let kind = if life.one_in(6) { JobKind::Service } else { JobKind::Task };
    let detached = life.one_in(5);
    let mut spec = JobSpec::new("simulated").kind(kind);
    if detached {
        spec = spec.runner(RUNNER).detached();
    }
    if life.one_in(4) {
        spec = spec.timeout(life.pick_time(&[1000, 2000, 10_000]));
    }
    let life = life.clone();
    (spec, move |job| launch(life, job, kind, detached).boxed())
}

async fn launch(
    life: Life,
    job: JobContext,
    kind: JobKind,
    detached: bool,
) -> anyhow::Result<SimulatedWork> {
    life.misbehave("a launch").await?;
    anyhow::ensure!(!life.has_crashed(), "this host has crashed");
    let length = life.pick_time(&[0, 1, 100, 1000, 1000, 5000, 20_000, 100_000, FOR_EVER_MS]);
    life.note(format_args!(
        "{}: {} starts for {length:?} ({kind:?}, detached: {detached})",
        job.session().id(),
        job.id()
    ));
    let started_ms = life.clock.now_ms();
    let root = life.ledger().root_of(job.session().id());
    let ends_ms = started_ms + millis(length);
    let process = Process { root, kind, detached, started_ms, ends_ms, gone: false };
    life.ledger().processes.insert(job.id().clone(), process.clone());
    SimulatedWork::attach(life, &job, &process)
}

pub(super) struct SimulatedWork {
    life: Life,
    id: JobId,
    exited: CancellationToken,
}

impl SimulatedWork {
    fn attach(life: Life, job: &JobContext, process: &Process) -> anyhow::Result<Self> {
        let (id, exited) = (job.id().clone(), CancellationToken::new());
        let work = Self { life: life.clone(), id: id.clone(), exited: exited.clone() };
        let left = Duration::from_millis(process.ends_ms.saturating_sub(life.clock.now_ms()));
        let ends = tokio::time::Instant::now() + left;
        if !process.detached {
            job.scope().defer(async move |_| {
                kill(&life, &id);
                life.misbehave_for_a_while("a job's cleanup").await
            })?;
        }
        // As with a real process, the news of its exit passes through another task.
        job.scope().fork("monitor", async move |_| {
            tokio::time::sleep_until(ends).await;
            tokio::task::yield_now().await;
            exited.cancel();
            Ok(())
        });
        Ok(work)
    }
}

fn kill(life: &Life, id: &JobId) {
    if let Some(process) = life.ledger().processes.get_mut(id).filter(|_| !life.has_crashed()) {
        process.gone = true;
    }
}

#[async_trait]
impl Work for SimulatedWork {
    async fn wait(&self) -> Ending {
        self.exited.cancelled().await;
        self.life.maybe_panic("a job's wait");
        Ending::completed(super::hooks::SECRET)
    }

    async fn stop(&self, _grace: Duration) -> Vec<String> {
        if self.life.misbehave("a job's stop").await.is_err() {
            return vec!["a survivor".into()];
        }
        kill(&self.life, &self.id);
        self.exited.cancel();
        Vec::new()
    }

    async fn drained(&self) {
        let _ = self.life.misbehave("a job's drain").await;
    }

    fn progress(&self) -> Progress {
        self.life.maybe_panic("a job's progress");
        Progress::default()
    }

    fn processes(&self) -> Vec<ProcessInfo> {
        self.life.maybe_panic("a job's list of processes");
        Vec::new()
    }

    fn output(&self) -> Option<Arc<dyn Output>> {
        self.life.maybe_panic("a job's output");
        None
    }
}

impl Drop for SimulatedWork {
    fn drop(&mut self) {
        self.life.maybe_panic("a job's drop");
    }
}

pub(super) struct SimulatedRunner(pub(super) Life);

#[async_trait]
impl Runner for SimulatedRunner {
    async fn recover(&self, _: &JobRecord, job: JobContext) -> anyhow::Result<Recovered> {
        let life = &self.0;
        life.misbehave("a recovery").await?;
        let process = life.ledger().processes.get(job.id()).cloned();
        Ok(match process {
            Some(process) if process.is_alive(life.clock.now_ms()) => {
                Recovered::Running(Arc::new(SimulatedWork::attach(life.clone(), &job, &process)?))
            }
            Some(_) => Recovered::Ended(Ending::completed(super::hooks::SECRET)),
            None => Recovered::Ended(Ending::lost("it was never launched")),
        })
    }
}
