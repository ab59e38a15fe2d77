use std::path::PathBuf;

use crate::base::SessionId;

/// Selects stored top-level sessions. By default it selects them all.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct SessionQuery {
    /// Only those of this location.
    pub cwd: Option<PathBuf>,
    /// With `Some(true)`, only those that have a message or a backend state. With `Some(false)`,
    /// only those that have neither, such as the sessions of an MCP server.
    pub has_conversation: Option<bool>,
    /// Only those with a job that is running or unread.
    pub with_pending_jobs: bool,
    /// Only those that are listed after the one with this `used_ms` and id: the next page.
    pub after: Option<(u64, SessionId)>,
    /// At most this many, the most recently used first.
    pub newest: Option<usize>,
}

impl SessionQuery {
    /// Every top-level session.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`cwd`](#structfield.cwd).
    pub fn cwd(self, cwd: impl Into<PathBuf>) -> Self {
        Self { cwd: Some(cwd.into()), ..self }
    }

    /// Sets [`has_conversation`](#structfield.has_conversation) to `Some(false)`.
    pub fn without_conversation(self) -> Self {
        Self { has_conversation: Some(false), ..self }
    }

    /// Sets [`has_conversation`](#structfield.has_conversation) to `Some(true)`.
    pub fn with_conversation(self) -> Self {
        Self { has_conversation: Some(true), ..self }
    }

    /// Sets [`after`](#structfield.after).
    pub fn after(self, used_ms: u64, session: &SessionId) -> Self {
        Self { after: Some((used_ms, session.clone())), ..self }
    }

    /// Sets [`with_pending_jobs`](#structfield.with_pending_jobs).
    pub fn with_pending_jobs(self) -> Self {
        Self { with_pending_jobs: true, ..self }
    }

    /// Sets [`newest`](#structfield.newest).
    pub fn newest(self, count: usize) -> Self {
        Self { newest: Some(count), ..self }
    }
}
