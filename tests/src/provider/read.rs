//! The services' rules for a conversation: the order of roles, calls and results, and signatures.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::stream::{AFTER_REASONING, GEMINI_CALL, GEMINI_SIGNATURE, ciphertext, signature};
use super::{Entry, Format};

/// The entries, and a hash of the system prompt, the tools and the messages.
pub(super) fn conversation(format: Format, body: &Value) -> Result<(Vec<Entry>, u64)> {
    let mut reader = Reader::default();
    let field = if format == Format::Responses { "input" } else { "messages" };
    if format == Format::Anthropic {
        reader.binds = body["model"] != "claude-sonnet-4-5";
        reader.bind(&body["system"]);
        reader.bind(&body["tools"]);
    }
    for (place, message) in list(body, field)?.iter().enumerate() {
        match format {
            Format::Anthropic => reader.anthropic(message),
            Format::OpenAi => reader.chat(message),
            Format::Responses => reader.responses(message),
        }
        .with_context(|| format!("{field}.{place}"))?;
    }
    reader.require_answered()?;
    ensure!(reader.cache_markers <= 4, "at most 4 blocks may have cache_control");
    ensure!(matches!(reader.entries.first(), Some(Entry::User(_))), "the user must speak first");
    ensure!(reader.role != "assistant", "the conversation must not end with the assistant");
    Ok((reader.entries, reader.prefix.finish()))
}

#[derive(Default)]
struct Reader {
    entries: Vec<Entry>,
    role: String,
    ids: HashSet<String>,
    unanswered: HashSet<String>,
    prefix: DefaultHasher,
    /// An older model does not bind its thinking to what came before.
    binds: bool,
    cache_markers: usize,
}

impl Reader {
    fn anthropic(&mut self, message: &Value) -> Result<()> {
        let role = self.enter(message, &["user", "assistant"])?;
        if role == "assistant" {
            self.require_answered()?;
        }
        for (place, block) in list(message, "content")?.iter().enumerate() {
            match (role, string(block, "type")?) {
                (_, "text") => self.text(role, string(block, "text")?)?,
                ("assistant", "thinking") => {
                    let thinking = string(block, "thinking")?;
                    let given = string(block, "signature")?;
                    let expected = signature(self.prefix.finish(), place, thinking);
                    ensure!(
                        if self.binds { given == expected } else { !given.is_empty() },
                        "content.{place}: Invalid `signature` in `thinking` block. \
                         The block is bound to a different conversation."
                    );
                    self.entries.push(Entry::Reasoning(thinking.to_owned()));
                }
                ("assistant", "tool_use") => {
                    let id = string(block, "id")?;
                    ensure!(is_name(id), "tool_use.id {id:?} must match ^[a-zA-Z0-9_-]+$");
                    self.call(id, string(block, "name")?, block["input"].clone())?;
                }
                ("user", "tool_result") => {
                    self.result(string(block, "tool_use_id")?, &block["content"])?
                }
                ("user", "image") => {
                    self.require_answered()?;
                    self.image(block)?;
                }
                (_, kind) => bail!("a {role} message cannot hold a {kind} block"),
            }
        }
        self.bind(&message["content"]);
        if role == "user" { self.require_answered() } else { Ok(()) }
    }

    /// Adds to what later thinking blocks are bound to. Cache markers may move.
    fn bind(&mut self, blocks: &Value) {
        for (field, value) in
            blocks.as_array().into_iter().flatten().filter_map(Value::as_object).flatten()
        {
            match (field.as_str(), value) {
                ("cache_control", _) => self.cache_markers += 1,
                _ => (field, value).hash(&mut self.prefix),
            }
        }
    }

    fn chat(&mut self, message: &Value) -> Result<()> {
        ensure!(
            self.role != "tool" || message["role"] != "user",
            "Unexpected role 'user' after role 'tool'"
        );
        let role = self.enter(message, &["system", "user", "assistant", "tool"])?;
        let content = &message["content"];
        let reasoning = ["reasoning_content", "reasoning"].map(|field| message[field].as_str());
        self.entries
            .extend(reasoning.into_iter().flatten().map(|text| Entry::Reasoning(text.into())));
        match role {
            "system" => {
                ensure!(self.entries.is_empty(), "the system message must come first");
                string(message, "content")?;
            }
            "tool" => {
                ensure!(content.is_string(), "a tool message can hold only text");
                self.result(string(message, "tool_call_id")?, content)?;
            }
            "assistant" if message.get("tool_calls").is_some() => {
                self.require_answered()?;
                if content != "" {
                    self.content(role, content)?;
                }
                for call in list(message, "tool_calls")? {
                    let (id, function) = (string(call, "id")?, &call["function"]);
                    ensure!((1..=40).contains(&id.len()), "id {id:?} must be 1 to 40 bytes long");
                    let signature = &call["extra_content"]["google"]["thought_signature"];
                    ensure!(
                        !id.starts_with(GEMINI_CALL) || signature == GEMINI_SIGNATURE,
                        "Function call is missing a thought_signature"
                    );
                    let input = serde_json::from_str(string(function, "arguments")?)?;
                    self.call(id, string(function, "name")?, input)?;
                }
            }
            _ => self.content(role, content)?,
        }
        Ok(())
    }

