//! Outside work, wrapped so that its panics stay with its own job (rule 6).

use std::any::TypeId;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;

use super::{Ending, FutureWork, Output, ProcessInfo, Progress, Work};
use crate::base::{JobId, contain, contain_async, dispose};

pub(crate) struct GuardedWork {
    job: JobId,
    /// `None` only while it is dropped.
    work: Option<Arc<dyn Work>>,
    is_future: bool,
}

impl GuardedWork {
    pub(crate) fn new<W: Work>(job: &JobId, work: W) -> Arc<Self> {
        let is_future = Self::wraps_future::<W>();
        Arc::new(Self { job: job.clone(), work: Some(Arc::new(work)), is_future })
    }

    pub(crate) fn wraps_future<W: Work>() -> bool {
        TypeId::of::<W>() == TypeId::of::<FutureWork>()
    }

    pub(crate) fn shared(job: &JobId, work: Arc<dyn Work>) -> Arc<Self> {
        Arc::new(Self { job: job.clone(), work: Some(work), is_future: false })
    }

    /// A plain future has no processes and no files, so looking at it cannot block.
    pub(crate) fn is_future(&self) -> bool {
        self.is_future
    }

    pub(crate) async fn wait(&self) -> Ending {
        let ending = contain_async("its wait", async { Ok(self.work().wait().await) }).await;
        ending.unwrap_or_else(|panic| Ending::failed(panic.to_string()))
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
        contain_async("the job's input", async { self.work().write(text, eof).await }).await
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
