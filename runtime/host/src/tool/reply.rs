use futures::FutureExt;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Error, ErrorCode};

/// What a tool's handler returns.
///
/// A JSON object is the result as it is. Text becomes `{"text": …}`, and any other value
/// `{"value": …}`.
pub struct Reply(pub(super) Step);

pub(super) enum Step {
    Done(ToolResult),
    Later(BoxFuture<'static, anyhow::Result<Reply>>),
}

impl Reply {
    /// A result made of `value`'s fields.
    pub fn json(value: &impl Serialize) -> anyhow::Result<Self> {
        Ok(serde_json::to_value(value)?.into())
    }

    /// A reply that the host completes: the way to wait on jobs.
    ///
    /// `rest` runs outside the plugin's generation, so a long wait neither delays a rebuild nor is
    /// cut off by one. For the same reason it must not use the plugin's resources.
    pub fn later<R: Into<Self>>(
        rest: impl Future<Output = anyhow::Result<R>> + Send + 'static,
    ) -> Self {
        Self(Step::Later(rest.map(|reply| reply.map(R::into)).boxed()))
    }
}

impl From<ToolResult> for Reply {
    fn from(result: ToolResult) -> Self {
        Self(Step::Done(result))
    }
}

impl From<Value> for Reply {
    fn from(value: Value) -> Self {
        ToolResult::new(value, false).into()
    }
}

impl From<String> for Reply {
    fn from(text: String) -> Self {
        Value::String(text).into()
    }
}

impl From<&str> for Reply {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<()> for Reply {
    fn from((): ()) -> Self {
        json!({}).into()
    }
}

impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.0 {
            Step::Done(result) => result.fmt(f),
            Step::Later(_) => f.write_str("Later"),
        }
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
    /// A result whose output is made an object, as for a [`Reply`].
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
