//! Requests in every format, checked by the services' rules and reduced to one shape.

use std::time::Instant;

use anyhow::{Result, ensure};
use axum::http::HeaderMap;
use serde_json::Value;

use super::read::{self, string};
use super::{Format, schema};

/// A valid request.
#[derive(Debug, Clone)]
pub struct Request {
    /// How many valid requests came before it.
    pub number: usize,
    /// When it arrived.
    pub at: Instant,
    /// Its headers.
    pub headers: HeaderMap,
    /// The body as it was sent.
    pub body: Value,
    /// The names of the tools on offer.
    pub tools: Vec<String>,
    /// The conversation, without the system prompt.
    pub entries: Vec<Entry>,
    /// A hash of all that a thinking block in the reply is bound to.
    pub(super) prefix: u64,
}

/// A piece of a conversation.
#[derive(Debug, Clone, PartialEq)]
pub enum Entry {
    /// A prompt or a notice.
    User(String),
    /// What the model said.
    Assistant(String),
    /// The name and arguments of a tool that it called.
    Call(String, Value),
    /// Its reasoning, with a valid signature where the format has one.
    Reasoning(String),
    /// An image's media type and its data in base64.
    Image(String, String),
    /// A tool's result: JSON if it parses, else a string.
    Result(Value),
}

impl Request {
    /// The first thing the user said, which tells a subagent from its parent.
    pub fn prompt(&self) -> &str {
        match &self.entries[0] {
            Entry::User(text) => text,
            _ => "",
        }
    }

    /// All prompts and notices, joined.
    pub fn user_text(&self) -> String {
        let texts = self.entries.iter().filter_map(|entry| match entry {
            Entry::User(text) => Some(text.as_str()),
            _ => None,
        });
        texts.collect::<Vec<_>>().join("\n")
    }

    /// All tool results, oldest first.
    pub fn results(&self) -> Vec<&Value> {
        let results = self.entries.iter().filter_map(|entry| match entry {
            Entry::Result(output) => Some(output),
            _ => None,
        });
        results.collect()
    }

    /// Whether it asks for a summary of the conversation.
    pub fn is_for_summary(&self) -> bool {
        matches!(self.entries.last(), Some(Entry::User(text)) if text.starts_with("<summary-request>"))
    }

    pub(super) fn parse(
        format: Format,
        number: usize,
        headers: &HeaderMap,
        body: &[u8],
    ) -> Result<Self> {
        let body: Value = serde_json::from_slice(body)?;
        let model = string(&body, "model")?;
        ensure!(!model.is_empty(), "model: must not be empty");
        ensure!(body["stream"] == true, "stream: this server only streams");
        let tools = schema::tools(format, &body)?;
        ensure!(body["tool_choice"].is_null() || !tools.is_empty(), "tool_choice: needs tools");
        match format {
            Format::Anthropic => {
                ensure!(headers.contains_key("anthropic-version"), "anthropic-version: required");
                ensure!(body["max_tokens"].as_u64() > Some(0), "max_tokens: required");
            }
            Format::OpenAi => ensure!(
                model != "gpt-5.6" || tools.is_empty(),
                "Function tools are not supported for {model} in /v1/chat/completions. \
                 Use /v1/responses instead."
            ),
            Format::Responses => ensure!(body["max_tokens"].is_null(), "max_tokens: unknown"),
        }
        let (entries, prefix) = read::conversation(format, &body)?;
        let headers = headers.clone();
        Ok(Self { number, at: Instant::now(), headers, body, tools, entries, prefix })
    }
}
