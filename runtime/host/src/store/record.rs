use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{ValueKey, ValueRecord};
use crate::base::{HostId, JobId, SessionId, WakeId};
use crate::data::{JobState, JobStatus, Message, Wake};

/// The runner that a subagent's job names.
pub(crate) const SUBAGENT_RUNNER: &str = "scopetree.subagent";

/// A stored session. Times are in milliseconds since the Unix epoch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SessionRecord {
    /// Names the session.
    pub id: SessionId,
    /// Its location.
    pub cwd: PathBuf,
    /// The session whose subagent this is.
    pub parent: Option<SessionId>,
    /// The host that has it open.
    pub owner: Option<HostId>,
    /// When it was created or last released.
    pub used_ms: u64,
    /// How many messages its conversation has.
    pub messages: u64,
    /// What its backend needs in order to resume it.
    pub backend_state: Value,
}

/// A stored job, and once it has ended, its notice.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobRecord {
    /// Its id and state. `duration_ms` is only filled in at the end.
    pub status: JobStatus,
    /// The session that started it.
    pub session: SessionId,
    /// When it started, in milliseconds since the Unix epoch.
    pub started_ms: u64,
    /// How long it may run.
    pub timeout_ms: Option<u64>,
    /// The [`Runner`](crate::Runner) that can reopen its output, and perhaps recover it.
    pub runner: Option<String>,
    /// Whether that runner should be asked to recover it after its host has gone.
    pub recoverable: bool,
    /// What the runner needs for that.
    pub runner_state: Value,
    /// How often a later host has found it stored as running.
    pub recoveries: u32,
    /// Whether a stop was asked for.
    pub stopping: bool,
    /// Its answer, or the tail of its output.
    pub text: String,
    /// The size of its files when it ended; 0 once they are deleted.
    pub file_bytes: u64,
    /// Whether its result has been delivered to its session.
    pub acknowledged: bool,
    /// Whether the tool call that started it has been waiting for it ever since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub foreground: bool,
}

impl JobRecord {
    /// The subagent's own session, if this job is a subagent.
    pub(crate) fn subagent_session(&self) -> Option<SessionId> {
        let is_subagent = self.runner.as_deref() == Some(SUBAGENT_RUNNER);
        self.runner_state["session"].as_str().filter(|_| is_subagent).map(SessionId::from)
    }

    /// Whether it has ended and its result has not been delivered.
    pub fn is_unread(&self) -> bool {
        self.status.state.has_ended() && !self.acknowledged
    }

    /// Whether it keeps its closed session from expiring, because it has an undelivered result or
    /// may still produce one. A job that was stopped, was lost or died with its host has no such
    /// result.
    pub fn keeps_session(&self) -> bool {
        match self.status.state {
            JobState::Running => self.recoverable,
            JobState::Stopped | JobState::Lost => false,
            _ => !self.acknowledged,
        }
    }
}

/// One change in a [`commit`](super::Store::commit). A change to a missing record does nothing.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Write {
    /// Adds a session, unless its id exists.
    CreateSession(SessionRecord),
    /// Clears the session's owner and sets `used_ms`, if `host` is the owner.
    #[non_exhaustive]
    ReleaseSession {
        /// The session.
        session: SessionId,
        /// The host that lets go.
        host: HostId,
        /// The time.
        now_ms: u64,
    },
    /// Replaces a session's `backend_state`.
    #[non_exhaustive]
    SetBackendState {
        /// The session.
        session: SessionId,
        /// The new state.
        state: Value,
    },
    /// Adds a message, unless one with that number exists.
    #[non_exhaustive]
    Append {
        /// The session.
        session: SessionId,
        /// The message's place in the conversation, from 0.
        number: u64,
        /// The message.
        message: Message,
    },
    /// Adds or replaces a job, unless the stored one has ended: the first ending stands.
    PutJob(Box<JobRecord>),
    /// Forgets a job that could not be launched.
    RemoveJob(JobId),
    /// Marks a finished job's result as delivered.
    Acknowledge(JobId),
    /// Adds or replaces a wake.
    PutWake(Wake),
    /// Removes a wake.
    RemoveWake(WakeId),
    /// Adds or replaces a value, unless it names a session that is not stored.
    PutValue(ValueRecord),
    /// Removes a value.
    RemoveValue(ValueKey),
}

/// The answer to [`claim`](super::Store::claim).
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Claim {
    /// The host now owns the session.
    Granted(SessionRecord),
    /// This other host owns it, and is alive.
    HeldBy(HostId),
    /// There is no such session.
    Unknown,
}

/// Selects stored jobs.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct JobQuery {
    /// Only this session's.
    pub session: Option<SessionId>,
    /// Only those in this condition.
    pub filter: JobFilter,
    /// Only the newest so many of those.
    pub newest: Option<usize>,
}

impl JobQuery {
    /// The jobs of all sessions that pass `filter`.
    pub fn new(filter: JobFilter) -> Self {
        Self { filter, ..Self::default() }
    }

    /// Only this session's.
    pub fn session(mut self, session: &SessionId) -> Self {
        self.session = Some(session.clone());
        self
    }

    /// Only the newest `count`.
    pub fn newest(mut self, count: usize) -> Self {
        self.newest = Some(count);
        self
    }
}

/// A condition on stored jobs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobFilter {
    /// Every job.
    #[default]
    All,
    /// Those that have not ended.
    Running,
    /// Those that have ended and are not acknowledged.
    Unread,
}

/// How much history a store keeps. The oldest goes first.
///
/// A job that is running or unread goes only with its session. A session stays while it is open,
/// has a wake, or has a [job](JobRecord::keeps_session) or a [value](ValueRecord::keeps_session)
/// that keeps it. Subagents' sessions stay and go with their top-level session, and neither their
/// values nor their unread results keep it: nobody can read them.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Retention {
    /// The age of a job or a closed session. Default: 30 days.
    pub age: Duration,
    /// Finished jobs whose result was delivered. Default: 10,000.
    pub jobs: usize,
    /// Closed top-level sessions, each with its subagents and jobs. Default: 1,000.
    pub sessions: usize,
    /// The files of ended jobs. Those of unread jobs go last, and their records stay.
    /// Default: 2 GiB.
    pub file_bytes: u64,
    /// The age at which a closed session without a wake goes although something would keep it.
    /// Setting this gives up unread results. Default: never.
    pub abandoned: Option<Duration>,
}

impl Default for Retention {
    fn default() -> Self {
        let age = Duration::from_secs(30 * 86_400);
        Self { age, jobs: 10_000, sessions: 1000, file_bytes: 2 << 30, abandoned: None }
    }
}

impl Retention {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`age`](#structfield.age).
    pub fn age(self, age: Duration) -> Self {
        Self { age, ..self }
    }

    /// Sets [`jobs`](#structfield.jobs).
    pub fn jobs(self, jobs: usize) -> Self {
        Self { jobs, ..self }
    }

    /// Sets [`sessions`](#structfield.sessions).
    pub fn sessions(self, sessions: usize) -> Self {
        Self { sessions, ..self }
    }

    /// Sets [`file_bytes`](#structfield.file_bytes).
    pub fn file_bytes(self, file_bytes: u64) -> Self {
        Self { file_bytes, ..self }
    }

    /// Sets [`abandoned`](#structfield.abandoned).
    pub fn abandoned(self, age: Duration) -> Self {
        Self { abandoned: Some(age), ..self }
    }
}
