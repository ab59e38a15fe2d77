use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use scopetree::Scope;
use serde_json::Value;

use crate::{Event, Link, Message, Session, ToolSpec, ToolUse, Usage};

/// A language model, as the [`Agent`](crate::Agent) loop calls it.
#[async_trait]
pub trait Model: Send + Sync + 'static {
    /// Makes one model call. An interrupt drops the future.
    ///
    /// An error ends the turn with an error terminal, so retry what is worth retrying here.
    /// A reply that was cut short must be an error.
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply>;
}

#[async_trait]
impl<M: Model + ?Sized> Model for Arc<M> {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        M::respond(self, request).await
    }
}

/// What a [`Model`] is asked.
#[derive(Debug)]
pub struct ModelRequest<'a> {
    pub(crate) link: &'a Link,
    pub(crate) scope: &'a Scope,
    pub(crate) system: &'a str,
    pub(crate) messages: &'a [Message],
    pub(crate) tools: &'a [ToolSpec],
    pub(crate) streamed: AtomicBool,
}

impl ModelRequest<'_> {
    /// The session that asks.
    pub fn session(&self) -> &Session {
        self.link.session()
    }

    /// The turn's scope.
    pub fn scope(&self) -> &Scope {
        self.scope
    }

    /// The system prompt, with the active plugins' instructions.
    pub fn system(&self) -> &str {
        self.system
    }

    /// The conversation. Each tool call is followed by its result, in the order of the calls.
    pub fn messages(&self) -> &[Message] {
        self.messages
    }

    /// The tools on offer.
    pub fn tools(&self) -> &[ToolSpec] {
        self.tools
    }

    /// Shows a piece of the reply as it arrives, waiting while the consumer is behind.
    ///
    /// The reply must still hold the whole text. If nothing was streamed, it is shown in one piece.
    pub async fn stream_text(&self, piece: &str) {
        if !piece.is_empty() {
            self.streamed.store(true, Ordering::Relaxed);
            self.link.emit(Event::text(self.session().id(), piece)).await;
        }
    }

    /// Tells the user of trouble that is not the answer, such as a retry.
    pub async fn warn(&self, message: &str) {
        self.link.emit(Event::warning(self.session().id(), message)).await;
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
