use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use crate::backend::Backend;
use crate::data::{Approval, ApprovalRequest};

pub(crate) type Approver =
    Arc<dyn Fn(ApprovalRequest) -> BoxFuture<'static, anyhow::Result<Approval>> + Send + Sync>;

/// How a session is run. Its subagents inherit the backend, the approver and the turn limit.
#[derive(Clone, Default)]
#[must_use]
pub struct SessionOptions {
    pub(crate) backend: Option<Arc<dyn Backend>>,
    pub(crate) approver: Option<Approver>,
    pub(crate) max_turns: Option<u32>,
    pub(crate) idle_limit: Option<Duration>,
    pub(crate) paused: bool,
    pub(crate) stored_with_first_job: bool,
}

impl SessionOptions {
    /// A session without a backend: its owner calls the tools and takes the notices.
    pub fn new() -> Self {
        Self::default()
    }

    /// What answers prompts, such as an [`Agent`](crate::Agent).
    pub fn backend(mut self, backend: impl Backend) -> Self {
        self.backend = Some(Arc::new(backend));
        self
    }

    /// Decides the calls that a hook [asks](crate::Decision::Ask) about. It has no deadline, and
    /// is dropped if the call is cancelled. An error denies.
    pub fn approver<F, Fut>(mut self, approver: F) -> Self
    where
        F: FnOnce(ApprovalRequest) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<Approval>> + Send + 'static,
    {
        self.approver = Some(Arc::new(move |request| approver.clone()(request).boxed()));
        self
    }

    /// The model calls that one query may lead to: those of subagents, and those for notices, wakes
    /// and further prompts included. Outside a query, each prompt or wake starts a new count.
    ///
    /// By default, each agent may make 500.
    pub fn max_turns(mut self, max_turns: u32) -> Self {
        self.max_turns = Some(max_turns);
        self
    }

    /// Closes the session after this long with no live job, no turn and none owed.
    ///
    /// It can be resumed, and is resumed by itself for its next wake. By default none is reaped.
    pub fn idle_limit(mut self, limit: Duration) -> Self {
        self.idle_limit = Some(limit);
        self
    }

    /// Keeps a new session without a backend out of the store until it starts a job. One that never
    /// does cannot be resumed, and pushes no other out of the retention.
    pub fn stored_with_first_job(mut self) -> Self {
        self.stored_with_first_job = true;
        self
    }

    /// Starts no turn before the first prompt, so that a query on a resumed session misses nothing.
    pub fn paused(mut self) -> Self {
        self.paused = true;
        self
    }
}

impl std::fmt::Debug for SessionOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SessionOptions")
            .field("max_turns", &self.max_turns)
            .field("idle_limit", &self.idle_limit)
            .finish_non_exhaustive()
    }
}
