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

/// For one read of a job's output, or for each [`INPUT_PAGE`] of a write to its input.
const ANSWER_DEADLINE: Duration = Duration::from_secs(60);
/// A pipe makes room in steps of this size, so a slow reader is not taken for a hung one.
const INPUT_PAGE: usize = 4096;

pub(crate) struct GuardedWork {
    job: JobId,
    /// `None` only while it is dropped.
    work: Option<Arc<dyn Work>>,
    is_future: bool,
    /// Nobody knows then whether the work has ended.
    wait_has_panicked: AtomicBool,
    is_drained: AtomicBool,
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
        let (job, (wait_has_panicked, is_drained)) = (job.clone(), Default::default());
        Arc::new(Self { job, work: Some(work), is_future, wait_has_panicked, is_drained })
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

    /// Like [`stop`](Self::stop), but gives up `deadline` after the grace.
    pub(crate) async fn stop_within(&self, grace: Duration, deadline: Duration) -> Vec<String> {
        let limit = grace.saturating_add(deadline);
        let overdue = || vec![format!("{} (no end in {limit:?})", self.job)];
        within(limit, self.stop(grace)).await.unwrap_or_else(overdue)
    }

    pub(crate) fn may_have_leftovers(&self) -> bool {
        !self.is_drained.load(Ordering::Relaxed) || self.wait_has_panicked()
    }

    pub(crate) async fn drained(&self) {
        let drained = async { self.work().drained().await };
        if let Err(panic) = contain_async("its drain", drained.map(Ok)).await {
            tracing::error!(job = %self.job, "{panic}");
        }
        self.is_drained.store(true, Ordering::Relaxed);
    }

    pub(crate) async fn write(&self, text: &str, eof: bool) -> anyhow::Result<()> {
        let pages = u32::try_from(text.len().div_ceil(INPUT_PAGE).max(1)).unwrap_or(u32::MAX);
        let write = async { self.work().write(text, eof).await };
        answer_within(ANSWER_DEADLINE * pages, "the job's input", write).await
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
        let grown = async { self.0.grown(cursor).await };
        if let Err(panic) = contain_async("`Output::grown`", grown.map(Ok)).await {
            tracing::error!("{panic}");
            // Returning would make a reader spin. It also waits for the job's end.
            std::future::pending().await
        }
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
    answer_within(ANSWER_DEADLINE, what, call).await
}

async fn answer_within<T>(
    deadline: Duration,
    what: &'static str,
    call: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let answer = within(deadline, contain_async(what, call)).await;
    answer.unwrap_or_else(|| anyhow::bail!("{what} did not answer within {deadline:?}"))
}
