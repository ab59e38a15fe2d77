use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde_json::Value;

use crate::backend::Backend;
use crate::base::Error;
use crate::data::{Approval, ApprovalRequest, Budget};
use crate::env::Env;

pub(crate) type Approver =
    Arc<dyn Fn(ApprovalRequest) -> BoxFuture<'static, anyhow::Result<Approval>> + Send + Sync>;

/// How a session is run. Its subagents inherit the backend, the way of approval and the turn limit.
///
/// The agent, the budget and the metadata are stored with the session, so a resume need not repeat
/// them. They need a store that [keeps values](crate::store::Store::keeps_values).
#[derive(Clone, Default)]
#[must_use]
pub struct SessionOptions {
    pub(crate) backend: Option<Arc<dyn Backend>>,
    pub(crate) approver: Option<Approver>,
    pub(crate) max_turns: Option<u32>,
    pub(crate) idle_limit: Option<Duration>,
    pub(crate) paused: bool,
    pub(crate) stored_with_first_job: bool,
    pub(crate) approvals_by_id: bool,
    pub(crate) agent: Option<String>,
    pub(crate) budget: Option<Budget>,
    pub(crate) metadata: Option<Value>,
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

    /// Runs it as the [agent](crate::AgentSpec) of this name, whose own backend comes before the one
    /// here. Resuming another agent's session with it is refused.
    pub fn agent(mut self, name: impl Into<String>) -> Self {
        self.agent = Some(name.into());
        self
    }

    /// What it may spend with all its subagents, counting what it has spent before a resume.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.budget = Some(budget);
        self
    }

    /// Data of your own, of at most 64 KiB, such as whose session it is. Listings show it.
    pub fn metadata(mut self, metadata: Value) -> Self {
        self.metadata = Some(metadata);
        self
    }

    /// Lets a call that needs approval wait for [`answer_approval`](crate::Session::answer_approval),
    /// where it would be refused for lack of an approver.
    ///
    /// The request is stored before its event is shown. After a suspend or a crash, the
    /// [`Agent`](crate::Agent) of the resumed session waits for it again, under the same id.
    /// Requests for nested calls, outside calls and a backend's own tools end with their host.
    pub fn approvals_by_id(mut self) -> Self {
        self.approvals_by_id = true;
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

    /// Closes the session after this long with no live job and no turn running or pending. By
    /// default there is no limit.
    ///
    /// The session can be resumed, and is resumed automatically for its next wake.
    pub fn idle_limit(mut self, limit: Duration) -> Self {
        self.idle_limit = Some(limit);
        self
    }

    /// Delays storing a new session that has no backend until it starts a job.
    ///
    /// A session that never starts one cannot be resumed, and does not count against the
    /// [retention](crate::store::Retention).
    pub fn stored_with_first_job(mut self) -> Self {
        self.stored_with_first_job = true;
        self
    }

    /// Starts no turn before the first prompt, so that a query on a resumed session misses nothing.
    pub fn paused(mut self) -> Self {
        self.paused = true;
        self
    }

    /// For resuming sessions that the caller has not named: each stays who it is.
    pub(crate) fn for_any_session(&self) -> Self {
        Self { paused: false, agent: None, budget: None, metadata: None, ..self.clone() }
    }

    pub(super) fn check_store(&self, env: &Env) -> Result<(), Error> {
        let features = [
            (self.agent.is_some(), "a named agent"),
            (self.budget.is_some(), "a budget"),
            (self.metadata.is_some(), "a session's metadata"),
            (self.approvals_by_id, "approval by id"),
        ];
        features.iter().filter(|(is_used, _)| *is_used).try_for_each(|it| env.require_values(it.1))
    }
}

impl std::fmt::Debug for SessionOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SessionOptions")
            .field("agent", &self.agent)
            .field("max_turns", &self.max_turns)
            .field("idle_limit", &self.idle_limit)
            .finish_non_exhaustive()
    }
}
