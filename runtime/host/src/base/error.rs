use std::fmt::Display;
use std::sync::Arc;

use scopetree::{Cause, Refusal};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{SessionId, shorten};

/// A refusal or failure, with a code for programs and a message for people.
///
/// Returned from a tool, it reaches the caller as `error.code` and `error.message`.
///
/// The message is complete by itself. [`source`](std::error::Error::source) leads to the error
/// behind it, if there is one. Two errors are equal if their codes and messages are.
#[derive(Debug, Clone)]
pub struct Error {
    code: ErrorCode,
    message: String,
    source: Option<Arc<anyhow::Error>>,
}

impl Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.source {
            Some(source) => Some(anyhow::Error::as_ref(source)),
            None => (self.code == ErrorCode::Closed).then_some(&Refusal as _),
        }
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.code == other.code && self.message == other.message
    }
}

impl Eq for Error {}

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
    /// The session, location or host is closing. It counts as a [`Refusal`], so code that is being
    /// closed itself can pass it up with `?`.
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
        Self { code, message: message.to_string(), source: None }
    }

    /// Keeps `source` as the error behind this one.
    #[must_use]
    pub fn with_source(mut self, source: impl Into<anyhow::Error>) -> Self {
        self.source = Some(Arc::new(source.into()));
        self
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
        Self::new(ErrorCode::Store, format!("the store failed: {}", describe(&error)))
            .with_source(error)
    }

    pub(crate) fn to_json(&self) -> Value {
        json!({ "error": { "code": self.code, "message": self.message } })
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        let message = cause.summary();
        let code = match cause.find::<Self>() {
            Some(error) if error.message == message => return error.clone(),
            Some(error) => error.code,
            None if cause.is_closed() => ErrorCode::Closed,
            None if cause.is_interrupted() || cause.is_timeout() => ErrorCode::Cancelled,
            None => ErrorCode::Failed,
        };
        Self::new(code, message).with_source(cause)
    }
}

/// Formats an error and its sources as `{error:#}` does, but without repetition: the text of an
/// [`Error`], a [`Cause`] or a [`CloseError`](scopetree::CloseError) already includes its sources.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for link in error.chain() {
        parts.push(link.to_string());
        if link.is::<Error>() || link.is::<Cause>() || link.is::<scopetree::CloseError>() {
            break;
        }
    }
    parts.join(": ")
}
