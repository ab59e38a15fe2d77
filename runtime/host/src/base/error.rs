use std::fmt::Display;

use scopetree::{Cause, Scope};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{SessionId, shorten};

/// A refusal or failure, with a code for programs and a message for people.
///
/// Returned from a tool, it reaches the caller as `error.code` and `error.message`.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    code: ErrorCode,
    message: String,
}

/// The kind of an [`Error`]. It serialises in snake case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    /// The session has no job with that id.
    UnknownJob,
    /// No active plugin offers that tool.
    UnknownTool,
    /// The store has no session with that id.
    UnknownSession,
    /// The working directory does not exist.
    CwdNotFound,
    /// An argument is missing or malformed.
    InvalidArgument,
    /// One of the [`Limits`](crate::Limits) was reached.
    LimitReached,
    /// A hook or the approver refused the call.
    Denied,
    /// Another query or another host is using the session.
    Busy,
    /// The session, location or host is closing.
    Closed,
    /// The work was cut short by its caller or by a deadline.
    Cancelled,
    /// This job, backend or system cannot do that.
    Unsupported,
    /// The store failed.
    Store,
    /// Anything else.
    Failed,
}

impl Error {
    /// An error whose message should name the offending value.
    pub fn new(code: ErrorCode, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }

    /// An [`ErrorCode::InvalidArgument`] error.
    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorCode::InvalidArgument, message)
    }

    /// What kind of error this is.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    pub(crate) fn closed(what: impl Display) -> Self {
        Self::new(ErrorCode::Closed, format!("{what} is closed"))
    }

    pub(crate) fn unknown_session(id: &SessionId) -> Self {
        let id = shorten(id.as_str(), 64);
        Self::new(ErrorCode::UnknownSession, format!("there is no session {id:?}"))
    }

    pub(crate) fn limit(what: &str, limit: usize, advice: &str) -> Self {
        Self::new(
            ErrorCode::LimitReached,
            format!("the limit of {limit} {what} was reached; {advice}"),
        )
    }

    pub(crate) fn store(error: anyhow::Error) -> Self {
        Self::new(ErrorCode::Store, format!("the store failed: {error:#}"))
    }

    pub(crate) fn to_json(&self) -> Value {
        json!({ "error": { "code": self.code, "message": self.message } })
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        let code = match cause.find::<Self>() {
            Some(error) => error.code,
            None if cause.is_closed() => ErrorCode::Closed,
            None if cause.is_interrupted() || cause.is_timeout() => ErrorCode::Cancelled,
            None => ErrorCode::Failed,
        };
        Self::new(code, cause.summary())
    }
}

/// Passes on the result of a body that runs in `scope` or below it, unless that is an error and
/// the scope is closing. The interrupt is then on its way from another thread, and the refusal
/// that got ahead of it would make a clean close report a failure.
pub(crate) async fn unless_interrupted<T, E>(scope: &Scope, result: Result<T, E>) -> Result<T, E> {
    if result.is_err() && scope.is_closing() {
        return std::future::pending().await;
    }
    result
}
