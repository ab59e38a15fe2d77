use serde::{Deserialize, Serialize};

use super::{Approval, ApprovalRequest, ToolUse};
use crate::base::{ApprovalId, SessionId};

/// A request for approval, and what has become of it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ApprovalStatus {
    /// What to [answer](crate::Session::answer_approval) it by.
    pub id: ApprovalId,
    /// The session that calls, which may be a subagent's.
    pub session: SessionId,
    /// The call, with the arguments that it will run with.
    pub call: ToolUse,
    /// Why it needs approval.
    pub reason: String,
    /// As in [`ApprovalRequest::needs_person`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_person: bool,
    /// Whether it has an answer, and which.
    pub state: ApprovalState,
    /// What the caller of a denied call is told.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

/// Where a request for approval stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ApprovalState {
    /// It waits for an answer.
    Pending,
    /// The call may run.
    Allowed,
    /// The call is refused.
    Denied,
    /// The call was cancelled before there was an answer.
    Withdrawn,
}

impl ApprovalStatus {
    pub(crate) fn pending(request: ApprovalRequest) -> Self {
        let ApprovalRequest { session, call, reason, needs_person } = request;
        let (id, state) = (ApprovalId::random(), ApprovalState::Pending);
        Self { id, session, call, reason, needs_person, state, message: None }
    }

    pub(crate) fn request(&self) -> ApprovalRequest {
        let Self { session, call, reason, needs_person, .. } = self.clone();
        ApprovalRequest { session, call, reason, needs_person }
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.state == ApprovalState::Pending
    }

    pub(crate) fn answer(&self) -> Option<Approval> {
        match self.state {
            ApprovalState::Pending => None,
            ApprovalState::Allowed => Some(Approval::Allow),
            _ => Some(Approval::Deny(self.message.clone().unwrap_or_default())),
        }
    }

    pub(crate) fn set_answer(&mut self, answer: Approval) {
        (self.state, self.message) = match answer {
            Approval::Allow => (ApprovalState::Allowed, None),
            Approval::Deny(message) => (ApprovalState::Denied, Some(message)),
        };
    }
}
