use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;

use super::ModelRequest;
use crate::{ToolUse, Usage};

/// A language model, as the [`Agent`](crate::Agent) loop calls it.
#[async_trait]
pub trait Model: Send + Sync + 'static {
    /// Makes one model call. An interrupt drops the future.
    ///
    /// An error fails the turn, so retry transient failures here. A reply that was cut short must
    /// be an error. The agent can recover from a [`ModelError`](crate::ModelError).
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply>;

    /// The model's name in traces: `PROVIDER::NAME`, or just a name.
    fn qualified_name(&self) -> Option<&str> {
        None
    }

    /// How many tokens its context holds, if that is known. The agent compacts before it is full.
    fn context_size(&self) -> Option<u64> {
        None
    }

    /// Whether it reads a message's [images](crate::Message::images). If not, which is the
    /// default, its session refuses to store any.
    fn reads_images(&self) -> bool {
        false
    }

    /// Whether the model knows in advance that it cannot say what its calls cost in dollars. See
    /// [`Backend::lacks_price`](crate::Backend::lacks_price).
    fn lacks_price(&self) -> bool {
        false
    }
}

#[async_trait]
impl<M: Model + ?Sized> Model for Arc<M> {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        M::respond(self, request).await
    }

    fn qualified_name(&self) -> Option<&str> {
        M::qualified_name(self)
    }

    fn context_size(&self) -> Option<u64> {
        M::context_size(self)
    }

    fn reads_images(&self) -> bool {
        M::reads_images(self)
    }

    fn lacks_price(&self) -> bool {
        M::lacks_price(self)
    }
}

/// What a [`Model`] answers. A reply without tool calls ends the turn.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelReply {
    /// All of its text.
    pub text: String,
    /// Tools to call. They run concurrently.
    pub calls: Vec<ToolUse>,
    /// What this one call cost.
    pub usage: Usage,
    /// Stored with the message and handed back in later requests.
    pub provider_data: Option<Value>,
}

impl ModelReply {
    /// A reply of text alone.
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// A reply that calls one tool.
    pub fn call(tool: impl Into<String>, input: Value) -> Self {
        Self::default().and_call(tool, input)
    }

    /// Adds a tool call.
    #[must_use]
    pub fn and_call(mut self, tool: impl Into<String>, input: Value) -> Self {
        self.calls.push(ToolUse::new(tool, input));
        self
    }
}
