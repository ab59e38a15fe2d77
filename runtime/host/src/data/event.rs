use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    ApprovalStatus, JobStatus, JobUpdate, Notice, Outcome, PluginMessage, Rebuild, ToolUse, Usage,
};
use crate::base::{JobId, SessionId, WakeId};

/// Something that happened in a session. It serialises as one object with a `type`.
///
/// A subagent's text, tool calls and notices also appear among its parent's events, under the
/// subagent's own `session`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// A query began.
    #[non_exhaustive]
    Started {
        /// The session that answers it.
        session: SessionId,
    },
    /// A piece of a model's reply.
    #[non_exhaustive]
    Text {
        /// The session that speaks.
        session: SessionId,
        /// The piece, to be joined to the one before.
        text: String,
    },
    /// A model asked for a tool.
    #[non_exhaustive]
    ToolCall {
        /// The session that calls.
        session: SessionId,
        /// Pairs the call with its result.
        call: String,
        /// The tool's name.
        tool: String,
        /// The arguments.
        input: Value,
    },
    /// A tool answered.
    #[non_exhaustive]
    ToolResult {
        /// The session that called.
        session: SessionId,
        /// Pairs the result with its call.
        call: String,
        /// The tool's name.
        tool: String,
        /// The result.
        output: Value,
        /// Whether the call was refused or failed.
        is_error: bool,
    },
    /// A job's end was recorded in the conversation.
    Notice(Box<Notice>),
    /// A scheduled wake was recorded in the conversation.
    #[non_exhaustive]
    Woken {
        /// The session that was woken.
        session: SessionId,
        /// The wake that fired.
        wake: WakeId,
        /// Its prompt.
        text: String,
    },
    /// A turn ended, but its answer is held back because it may not be final. The conversation so
    /// far is stored.
    #[non_exhaustive]
    Held {
        /// The tasks that hold it.
        jobs: Vec<JobId>,
    },
    /// The location's plugins were rebuilt, or one of them has failed or changed its tools.
    Plugins(Box<Rebuild>),
    /// Trouble that does not end the query.
    #[non_exhaustive]
    Warning {
        /// The session concerned.
        session: SessionId,
        /// What is wrong.
        message: String,
    },
    /// A backend's own message, which has no other form here.
    #[non_exhaustive]
    Backend {
        /// The session concerned.
        session: SessionId,
        /// The message as it came.
        message: Value,
    },
    /// A turn began. Not part of a query's stream.
    #[non_exhaustive]
    TurnStarted {
        /// The session concerned.
        session: SessionId,
    },
    /// A turn ended. Not part of a query's stream, where this answer may be stale.
    #[non_exhaustive]
    TurnEnded {
        /// The session concerned.
        session: SessionId,
        /// The turn's answer, or what went wrong.
        text: String,
        /// Whether the turn failed or was interrupted.
        is_error: bool,
    },
    /// A job's result was stored. The agent is told later. Not part of a query's stream.
    JobEnded(Box<JobStatus>),
    /// Events before this one are no longer kept for replay. Not part of a query's stream.
    #[non_exhaustive]
    Gap {},
    /// How a query ended. It is the query's last event, and comes exactly once.
    Result(Box<Outcome>),
    /// An update about a running job was recorded in the conversation.
    JobUpdate(Box<JobUpdate>),
    /// A model call is being retried. Discard the text that was streamed since that call began.
    #[non_exhaustive]
    Retry {
        /// The session that calls.
        session: SessionId,
        /// What went wrong.
        message: String,
    },
    /// The model now sees a summary in place of the older messages. The store keeps them all.
    #[non_exhaustive]
    Compacted {
        /// The session concerned.
        session: SessionId,
        /// The estimated size of a request before.
        tokens_before: u64,
        /// The estimated size of a request now.
        tokens_after: u64,
    },
    /// A model call has added to what the session has cost.
    #[non_exhaustive]
    Usage {
        /// The session whose events these are, also if a subagent made the call.
        session: SessionId,
        /// The running total, as [`Session::usage`](crate::Session::usage) gives it.
        usage: Usage,
    },
    /// A call waits for approval, or has stopped waiting.
    Approval(Box<ApprovalStatus>),
    /// A plugin's message was recorded in the conversation.
    PluginMessage(Box<PluginMessage>),
    /// What an event deserialises as if its `type` is from a later release. A host never emits it.
    #[serde(other)]
    Unknown,
}

impl Event {
    /// An [`Event::Text`].
    pub fn text(session: &SessionId, text: impl Into<String>) -> Self {
        Self::Text { session: session.clone(), text: text.into() }
    }

    /// An [`Event::ToolCall`].
    pub fn tool_call(session: &SessionId, call: &ToolUse) -> Self {
        let ToolUse { id: call, tool, input } = call.clone();
        Self::ToolCall { session: session.clone(), call, tool, input }
    }

    /// An [`Event::ToolResult`].
    pub fn tool_result(session: &SessionId, call: &ToolUse, output: Value, is_error: bool) -> Self {
        let (call, tool) = (call.id.clone(), call.tool.clone());
        Self::ToolResult { session: session.clone(), call, tool, output, is_error }
    }

    /// An [`Event::Warning`].
    pub fn warning(session: &SessionId, message: impl Into<String>) -> Self {
        Self::Warning { session: session.clone(), message: message.into() }
    }

    /// An [`Event::Retry`].
    pub fn retry(session: &SessionId, message: impl Into<String>) -> Self {
        Self::Retry { session: session.clone(), message: message.into() }
    }

    /// An [`Event::Compacted`].
    pub fn compacted(session: &SessionId, tokens_before: u64, tokens_after: u64) -> Self {
        Self::Compacted { session: session.clone(), tokens_before, tokens_after }
    }

    /// An [`Event::Backend`].
    pub fn backend(session: &SessionId, message: Value) -> Self {
        Self::Backend { session: session.clone(), message }
    }

    /// Roughly the memory that the event holds, to bound queues by size.
    pub(crate) fn weight(&self) -> usize {
        256 + match self {
            Self::Text { text, .. }
            | Self::Woken { text, .. }
            | Self::TurnEnded { text, .. }
            | Self::Retry { message: text, .. }
            | Self::Warning { message: text, .. } => text.len(),
            Self::ToolCall { input: value, .. }
            | Self::ToolResult { output: value, .. }
            | Self::Backend { message: value, .. } => weight_of(value),
            Self::Approval(approval) => weight_of(&approval.call.input),
            Self::JobUpdate(update) => update.text.len(),
            Self::PluginMessage(message) => message.text.len(),
            Self::Notice(notice) => notice.text.len(),
            Self::Result(outcome) => outcome.text.len(),
            _ => 0,
        }
    }
}

pub(crate) fn weight_of(value: &Value) -> usize {
    match value {
        Value::String(text) => 8 + text.len(),
        Value::Array(items) => 8 + items.iter().map(weight_of).sum::<usize>(),
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| key.len() + weight_of(value)).sum()
        }
        _ => 8,
    }
}
