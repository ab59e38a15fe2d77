use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use scopetree::Scope;

use crate::{Event, Link, Message, Session, ToolSpec};

/// What a [`Model`](crate::Model) is asked.
///
/// A backend or a tool builds one with [`new`](Self::new). A model that wraps another changes a
/// clone, which borrows whatever it leaves as it was:
///
/// ```
/// use scopetree_host::{Model, ModelReply, ModelRequest, async_trait};
///
/// struct Terse<M>(M);
///
/// #[async_trait]
/// impl<M: Model> Model for Terse<M> {
///     async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
///         let system = format!("{}\n\nAnswer in one line.", request.system());
///         self.0.respond(&request.clone().with_system(system)).await
///     }
///
///     fn context_size(&self) -> Option<u64> {
///         self.0.context_size()
///     }
/// }
/// ```
#[derive(Debug, Clone)]
pub struct ModelRequest<'a> {
    session: &'a Session,
    scope: &'a Scope,
    link: Option<&'a Link>,
    system: Cow<'a, str>,
    messages: Cow<'a, [Message]>,
    tools: Cow<'a, [ToolSpec]>,
    /// Shared with clones, so that the first caller knows what a wrapped model has shown.
    streamed: Arc<AtomicBool>,
}

impl<'a> ModelRequest<'a> {
    /// An empty request on behalf of `session`, made by code that runs in `scope`.
    ///
    /// Its reply is not streamed as events unless you call [`shown_through`](Self::shown_through).
    pub fn new(session: &'a Session, scope: &'a Scope) -> Self {
        Self {
            session,
            scope,
            link: None,
            system: Cow::default(),
            messages: Cow::default(),
            tools: Cow::default(),
            streamed: Arc::default(),
        }
    }

    /// Emits the reply's text and any warnings as events of the backend's session.
    #[must_use]
    pub fn shown_through(mut self, link: &'a Link) -> Self {
        self.link = Some(link);
        self
    }

    /// Replaces the system prompt.
    #[must_use]
    pub fn with_system(mut self, system: impl Into<Cow<'a, str>>) -> Self {
        self.system = system.into();
        self
    }

    /// Replaces the conversation. Nothing that is stored changes.
    #[must_use]
    pub fn with_messages(mut self, messages: impl Into<Cow<'a, [Message]>>) -> Self {
        self.messages = messages.into();
        self
    }

    /// Replaces the tools on offer.
    #[must_use]
    pub fn with_tools(mut self, tools: impl Into<Cow<'a, [ToolSpec]>>) -> Self {
        self.tools = tools.into();
        self
    }

    /// The session that asks.
    pub fn session(&self) -> &Session {
        self.session
    }

    /// The scope of the code that asks, such as a turn's.
    pub fn scope(&self) -> &Scope {
        self.scope
    }

    /// The system prompt, with the active plugins' instructions.
    pub fn system(&self) -> &str {
        &self.system
    }

    /// The conversation. Each tool call is followed by its result, in the order of the calls.
    ///
    /// Results are whole. Send their [brief form](crate::brief), which the agent counts on when
    /// it judges whether the conversation fits the context.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// The tools on offer.
    pub fn tools(&self) -> &[ToolSpec] {
        &self.tools
    }

    /// Shows a piece of the reply as it arrives, waiting while the consumer is behind.
    ///
    /// The reply must still hold the whole text. If nothing was streamed, it is shown in one piece.
    pub async fn stream_text(&self, piece: &str) {
        if let Some(link) = self.link.filter(|_| !piece.is_empty()) {
            self.streamed.store(true, Ordering::Relaxed);
            link.emit(Event::text(self.session.id(), piece)).await;
        }
    }

    /// Whether this request or a clone of it has [shown](Self::stream_text) any text.
    pub fn has_streamed(&self) -> bool {
        self.streamed.load(Ordering::Relaxed)
    }

    /// Reports that the model is about to retry this call, and why. Consumers should discard the
    /// text that was streamed so far.
    pub async fn report_retry(&self, message: &str) {
        self.warn(message).await;
        if let Some(link) = self.link {
            self.streamed.store(false, Ordering::Relaxed);
            link.emit(Event::retry(self.session.id(), message)).await;
        }
    }

    /// Tells the user of trouble that is not the answer. A request that is not shown logs it.
    pub async fn warn(&self, message: &str) {
        match self.link {
            Some(link) => link.emit(Event::warning(self.session.id(), message)).await,
            None => tracing::warn!(session = %self.session.id(), "{message}"),
        }
    }
}
