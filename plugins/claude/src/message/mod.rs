//! The CLI's messages. Fields are read one by one, so a strange one never costs the whole message.

mod snapshot;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::snapshot::BackgroundTask;
pub(crate) use self::snapshot::{hook_tasks, wakes};

/// One message from the CLI. It keeps every field, and serialises as it came.
///
/// ```
/// use scopetree_claude::{Kind, Message};
///
/// // As in an `Event::Backend`.
/// let message = Message::from(serde_json::json!({
///     "type": "result", "subtype": "success", "is_error": true, "result": "API Error", "new": 1,
/// }));
/// assert!(matches!(message.kind(), Kind::Result(result) if result.is_error));
/// assert_eq!(message.raw()["new"], 1);
/// ```
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Message(Value);

/// What a [`Message`] says.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Kind<'a> {
    /// A turn begins.
    #[non_exhaustive]
    Init {
        /// The CLI's own id for the conversation.
        session_id: Option<&'a str>,
        /// The CLI's version.
        version: Option<&'a str>,
    },
    /// Part of a model's reply.
    Assistant(Content<'a>),
    /// What a model is told, such as a tool's result.
    User(Content<'a>),
    /// All the live background tasks. `None` is a malformed list, which says nothing about them.
    Tasks(Option<Vec<BackgroundTask<'a>>>),
    /// A background task has ended. Another turn may follow, or not.
    #[non_exhaustive]
    TaskEnded {
        /// The task.
        id: &'a str,
        /// `completed`, `failed` or `stopped`.
        status: &'a str,
        /// A subagent's report, or a line about a shell.
        summary: &'a str,
    },
    /// The CLI's state has changed.
    State(SessionState),
    /// A turn has ended. Only the query's own terminal says that no other follows.
    Result(TurnResult<'a>),
    /// Anything else; see [`Message::raw`].
    Other,
}

/// What the CLI is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SessionState {
    /// It works.
    Running,
    /// It waits for a permission.
    RequiresAction,
    /// It owes no turn, although tasks may be live.
    Idle,
}

/// The body of an `assistant` or a `user` message.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Content<'a> {
    /// The subagent whose conversation this belongs to, if not the main agent's.
    pub subagent: Option<&'a str>,
    /// Its parts.
    pub blocks: Vec<Block<'a>>,
}

/// One part of a [`Content`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Block<'a> {
    /// Text.
    Text(&'a str),
    /// A call of a tool.
    #[non_exhaustive]
    ToolUse {
        /// Pairs the call with its result.
        id: &'a str,
        /// The tool.
        name: &'a str,
        /// The arguments.
        input: &'a Value,
    },
    /// A tool's result.
    #[non_exhaustive]
    ToolResult {
        /// The call that it answers.
        id: &'a str,
        /// Text, or a list of blocks.
        content: &'a Value,
        /// Whether the call was refused or failed.
        is_error: bool,
    },
    /// Anything else, such as thinking.
    Other(&'a Value),
}

/// How a turn ended.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TurnResult<'a> {
    /// The answer. It is empty after some errors.
    pub text: &'a str,
    /// Whether the turn failed. An API error has this set although its `subtype` is `success`.
    pub is_error: bool,
    /// Such as `success` or `error_max_turns`.
    pub subtype: &'a str,
    /// What went wrong, where `text` does not say.
    pub errors: Vec<&'a str>,
    /// Whether no model ran and there is nothing to say, as when two notices share the next turn.
    pub is_blank: bool,
    /// The conversation's cost so far in US dollars, subagents included. Never add these up.
    pub total_cost_usd: Option<f64>,
}

impl Message {
    /// The message as it came.
    pub fn raw(&self) -> &Value {
        &self.0
    }

    /// What it says.
    pub fn kind(&self) -> Kind<'_> {
        let raw = &self.0;
        match (text(raw, "type"), text(raw, "subtype")) {
            ("assistant", _) => Kind::Assistant(Content::of(raw)),
            ("user", _) => Kind::User(Content::of(raw)),
            ("result", _) => Kind::Result(TurnResult::of(raw)),
            ("system", "init") => Kind::Init {
                session_id: raw["session_id"].as_str(),
                version: raw["claude_code_version"].as_str(),
            },
            ("system", "background_tasks_changed") => Kind::Tasks(snapshot::tasks(&raw["tasks"])),
            ("system", "task_notification") => Kind::TaskEnded {
                id: text(raw, "task_id"),
                status: text(raw, "status"),
                summary: text(raw, "summary"),
            },
            ("system", "session_state_changed") => match text(raw, "state") {
                "running" => Kind::State(SessionState::Running),
                "requires_action" => Kind::State(SessionState::RequiresAction),
                "idle" => Kind::State(SessionState::Idle),
                _ => Kind::Other,
            },
            _ => Kind::Other,
        }
    }
}

impl From<Value> for Message {
    fn from(raw: Value) -> Self {
        Self(raw)
    }
}

impl From<Message> for Value {
    fn from(message: Message) -> Self {
        message.0
    }
}

impl<'a> Content<'a> {
    fn of(raw: &'a Value) -> Self {
        let started_by = raw["parent_tool_use_id"].as_str();
        let blocks = match &raw["message"]["content"] {
            Value::Array(blocks) => blocks.iter().map(Block::of).collect(),
            Value::String(text) => vec![Block::Text(text)],
            other => vec![Block::Other(other)],
        };
        Self { subagent: started_by.map(|call| raw["agent_id"].as_str().unwrap_or(call)), blocks }
    }
}

impl<'a> Block<'a> {
    fn of(raw: &'a Value) -> Self {
        match text(raw, "type") {
            "text" => Self::Text(text(raw, "text")),
            "tool_use" => {
                Self::ToolUse { id: text(raw, "id"), name: text(raw, "name"), input: &raw["input"] }
            }
            "tool_result" => Self::ToolResult {
                id: text(raw, "tool_use_id"),
                content: &raw["content"],
                is_error: raw["is_error"] == true,
            },
            _ => Self::Other(raw),
        }
    }
}

impl<'a> TurnResult<'a> {
    fn of(raw: &'a Value) -> Self {
        let (answer, subtype) = (text(raw, "result"), text(raw, "subtype"));
        let is_error = raw["is_error"].as_bool().unwrap_or(subtype != "success");
        let errors = raw["errors"].as_array().into_iter().flatten().filter_map(Value::as_str);
        Self {
            text: answer,
            is_error,
            subtype,
            errors: errors.collect(),
            is_blank: !is_error && answer.is_empty() && raw["num_turns"] == 0,
            total_cost_usd: raw["total_cost_usd"].as_f64(),
        }
    }
}

/// A field's text, or none at all.
pub(crate) fn text<'a>(object: &'a Value, field: &str) -> &'a str {
    object[field].as_str().unwrap_or_default()
}
