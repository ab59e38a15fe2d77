//! Outside work, wrapped so that its panics and hangs stay with its own job (rule 6).

use std::any::TypeId;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;

use super::{Chunk, Ending, FutureWork, Output, ProcessInfo, Progress, Work};
use crate::base::{JobId, contain, contain_async, dispose, within};

/// For one read of a job's output, or one write to its input.
const ANSWER_DEADLINE: Duration = Duration::from_secs(60);

pub(crate) struct GuardedWork {
    job: JobId,
    /// `None` only while it is dropped.
    work: Option<Arc<dyn Work>>,
    is_future: bool,
    /// Nobody knows then whether the work has ended.
    wait_has_panicked: AtomicBool,
}

impl GuardedWork {
    pub(crate) fn new<W: Work>(job: &JobId, work: W) -> Arc<Self> {
        Self::of(job, Arc::new(work), Self::wraps_future::<W>())
    }

    pub(crate) fn wraps_future<W: Work>() -> bool {
        TypeId::of::<W>() == TypeId::of::<FutureWork>()
    }

    pub(crate) fn shared(job: &JobId, work: Arc<dyn Work>) -> Arc<Self> {
        Self::of(job, work, false)
    }

    fn of(job: &JobId, work: Arc<dyn Work>, is_future: bool) -> Arc<Self> {
        let wait_has_panicked = AtomicBool::new(false);
        Arc::new(Self { job: job.clone(), work: Some(work), is_future, wait_has_panicked })
    }

    /// A plain future has no processes and no files, so looking at it cannot block.
    pub(crate) fn is_future(&self) -> bool {
        self.is_future
    }

    pub(crate) async fn wait(&self) -> Ending {
        let ending = contain_async("its wait", async { Ok(self.work().wait().await) }).await;
        self.wait_has_panicked.store(ending.is_err(), Ordering::Relaxed);
        ending.unwrap_or_else(|panic| Ending::failed(panic.to_string()))
    }

    pub(crate) fn wait_has_panicked(&self) -> bool {
        self.wait_has_panicked.load(Ordering::Relaxed)
    }

    pub(crate) async fn stop(&self, grace: Duration) -> Vec<String> {
        let survivors =
            contain_async("its stop", async { Ok(self.work().stop(grace).await) }).await;
        survivors.unwrap_or_else(|panic| vec![format!("{} ({panic})", self.job)])
    }

    pub(crate) async fn drained(&self) {
        let drained = async { self.work().drained().await };
        if let Err(panic) = contain_async("its drain", drained.map(Ok)).await {
            tracing::error!(job = %self.job, "{panic}");
        }
    }

    pub(crate) async fn write(&self, text: &str, eof: bool) -> anyhow::Result<()> {
        answer("the job's input", async { self.work().write(text, eof).await }).await
    }

    pub(crate) fn progress(&self) -> Progress {
        self.ask("progress", Work::progress)
    }

    pub(crate) fn processes(&self) -> Vec<ProcessInfo> {
        self.ask("processes", Work::processes)
    }

    pub(crate) fn output(&self) -> Option<Arc<dyn Output>> {
        self.ask("output", Work::output)
    }

    fn ask<T: Default>(&self, name: &str, method: impl FnOnce(&dyn Work) -> T) -> T {
        let what = format_args!("`Work::{name}` of job {}", self.job);
        contain(what, || method(self.work())).unwrap_or_default()
    }

    fn work(&self) -> &dyn Work {
        self.work.as_deref().expect("the work is only taken by `drop`")
    }
}

impl Drop for GuardedWork {
    fn drop(&mut self) {
        dispose(format_args!("job {}", self.job), self.work.take());
    }
}

pub(super) struct GuardedOutput(pub(super) Arc<dyn Output>);

#[async_trait]
impl Output for GuardedOutput {
    async fn read(&self, cursor: u64, max_bytes: usize) -> anyhow::Result<Chunk> {
        answer("the job's output", async { self.0.read(cursor, max_bytes).await }).await
    }

    async fn tail(&self, cursor: u64, max_bytes: usize) -> anyhow::Result<Chunk> {
        answer("the job's output", async { self.0.tail(cursor, max_bytes).await }).await
    }

    async fn grown(&self, cursor: u64) {
        self.0.grown(cursor).await;
    }

    fn log_path(&self) -> Option<PathBuf> {
        contain("`Output::log_path`", || self.0.log_path())?
    }

    async fn screen(&self) -> anyhow::Result<Option<String>> {
        answer("the job's screen", async { self.0.screen().await }).await
    }
}

async fn answer<T>(
    what: &'static str,
    call: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let answer = within(ANSWER_DEADLINE, contain_async(what, call)).await;
    answer.unwrap_or_else(|| anyhow::bail!("{what} did not answer within {ANSWER_DEADLINE:?}"))
}
