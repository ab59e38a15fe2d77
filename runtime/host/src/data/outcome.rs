//! How turns and queries end.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{ToolUse, Usage};
use crate::base::{ErrorCode, JobId, SessionId};

/// How a backend's turn ended, for [`Link::turn_ended`](crate::Link::turn_ended).
#[derive(Debug, Clone, PartialEq)]
pub struct Terminal {
    pub(crate) text: String,
    pub(crate) is_error: bool,
    pub(crate) blank: bool,
    /// Its text as JSON, if that fits the format which the query asks for.
    pub(crate) value: Option<Value>,
}

impl Terminal {
    /// The turn gave an answer.
    pub fn answer(text: impl Into<String>) -> Self {
        Self { text: text.into(), is_error: false, blank: false, value: None }
    }

    /// The turn failed. The error is held back like an answer, since a later turn may succeed.
    pub fn error(message: impl Into<String>) -> Self {
        Self { is_error: true, ..Self::answer(message) }
    }

    /// The turn ended without a model call. This does not replace an earlier turn's answer or
    /// error.
    pub fn blank() -> Self {
        Self { blank: true, ..Self::answer("") }
    }
}

/// How a query ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The session that answered.
    pub session: SessionId,
    /// The last turn's answer, or what went wrong.
    pub text: String,
    /// That answer as JSON, if the query asked for a [format](crate::QueryOptions::answer_format)
    /// and it fits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<Value>,
    /// Whether that turn failed, or no turn finished.
    pub is_error: bool,
    /// Why the query ended. Anything but `Settled` means that `text` may be stale.
    pub released: Released,
    /// The tasks that were still live, those of subagents included. All that are not left running were
    /// stopped, unless the session was only [interrupted](crate::Session::interrupt).
    pub abandoned: Vec<JobId>,
    /// The services, and the ended jobs with leftover processes, that the query's end stops: those
    /// of its subagents, and the session's own if it [closes](crate::QueryOptions::close_session).
    #[serde(default)]
    pub stopped: Vec<JobId>,
    /// The jobs that keep running: detached ones, and after a suspend all that the next host takes
    /// over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_running: Vec<JobId>,
    /// The calls that were still waiting for an approver.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unapproved: Vec<ToolUse>,
    /// What the query cost, subagents included.
    pub usage: Usage,
    /// The limit or the failure that ended the query, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// That error's code.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<ErrorCode>,
}

impl Outcome {
    /// Whether this is a finished answer: settled, and not an error.
    pub fn is_success(&self) -> bool {
        self.released == Released::Settled && !self.is_error
    }
}

/// Why a query stopped waiting and gave its result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Released {
    /// The answer is final: no task was running, and no input was waiting for a turn.
    Settled,
    /// The ceiling ran out.
    Ceiling,
    /// All tasks ended, and no turn began within the [drain
    /// grace](crate::QueryOptions::drain_grace).
    DrainGrace,
    /// The backend ended, a limit was reached, the store failed, or a task's state is unknown.
    Ended,
    /// The session was interrupted or closed, or the query was cancelled.
    Interrupted,
}
