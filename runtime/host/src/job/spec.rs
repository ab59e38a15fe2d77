use std::time::Duration;

use scopetree::Scope;
use serde_json::Value;

use crate::base::{JobId, SessionId, millis, shorten};
use crate::data::{JobKind, JobState, JobStatus};
use crate::store::JobRecord;

/// How a job is run. By default it is a background task that outlives any rebuild.
#[derive(Debug, Clone)]
#[must_use]
pub struct JobSpec {
    label: String,
    kind: JobKind,
    timeout: Option<Duration>,
    detached: bool,
    runner: Option<String>,
    recoverable: bool,
    pub(crate) runner_state: Value,
    pub(crate) foreground: bool,
    /// The scope of the plugin that it is to be stopped with.
    pub(crate) stop_with: Option<Scope>,
}

impl JobSpec {
    /// A task that lists show as `label`, of which 200 bytes are kept.
    pub fn new(label: impl AsRef<str>) -> Self {
        Self {
            label: shorten(label.as_ref(), 200).into_owned(),
            kind: JobKind::Task,
            timeout: None,
            detached: false,
            runner: None,
            recoverable: false,
            runner_state: Value::Null,
            foreground: false,
            stop_with: None,
        }
    }

    /// Whether it is a task or a service.
    pub fn kind(mut self, kind: JobKind) -> Self {
        self.kind = kind;
        self
    }

    /// Stops it as `timed_out` after this long.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Stops it if the tool call that starts it is cancelled, unless it is detached.
    pub fn foreground(mut self) -> Self {
        self.foreground = true;
        self
    }

    /// Names the [`Runner`](crate::Runner) that knows this kind of job.
    pub fn runner(mut self, name: impl Into<String>) -> Self {
        self.runner = Some(name.into());
        self
    }

    /// After a crash, asks the runner to find the job again. `state` is stored for it.
    pub fn recoverable(mut self, state: Value) -> Self {
        self.recoverable = true;
        self.runner_state = state;
        self
    }

    /// Leaves it running at a ceiling and when its session closes. This makes it recoverable, and
    /// needs a [`runner`](Self::runner) and a [`state_dir`](crate::HostBuilder::state_dir).
    pub fn detached(mut self) -> Self {
        self.detached = true;
        self
    }

    pub(crate) fn record(&self, session: &SessionId, now_ms: u64) -> JobRecord {
        let status = JobStatus::new(JobId::random(), JobState::Running, &self.label);
        JobRecord {
            status: JobStatus { kind: self.kind, detached: self.detached, ..status },
            session: session.clone(),
            started_ms: now_ms,
            timeout_ms: self.timeout.map(millis),
            runner: self.runner.clone(),
            recoverable: self.detached || self.recoverable,
            runner_state: self.runner_state.clone(),
            recoveries: 0,
            stopping: false,
            text: String::new(),
            file_bytes: 0,
            acknowledged: false,
            foreground: self.foreground,
        }
    }
}
