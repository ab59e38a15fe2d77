use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::JobId;

/// Where a job stands: `Running`, and then exactly one of the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum JobState {
    /// It has not ended, or its end is not stored yet.
    Running,
    /// It succeeded.
    Completed,
    /// It failed, or could not be stopped.
    Failed,
    /// It was stopped on request, whatever its exit.
    Stopped,
    /// It was stopped by its timeout.
    TimedOut,
    /// Its host or worker died, so its result is unknown. It is not run again.
    Lost,
}

impl JobState {
    /// Whether this is a final state.
    pub fn has_ended(self) -> bool {
        self != Self::Running
    }

    /// The state's name, as it serialises.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
            Self::TimedOut => "timed_out",
            Self::Lost => "lost",
        }
    }
}

impl std::fmt::Display for JobState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.as_str())
    }
}

/// Whether a job is expected to end.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
#[non_exhaustive]
pub enum JobKind {
    /// It will end, and holds a query until it has.
    #[default]
    Task,
    /// A server or watcher: it holds nothing, and ends with its session.
    Service,
}

/// A job as it stands at one moment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobStatus {
    /// Its id.
    pub job: JobId,
    /// Its state.
    pub state: JobState,
    /// Its kind.
    pub kind: JobKind,
    /// The leading process's exit code. It may be set while the job still runs.
    pub exit_code: Option<i32>,
    /// The signal that ended the leading process.
    pub signal: Option<i32>,
    /// Whether the leading process has exited.
    pub leader_exited: bool,
    /// How many of its processes are alive, also after its end.
    pub live_processes: usize,
    /// How long it has run. Fixed once it has ended.
    pub duration_ms: u64,
    /// What it is, such as its command.
    pub label: String,
    /// Whether it outlives its host.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub detached: bool,
    /// How its processes are kept track of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub containment: Option<String>,
    /// Why it ended, where the exit does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// What a stop could not end.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub survivors: Vec<String>,
}

impl JobStatus {
    /// The status of a task that has no process.
    pub fn new(job: JobId, state: JobState, label: impl Into<String>) -> Self {
        Self {
            job,
            state,
            kind: JobKind::Task,
            exit_code: None,
            signal: None,
            leader_exited: false,
            live_processes: 0,
            duration_ms: 0,
            label: label.into(),
            detached: false,
            containment: None,
            reason: None,
            survivors: Vec::new(),
        }
    }
}

/// What [`Job::stop`](crate::Job::stop) found and did.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct StopReport {
    /// The job's final status, which its notice and the list agree with.
    pub status: JobStatus,
    /// What the stop achieved.
    pub outcome: StopOutcome,
    /// What is still alive.
    pub survivors: Vec<String>,
}

/// What a stop achieved.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StopOutcome {
    /// The job was running and is now gone.
    Stopped,
    /// It had ended and keeps its state. Anything it left behind is gone.
    AlreadyEnded,
    /// Something survived.
    Incomplete,
}
