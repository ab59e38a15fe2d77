use std::io;

use axum::body::{Body, Bytes};
use axum::response::Response;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::Format;
use super::stream::{Turn, events};

/// What the provider sends back. Unless the provider has a context size, every reply reports
/// 10 input tokens, 6 of them from the cache, and 5 output tokens.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Answer {
    pub(super) parts: Vec<Part>,
    pub(super) end: End,
    pub(super) habit: Habit,
    /// In place of the parts: a status, and the chunks of a body.
    raw: Option<(u16, Vec<Bytes>)>,
    /// Follows the body, again and again.
    flood: Option<Bytes>,
    headers: Vec<(&'static str, String)>,
}

#[derive(Debug, Clone)]
pub(super) enum Part {
    Reasoning(String),
    Text(String),
    Call { id: Option<String>, tool: String, arguments: String },
}

/// Whose way of streaming Chat Completions to imitate.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Habit {
    /// The arguments of parallel calls take turns, and the usage comes last.
    #[default]
    OpenAi,
    /// Whole calls with a signature and no index, the finish reason `stop`, and CRLF.
    Gemini,
    /// Comments, `reasoning` with `reasoning_details`, and a cost.
    OpenRouter,
    /// Thinking as a part of the content, and whole calls that come with the finish reason.
    Mistral,
    /// `reasoning`, and fields that are null.
    Vllm,
    /// Whole calls that all have the index 0.
    Ollama,
    /// A null first content, and `timings`.
    LlamaCpp,
}

impl Habit {
    /// All of them.
    pub const ALL: [Self; 7] = [
        Self::OpenAi,
        Self::Gemini,
        Self::OpenRouter,
        Self::Mistral,
        Self::Vllm,
        Self::Ollama,
        Self::LlamaCpp,
    ];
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
        let text = Some(text.into()).filter(|text| !text.is_empty());
        Self { parts: text.map(Part::Text).into_iter().collect(), ..Self::default() }
    }

    /// A reply that calls a tool.
    pub fn call(tool: &str, input: Value) -> Self {
        Self::default().and_call(tool, input)
    }

    /// An HTTP error, in a shape that fits every format.
    pub fn status(status: u16, message: impl Into<String>) -> Self {
        let error = json!({"type": "error", "error": {"type": "error", "message": message.into()}});
        Self::raw(status, error.to_string())
    }

    /// The format's own error for a request that is too long.
    pub fn overflow(format: Format, tokens: usize, limit: usize) -> Self {
        let message = match format {
            Format::Anthropic => format!("prompt is too long: {tokens} tokens > {limit} maximum"),
            Format::OpenAi => {
                format!("Input tokens exceed the configured limit of {limit} tokens.")
            }
            Format::Responses => "Your input exceeds the context window of this model.".to_owned(),
        };
        let mut error = json!({"type": "invalid_request_error", "message": message});
        if format != Format::Anthropic {
            error["code"] = "context_length_exceeded".into();
        }
        let body = json!({"type": "error", "error": error});
        match format {
            Format::Responses => Self::raw(200, format!("event: error\ndata: {body}\n\n")),
            _ => Self::raw(400, body.to_string()),
        }
    }

    /// Any status and body.
    pub fn raw(status: u16, body: impl Into<String>) -> Self {
        Self { raw: Some((status, vec![body.into().into()])), ..Self::default() }
    }

    /// An event stream that arrives in exactly these pieces.
    pub fn chunks(chunks: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let raw = Some((200, chunks.into_iter().map(Bytes::from).collect()));
        Self { raw, ..Self::default() }.header("content-type", "text/event-stream")
    }

    /// Repeats `text` after the body, without end.
    pub fn and_flood(mut self, text: &str) -> Self {
        self.flood = Some(text.repeat((256 << 10) / text.len()).into());
        self
    }

    /// Adds a tool call.
    pub fn and_call(self, tool: &str, input: Value) -> Self {
        self.and_raw_call(tool, &input.to_string())
    }

    /// Adds a tool call whose arguments need not be JSON.
    pub fn and_raw_call(mut self, tool: &str, arguments: &str) -> Self {
        self.parts.push(Part::Call { id: None, tool: tool.into(), arguments: arguments.into() });
        self
    }

    /// Chooses the id of the call that was added last.
    pub fn with_id(mut self, chosen: &str) -> Self {
        let Some(Part::Call { id, .. }) = self.parts.last_mut() else { panic!("no call") };
        *id = Some(chosen.to_owned());
        self
    }

    /// Reasons before replying: a signed or an encrypted block, or `reasoning_content`.
    pub fn reasoning(mut self, text: &str) -> Self {
        self.parts.insert(0, Part::Reasoning(text.to_owned()));
        self
    }

    /// Reasons again, after what was added so far.
    pub fn and_reasoning(mut self, text: &str) -> Self {
        self.parts.push(Part::Reasoning(text.to_owned()));
        self
    }

    /// Ends the stream in this way.
    pub fn ending(mut self, end: End) -> Self {
        self.end = end;
        self
    }

    /// Streams it as that server does, if the format is Chat Completions.
    pub fn habit(mut self, habit: Habit) -> Self {
        self.habit = habit;
        self
    }

    /// Adds a response header.
    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    /// Its stream, for a test to damage. Its thinking blocks are bound to no request.
    pub fn stream(&self, format: Format) -> String {
        events(format, self, Turn::default())
    }

    pub(super) fn into_response(mut self, format: Format, turn: Turn) -> Response {
        let mut response = Response::builder();
        let (status, chunks) = self.raw.take().unwrap_or_else(|| {
            self.headers.push(("content-type", "text/event-stream".into()));
            // Chunks that end in mid-event and mid-character, as a network's do.
            let events = events(format, &self, turn);
            (200, events.as_bytes().chunks(211).map(Bytes::copy_from_slice).collect())
        });
        for (name, value) in &self.headers {
            response = response.header(*name, value);
        }
        let flood = stream::iter(self.flood).flat_map(stream::repeat);
        let tail = stream::once(async move {
            // Lets the server flush what came before.
            tokio::task::yield_now().await;
            match self.end {
                End::Broken => Err(io::Error::other("broken on purpose")),
                End::Stalled => std::future::pending().await,
                _ => Ok(Bytes::new()),
            }
        });
        let body = Body::from_stream(stream::iter(chunks).chain(flood).map(Ok).chain(tail));
        response.status(status).body(body).expect("a valid response")
    }
}
