use async_trait::async_trait;

use crate::base::{Error, ErrorCode, JobId};

/// Finer ways to stop a backend than closing it, for one that has tasks of its own.
#[async_trait]
pub trait Control: Send + Sync + 'static {
    /// Ends the running turn, spares the tasks, and waits until the turn has ended.
    /// After an error the backend is closed.
    async fn interrupt(&self) -> anyhow::Result<()>;

    /// Stops one of the backend's tasks.
    async fn stop_task(&self, _task: &JobId) -> anyhow::Result<()> {
        Err(Error::new(ErrorCode::Unsupported, "this backend cannot stop a single task").into())
    }
}
