use futures::FutureExt;
use futures::future::BoxFuture;
use serde::Serialize;
use serde_json::{Value, json};

use crate::data::ToolResult;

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
    /// `rest` does not count as the plugin's code, so a long wait neither delays a rebuild nor is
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
