use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use scopetree::{Fiber, Scope};

use super::{Ending, Work};
use crate::data::JobState;

/// The way to a future that can be talked to while it runs, as a subagent can.
#[async_trait]
pub(crate) trait Correspondent: Send + Sync {
    async fn tell(&self, text: &str) -> anyhow::Result<()>;

    /// What it has to show if it is stopped now.
    fn findings(&self) -> Option<String>;
}

/// A future as a job. Its cleanup is over before its end is announced.
pub(crate) struct FutureWork {
    scope: Scope,
    fiber: Mutex<Option<Fiber<Ending>>>,
    correspondent: Option<Arc<dyn Correspondent>>,
}

impl FutureWork {
    pub(crate) fn start<F, Fut>(job_scope: &Scope, body: F) -> Self
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<Ending>> + Send + 'static,
    {
        let fiber = Mutex::new(Some(job_scope.fork("work", body)));
        Self { scope: job_scope.clone(), fiber, correspondent: None }
    }

    pub(crate) fn with_correspondent(self, correspondent: Arc<dyn Correspondent>) -> Self {
        Self { correspondent: Some(correspondent), ..self }
    }

    fn stopped(&self) -> Ending {
        let text = self.correspondent.as_ref().and_then(|it| it.findings());
        Ending { text, ..Ending::new(JobState::Stopped) }
    }
}

#[async_trait]
impl Work for FutureWork {
    async fn wait(&self) -> Ending {
        let Some(fiber) = self.fiber.lock().take() else { return std::future::pending().await };
        match fiber.join().await {
            Ok(ending) => ending,
            Err(cause) if cause.is_interrupted() => self.stopped(),
            Err(cause) if cause.is_closed() && self.scope.is_closing() => self.stopped(),
            Err(cause) => Ending::failed(cause.summary()).text(cause.summary()),
        }
    }

    async fn stop(&self, _grace: Duration) -> Vec<String> {
        self.scope.request_close();
        self.scope.closed().await;
        Vec::new()
    }

    async fn write(&self, text: &str, _eof: bool) -> anyhow::Result<()> {
        self.correspondent.as_ref().ok_or_else(super::work::takes_no_input)?.tell(text).await
    }
}
