use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use scopetree::{Fiber, Scope};

use super::{Ending, Work};
use crate::data::JobState;

/// A future as a job. Its cleanup is over before its end is announced.
pub(crate) struct FutureWork {
    scope: Scope,
    fiber: Mutex<Option<Fiber<Ending>>>,
}

impl FutureWork {
    pub(crate) fn start<F, Fut>(job_scope: &Scope, body: F) -> Self
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<Ending>> + Send + 'static,
    {
        Self { scope: job_scope.clone(), fiber: Mutex::new(Some(job_scope.fork("work", body))) }
    }
}

#[async_trait]
impl Work for FutureWork {
    async fn wait(&self) -> Ending {
        let Some(fiber) = self.fiber.lock().take() else { return std::future::pending().await };
        match fiber.join().await {
            Ok(ending) => ending,
            Err(cause) if cause.is_interrupted() => Ending::new(JobState::Stopped),
            Err(cause) if cause.is_closed() && self.scope.is_closing() => {
                Ending::new(JobState::Stopped)
            }
            Err(cause) => Ending::failed(cause.summary()).text(cause.summary()),
        }
    }

    async fn stop(&self, _grace: Duration) -> Vec<String> {
        self.scope.request_close();
        self.scope.closed().await;
        Vec::new()
    }
}