    fn responses(&mut self, item: &Value) -> Result<()> {
        let kind = string(item, "type")?;
        let follows_reasoning = matches!(self.entries.last(), Some(Entry::Reasoning(_)));
        let is_ours = kind == "function_call_output" || item["role"] == "user";
        ensure!(!is_ours || !follows_reasoning, "reasoning without its required following item");
        let id = item["id"].as_str().unwrap_or_default();
        ensure!(
            follows_reasoning || !id.ends_with(AFTER_REASONING),
            "item {id} was provided without its required reasoning item"
        );
        self.role = if is_ours { "user" } else { "assistant" }.to_owned();
        match kind {
            "message" => {
                let role = string(item, "role")?;
                let wanted = if role == "user" { "input_" } else { "output_" };
                for part in list(item, "content")? {
                    ensure!(string(part, "type")?.starts_with(wanted), "a wrong part for {role}");
                }
                let is_blank =
                    item["content"][0]["text"].as_str().is_some_and(|it| it.trim().is_empty());
                if role == "assistant" && is_blank {
                    Ok(())
                } else {
                    self.content(role, &item["content"])
                }
            }
            "reasoning" => {
                let summary = string(&item["summary"][0], "text")?;
                ensure!(item["encrypted_content"] == ciphertext(summary), "item {id} not found");
                self.entries.push(Entry::Reasoning(summary.to_owned()));
                Ok(())
            }
            "function_call" => {
                let input = serde_json::from_str(string(item, "arguments")?)?;
                let call = string(item, "call_id")?;
                ensure!((1..=64).contains(&call.len()), "call_id must be 1 to 64 bytes long");
                self.call(call, string(item, "name")?, input)
            }
            "function_call_output" => self.result(string(item, "call_id")?, &item["output"]),
            other => bail!("unknown item {other}"),
        }
    }

    /// Stricter than the services, as the chat templates of compatible servers are.
    fn enter<'a>(&mut self, message: &'a Value, roles: &[&str]) -> Result<&'a str> {
        let role = string(message, "role")?;
        ensure!(roles.contains(&role), "unexpected role {role:?}");
        ensure!(role == "tool" || role != self.role, "roles must alternate");
        self.role = role.to_owned();
        Ok(role)
    }

    /// A string, or a list of parts.
    fn content(&mut self, role: &str, content: &Value) -> Result<()> {
        if let Some(text) = content.as_str() {
            return self.text(role, text);
        }
        for part in content.as_array().context("content: must be a string or a list")? {
            match (part["text"].as_str(), part["thinking"][0]["text"].as_str()) {
                (Some(text), _) => self.text(role, text)?,
                (_, Some(thinking)) => self.entries.push(Entry::Reasoning(thinking.to_owned())),
                _ => self.image(part)?,
            }
        }
        Ok(())
    }

    fn text(&mut self, role: &str, text: &str) -> Result<()> {
        // In a reply, text may stand between calls.
        if role == "user" {
            self.require_answered()?;
        }
        ensure!(!text.trim().is_empty(), "text must not be blank");
        let entry = if role == "user" { Entry::User } else { Entry::Assistant };
        self.entries.push(entry(text.to_owned()));
        Ok(())
    }

    fn image(&mut self, part: &Value) -> Result<()> {
        let url = part["image_url"].as_str().or(part["image_url"]["url"].as_str());
        let (media_type, data) = match url {
            Some(url) => (url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")))
                .context("not a data URL")?,
            None => (string(&part["source"], "media_type")?, string(&part["source"], "data")?),
        };
        let is_known = ["image/png", "image/jpeg", "image/gif", "image/webp"].contains(&media_type);
        ensure!(is_known && data.len() <= 5 << 20, "an unsupported or oversized image");
        self.entries.push(Entry::Image(media_type.to_owned(), data.to_owned()));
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

    fn result(&mut self, id: &str, content: &Value) -> Result<()> {
        ensure!(self.unanswered.remove(id), "result {id} answers no call of the previous message");
        let parts = content.as_array().map_or(&[][..], Vec::as_slice);
        let texts = parts.iter().filter_map(|part| part["text"].as_str()).chain(content.as_str());
        let text: String = texts.collect();
        ensure!(!text.trim().is_empty(), "the result of {id} must not be blank");
        self.entries.push(Entry::Result(serde_json::from_str(&text).unwrap_or(text.into())));
        parts.iter().filter(|part| part["text"].is_null()).try_for_each(|part| self.image(part))
    }

    fn require_answered(&self) -> Result<()> {
        ensure!(self.unanswered.is_empty(), "no result right after calls {:?}", self.unanswered);
        Ok(())
    }
}

pub(super) fn string<'a>(object: &'a Value, field: &str) -> Result<&'a str> {
    object[field].as_str().with_context(|| format!("{field}: must be a string"))
}

pub(super) fn list<'a>(object: &'a Value, field: &str) -> Result<&'a [Value]> {
    let items = object[field].as_array().filter(|items| !items.is_empty());
    Ok(items.with_context(|| format!("{field}: must be a list that is not empty"))?)
}

pub(super) fn is_name(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
