use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::Backend;
use crate::data::Budget;
use crate::job::JobSpec;

/// A question for a subagent.
#[derive(Debug, Clone)]
#[must_use]
pub struct SubagentSpec {
    pub(super) prompt: String,
    pub(super) job: JobSpec,
    pub(super) backend: Option<Arc<dyn Backend>>,
    pub(super) agent: Option<String>,
    pub(super) cwd: Option<PathBuf>,
    pub(super) budget: Option<Budget>,
    pub(super) resume: Option<String>,
}

impl SubagentSpec {
    /// A background subagent with its parent's agent and directory, and no limit of its own.
    pub fn new(prompt: impl Into<String>) -> Self {
        let prompt = prompt.into();
        let job =
            JobSpec::new(format!("subagent: {}", prompt.trim().lines().next().unwrap_or_default()));
        Self { prompt, job, backend: None, agent: None, cwd: None, budget: None, resume: None }
    }

    /// Stops it if the tool call that starts it is cancelled.
    pub fn foreground(mut self) -> Self {
        self.job = self.job.foreground();
        self
    }

    /// Stops it as `timed_out` after this long.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.job = self.job.timeout(timeout);
        self
    }

    /// Runs it on another backend. That cannot be stored, so a crash makes it `lost`, and a suspend
    /// stops it. A named [`agent`](Self::agent) outlasts both.
    pub fn backend(mut self, backend: impl Backend) -> Self {
        self.backend = Some(Arc::new(backend));
        self
    }

    /// Runs it as the [agent](crate::AgentSpec) of this name. It gets no tool that its parent lacks.
    pub fn agent(mut self, name: impl Into<String>) -> Self {
        self.agent = Some(name.into());
        self
    }

    /// Sets its [working directory](crate::Session::cwd), relative to its parent's. It still uses
    /// its parent's plugins.
    pub fn cwd(mut self, cwd: impl Into<PathBuf>) -> Self {
        self.cwd = Some(cwd.into());
        self
    }

    /// What it may spend, with its own subagents. That also counts against its parent's budget.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.budget = Some(budget);
        self
    }

    /// Adds the prompt to the conversation of the finished subagent `job`, as a new job. It stays
    /// the same agent, and keeps its directory and its budget unless they are given again.
    pub fn resume(mut self, job: impl Into<String>) -> Self {
        self.resume = Some(job.into());
        self
    }
}
