//! What passes between a caller, the hooks and a tool.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::ToolUse;
use crate::base::{Error, ErrorCode, SessionId};

/// How a tool is presented to a model.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolSpec {
    /// Up to 64 ASCII letters, digits, `_` and `-`.
    pub name: String,
    /// What it does, and when to use it.
    pub description: String,
    /// The JSON Schema of its arguments, which are an object.
    pub input_schema: Value,
    /// Whether it changes nothing. It is a hint for clients, and is not enforced.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
}

impl ToolSpec {
    /// A spec, which is checked when its tool is registered.
    pub fn new(
        name: impl Into<String>,
        description: impl Into<String>,
        input_schema: Value,
    ) -> Self {
        Self { name: name.into(), description: description.into(), input_schema, read_only: false }
    }

    /// A provider rejects the whole request over one bad tool, so none may get in.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        let name = &self.name;
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        if !(1..=64).contains(&name.len()) || !name.bytes().all(allowed) {
            let rule = "1 to 64 ASCII letters, digits, `_` and `-`";
            return Err(Error::invalid(format!("the tool name {name:?} must be {rule}")));
        }
        if self.input_schema["type"] != "object" {
            return Err(Error::invalid(format!(
                "the arguments of tool {name:?} must be an object or a struct"
            )));
        }
        Ok(())
    }
}

/// The result of a tool call.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolResult {
    /// A JSON object. For a refusal it has `error.code` and `error.message`.
    pub output: Value,
    /// Whether the call was refused or failed.
    pub is_error: bool,
}

impl ToolResult {
    /// A result whose output is made an object, as for a [`Reply`](crate::Reply).
    pub fn new(output: Value, is_error: bool) -> Self {
        let output = match output {
            Value::Object(_) => output,
            Value::String(text) => json!({ "text": text }),
            other => json!({ "value": other }),
        };
        Self { output, is_error }
    }

    /// The code of a refusal.
    pub fn error_code(&self) -> Option<ErrorCode> {
        ErrorCode::deserialize(&self.output["error"]["code"]).ok().filter(|_| self.is_error)
    }
}

impl From<Error> for ToolResult {
    fn from(error: Error) -> Self {
        Self { output: error.to_json(), is_error: true }
    }
}

/// What a hook decides about a call.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Decision {
    /// This hook has no objection.
    Allow,
    /// Refuse the call, and tell the caller why.
    Deny(String),
    /// Go on with these arguments.
    Rewrite(Value),
    /// If no later hook denies it, ask the session's approver about the final arguments.
    /// Without an approver the call is refused, for this reason.
    Ask(String),
}

/// A call that waits for an approver.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ApprovalRequest {
    /// The session that calls, which may be a subagent's.
    pub session: SessionId,
    /// The call, with the arguments that it will run with.
    pub call: ToolUse,
    /// Why it needs approval.
    pub reason: String,
    /// Whether the backend wants a person to decide this very call, and not a standing rule.
    pub needs_person: bool,
}

/// An approver's answer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Approval {
    /// Run the call.
    Allow,
    /// Refuse it, and tell the caller why.
    Deny(String),
}

/// A call of a backend's own tool that may go ahead.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Checked {
    /// The arguments to use.
    pub input: Value,
    /// Whether the approver agreed to them, and so need not be asked again.
    pub approved: bool,
}
