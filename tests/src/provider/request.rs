//! Requests in both formats, checked by the services' rules and reduced to one shape.

use std::collections::HashSet;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use axum::http::HeaderMap;
use serde_json::Value;

use super::Format;

/// A valid request.
#[derive(Debug, Clone)]
pub struct Request {
    /// How many valid requests came before it.
    pub number: usize,
    /// When it arrived.
    pub at: Instant,
    /// The body as it was sent.
    pub body: Value,
    /// The names of the tools on offer.
    pub tools: Vec<String>,
    /// The conversation, without the system prompt.
    pub entries: Vec<Entry>,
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

    pub(super) fn parse(
        format: Format,
        number: usize,
        headers: &HeaderMap,
        body: &[u8],
    ) -> Result<Self> {
        let body: Value = serde_json::from_slice(body)?;
        ensure!(!string(&body, "model")?.is_empty(), "model: must not be empty");
        ensure!(body["stream"] == true, "stream: this server only streams");
        if format == Format::Anthropic {
            ensure!(headers.contains_key("anthropic-version"), "anthropic-version: required");
            ensure!(body["max_tokens"].as_u64() > Some(0), "max_tokens: required");
        }
        let mut reader = Reader::default();
        for (place, message) in list(&body, "messages")?.iter().enumerate() {
            match format {
                Format::Anthropic => reader.anthropic(message),
                Format::OpenAi => reader.openai(message),
            }
            .with_context(|| format!("messages.{place}"))?;
        }
        reader.require_answered()?;
        ensure!(
            matches!(reader.entries.first(), Some(Entry::User(_))),
            "the user must speak first"
        );
        ensure!(reader.role != "assistant", "the conversation must not end with the assistant");
        Ok(Self {
            number,
            at: Instant::now(),
            tools: tools(format, &body)?,
            entries: reader.entries,
            body,
        })
    }
}

#[derive(Default)]
struct Reader {
    entries: Vec<Entry>,
    role: String,
    ids: HashSet<String>,
    unanswered: HashSet<String>,
}

impl Reader {
    fn anthropic(&mut self, message: &Value) -> Result<()> {
        let role = self.enter(message, &["user", "assistant"])?;
        if role == "assistant" {
            self.require_answered()?;
        }
        if let Some(text) = message["content"].as_str() {
            return self.text(role, text);
        }
        for (place, block) in list(message, "content")?.iter().enumerate() {
            match (role, string(block, "type")?) {
                (_, "text") => self.text(role, string(block, "text")?)?,
                ("assistant", "thinking") => {
                    ensure!(place == 0, "thinking must come first");
                    ensure!(!string(block, "signature")?.is_empty(), "thinking must be signed");
                }
                ("assistant", "tool_use") => {
                    let id = string(block, "id")?;
                    ensure!(is_name(id), "tool_use.id {id:?} must match ^[a-zA-Z0-9_-]+$");
                    self.call(id, string(block, "name")?, block["input"].clone())?;
                }
                ("user", "tool_result") => {
                    self.result(string(block, "tool_use_id")?, string(block, "content")?)?;
                }
                (_, kind) => bail!("a {role} message cannot hold a {kind} block"),
            }
        }
        if role == "user" { self.require_answered() } else { Ok(()) }
    }

    fn openai(&mut self, message: &Value) -> Result<()> {
        let role = self.enter(message, &["system", "user", "assistant", "tool"])?;
        let content = string(message, "content")?;
        match role {
            "system" => ensure!(self.entries.is_empty(), "the system message must come first"),
            "tool" => self.result(string(message, "tool_call_id")?, content)?,
            "assistant" if message.get("tool_calls").is_some() => {
                self.require_answered()?;
                if !content.is_empty() {
                    self.text(role, content)?;
                }
                for call in list(message, "tool_calls")? {
                    let (id, function) = (string(call, "id")?, &call["function"]);
                    ensure!((1..=40).contains(&id.len()), "id {id:?} must be 1 to 40 bytes long");
                    let input = serde_json::from_str(string(function, "arguments")?)?;
                    self.call(id, string(function, "name")?, input)?;
                }
            }
            _ => self.text(role, content)?,
        }
        Ok(())
    }

    /// Stricter than the two services, as the chat templates of compatible servers are.
    fn enter<'a>(&mut self, message: &'a Value, roles: &[&str]) -> Result<&'a str> {
        let role = string(message, "role")?;
        ensure!(roles.contains(&role), "unexpected role {role:?}");
        ensure!(role == "tool" || role != self.role, "roles must alternate");
        self.role = role.to_owned();
        Ok(role)
    }

    fn text(&mut self, role: &str, text: &str) -> Result<()> {
        self.require_answered()?;
        ensure!(!text.trim().is_empty(), "text must not be blank");
        let entry = if role == "user" { Entry::User } else { Entry::Assistant };
        self.entries.push(entry(text.to_owned()));
        Ok(())
    }

    fn call(&mut self, id: &str, tool: &str, input: Value) -> Result<()> {
        ensure!(is_name(tool), "tool name {tool:?} must match ^[a-zA-Z0-9_-]{{1,64}}$");
        ensure!(input.is_object(), "the arguments of {id} must be an object");
        ensure!(self.ids.insert(id.to_owned()), "call ids must be unique: {id}");
        self.unanswered.insert(id.to_owned());
        self.entries.push(Entry::Call(tool.to_owned(), input));
        Ok(())
    }

    fn result(&mut self, id: &str, content: &str) -> Result<()> {
        ensure!(self.unanswered.remove(id), "result {id} answers no call of the previous message");
        self.entries.push(Entry::Result(serde_json::from_str(content).unwrap_or(content.into())));
        Ok(())
    }

    fn require_answered(&self) -> Result<()> {
        ensure!(self.unanswered.is_empty(), "no result right after calls {:?}", self.unanswered);
        Ok(())
    }
}

fn tools(format: Format, body: &Value) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for tool in if body.get("tools").is_some() { list(body, "tools")? } else { &[] } {
        let (tool, schema) = match format {
            Format::Anthropic => (tool, &tool["input_schema"]),
            Format::OpenAi => (&tool["function"], &tool["function"]["parameters"]),
        };
        let name = string(tool, "name")?.to_owned();
        ensure!(is_name(&name) && !names.contains(&name), "invalid or repeated tool name {name:?}");
        ensure!(
            schema["type"] == "object" && schema["properties"].is_object(),
            "the schema of {name} must be an object with properties"
        );
        for keyword in ["oneOf", "anyOf", "allOf"] {
            ensure!(
                schema.get(keyword).is_none(),
                "the schema of {name} has a top-level {keyword}"
            );
        }
        names.push(name);
    }
    Ok(names)
}

fn string<'a>(object: &'a Value, field: &str) -> Result<&'a str> {
    object[field].as_str().with_context(|| format!("{field}: must be a string"))
}

fn list<'a>(object: &'a Value, field: &str) -> Result<&'a [Value]> {
    let items = object[field].as_array().filter(|items| !items.is_empty());
    Ok(items.with_context(|| format!("{field}: must be a list that is not empty"))?)
}

fn is_name(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
