//! What a job that ended under an earlier host has left running.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use scopetree::{CloseGuard, Scope};

use super::{Ending, GuardedWork, Job, ProcessInfo, Progress, Work};

/// No observer follows it, so its scope closes with the job's last handle.
pub(crate) struct Leftovers {
    work: Arc<dyn Work>,
    scope: CloseGuard,
}

impl Leftovers {
    pub(crate) fn new(work: Arc<dyn Work>, scope: CloseGuard) -> Self {
        Self { work, scope }
    }

    pub(crate) fn attach_to(self, job: &Job) {
        let scope = Scope::clone(&self.scope);
        job.set_work(GuardedWork::new(job.id(), self), scope);
    }
}

#[async_trait]
impl Work for Leftovers {
    async fn wait(&self) -> Ending {
        self.work.wait().await
    }

    async fn stop(&self, grace: Duration) -> Vec<String> {
        self.work.stop(grace).await
    }

    fn progress(&self) -> Progress {
        self.work.progress()
    }

    fn processes(&self) -> Vec<ProcessInfo> {
        self.work.processes()
    }
}
