use std::io;

use axum::body::Body;
use axum::response::Response;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::Format;

/// What the provider sends back. Every reply reports 10 input and 5 output tokens.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Answer {
    pub(super) reasoning: Option<String>,
    pub(super) text: String,
    pub(super) calls: Vec<Call>,
    pub(super) end: End,
    whole: Option<(u16, String)>,
    headers: Vec<(&'static str, String)>,
}

#[derive(Debug, Clone)]
pub(super) struct Call {
    pub(super) id: Option<String>,
    pub(super) tool: String,
    pub(super) arguments: String,
}

/// How a stream ends, once its text and calls are out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum End {
    /// As it should.
    #[default]
    Complete,
    /// In good order, saying that the token limit was reached.
    TokenLimit,
    /// In good order, saying that a content filter stopped it.
    Filtered,
    /// With an error event that says the server is overloaded.
    Overloaded,
    /// The HTTP body ends properly, but the last events are missing.
    Cut,
    /// The connection breaks.
    Broken,
    /// Never: the connection stays open and silent.
    Stalled,
}

impl Answer {
    /// A reply of text, streamed in pieces.
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// A reply that calls a tool.
    pub fn call(tool: &str, input: Value) -> Self {
        Self::default().and_call(tool, input)
    }

    /// An HTTP error in the format's own shape.
    pub fn status(status: u16, message: impl Into<String>) -> Self {
        let error = json!({"type": "error", "error": {"type": "error", "message": message.into()}});
        Self::raw(status, error.to_string())
    }

    /// Any status and body.
    pub fn raw(status: u16, body: impl Into<String>) -> Self {
        Self { whole: Some((status, body.into())), ..Self::default() }
    }

    /// Adds a tool call.
    pub fn and_call(self, tool: &str, input: Value) -> Self {
        self.and_raw_call(tool, &input.to_string())
    }

    /// Adds a tool call whose arguments need not be JSON.
    pub fn and_raw_call(mut self, tool: &str, arguments: &str) -> Self {
        self.calls.push(Call { id: None, tool: tool.to_owned(), arguments: arguments.to_owned() });
        self
    }

    /// Chooses the id of the call that was added last.
    pub fn with_id(mut self, id: &str) -> Self {
        self.calls.last_mut().expect("a call").id = Some(id.to_owned());
        self
    }

    /// Reasons before replying: a signed thinking block, or `reasoning_content`.
    pub fn reasoning(mut self, text: &str) -> Self {
        self.reasoning = Some(text.to_owned());
        self
    }

    /// Ends the stream in this way.
    pub fn ending(mut self, end: End) -> Self {
        self.end = end;
        self
    }

    /// Adds a response header.
    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub(super) fn into_response(mut self, format: Format, number: usize) -> Response {
        let mut response = Response::builder();
        for (name, value) in &self.headers {
            response = response.header(*name, value);
        }
        if let Some((status, body)) = self.whole {
            return response.status(status).body(body.into()).expect("a valid response");
        }
        for (place, call) in self.calls.iter_mut().enumerate() {
            call.id.get_or_insert_with(|| format!("call_{number}_{place}"));
        }
        let events = match format {
            Format::Anthropic => super::stream::anthropic(&self),
            Format::OpenAi => super::stream::openai(&self),
        };
        // Chunks that end in mid-event and mid-character, as a network's do.
        let chunks: Vec<_> = events.as_bytes().chunks(61).map(|chunk| Ok(chunk.to_vec())).collect();
        let tail = stream::once(async move {
            // Lets the server flush what came before.
            tokio::task::yield_now().await;
            match self.end {
                End::Broken => Err(io::Error::other("broken on purpose")),
                End::Stalled => std::future::pending().await,
                _ => Ok(Vec::new()),
            }
        });
        let body = Body::from_stream(stream::iter(chunks).chain(tail));
        response.header("content-type", "text/event-stream").body(body).expect("a valid response")
    }
}
