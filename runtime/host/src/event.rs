use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{JobId, JobStatus, Notice, Rebuild, SessionId, ToolUse, WakeId};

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
    /// A turn ended, but its answer is held. The conversation so far is stored.
    #[non_exhaustive]
    Held {
        /// The tasks that hold it.
        jobs: Vec<JobId>,
    },
    /// The location's plugins were rebuilt.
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
    /// A job's end was stored; the agent hears of it later. Not part of a query's stream.
    JobEnded(Box<JobStatus>),
    /// Events before this one are no longer kept for replay. Not part of a query's stream.
    #[non_exhaustive]
    Gap {},
    /// A query's terminal: its last event, exactly once.
    Result(Box<Outcome>),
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
            | Self::Warning { message: text, .. } => text.len(),
            Self::ToolCall { input: value, .. }
            | Self::ToolResult { output: value, .. }
            | Self::Backend { message: value, .. } => weight_of(value),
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

/// How a query ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The session that answered.
    pub session: SessionId,
    /// The last turn's answer, or what went wrong.
    pub text: String,
    /// Whether that turn failed, or no turn finished.
    pub is_error: bool,
    /// Why the query ended. Anything but `Settled` means that `text` may be stale.
    pub released: Released,
    /// The tasks that were still live. All but detached ones were stopped, unless the session was
    /// only [interrupted](crate::Session::interrupt).
    pub abandoned: Vec<JobId>,
    /// What the query cost, subagents included.
    pub usage: Usage,
    /// Why the backend ended, if it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Outcome {
    /// Whether this is a finished answer: settled, and not an error.
    pub fn is_success(&self) -> bool {
        self.released == Released::Settled && !self.is_error
    }
}

/// Why a query gave its terminal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Released {
    /// No task was live and no turn was owed.
    Settled,
    /// The ceiling ran out.
    Ceiling,
    /// The tasks drained, and no turn began within the drain grace.
    DrainGrace,
    /// The backend ended.
    Ended,
    /// The session was interrupted or closed, or the query was cancelled.
    Interrupted,
}

/// What model calls cost.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// Tokens read.
    pub input_tokens: u64,
    /// Tokens written.
    pub output_tokens: u64,
    /// The price in US dollars, if the backend reports one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cost_usd: Option<f64>,
}

impl Usage {
    /// A count of tokens, without a price.
    pub fn new(input_tokens: u64, output_tokens: u64) -> Self {
        Self { input_tokens, output_tokens, cost_usd: None }
    }
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
        self.cost_usd = self.cost_usd.into_iter().chain(more.cost_usd).reduce(|a, b| a + b);
    }
}
