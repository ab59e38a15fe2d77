/// A model call's failure that the agent can do something about.
///
/// A [`Model`](crate::Model) returns it as its error, with or without added context.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ModelError {
    kind: ModelErrorKind,
    message: String,
    context_size: Option<u64>,
}

/// The kind of a [`ModelError`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelErrorKind {
    /// The request does not fit the context. The agent compacts, and asks once more.
    ContextOverflow,
    /// The token limit cut off a reply that had tool calls. The agent tells the model, and
    /// continues.
    TruncatedToolCall,
    /// The reply had no text and no call. The agent keeps its earlier answer, if it has one.
    Empty,
    /// The reply was refused or cut short, and asking again would not help.
    Unfinished,
}

impl ModelError {
    /// An error with a message for people.
    pub fn new(kind: ModelErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), context_size: None }
    }

    /// Adds the size of the context in tokens, where an overflow has shown it.
    #[must_use]
    pub fn with_context_size(mut self, tokens: Option<u64>) -> Self {
        self.context_size = tokens;
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ModelErrorKind {
        self.kind
    }

    /// The size of the context in tokens, if the error says.
    pub fn context_size(&self) -> Option<u64> {
        self.context_size
    }
}
