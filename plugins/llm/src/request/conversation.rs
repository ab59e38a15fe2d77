//! The stored conversation in the shape that a provider accepts, whichever model wrote it.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hasher};

use rig_core::completion::ToolDefinition;
use rig_core::message::{self as rig, AssistantMessage, CallId, ToolCall, ToolFunction, ToolName};
use rig_core::message::{ToolResultContent, UserContent};
use scopetree_host::{Message, ModelRequest, ToolUse, brief};
use serde::Serialize;
use serde_json::{Value, json};

use super::Omit;
use super::images::Images;
use crate::format::Format;
use crate::model::Settings;
use crate::stored::{self, Stored};

const CALL_ID_BYTES: usize = 40;
const TOOL_NAME_CHARS: usize = 64;
const IMAGE_LEFT_OUT: &str = "(an image is left out here)";

pub(super) struct Conversation {
    pub(super) messages: Vec<rig::Message>,
    pub(super) has_reasoning: bool,
    /// What the next reply's reasoning will depend on.
    pub(super) context: stored::Context,
}

impl Conversation {
    pub(super) fn new(
        settings: &Settings,
        asked: &ModelRequest<'_>,
        tools: &[ToolDefinition],
        images: &Images,
        omit: Omit,
    ) -> Self {
        let format = settings.endpoint.format;
        let mut stored: Vec<_> = asked.messages().iter().map(|m| blocks(settings, m)).collect();
        let restarted =
            |reply: &Option<Stored>| reply.as_ref().is_some_and(|r| r.context.restarted);
        let refused = match omit.reasoning {
            true => stored.len(),
            false => stored.iter().rposition(restarted).unwrap_or(0),
        };
        stored[..refused].iter_mut().flatten().for_each(Stored::drop_reasoning);

        let mut prefix = Prefix(settings.facts().binds_reasoning.then(DefaultHasher::new));
        prefix.add(&(asked.system(), tools));
        let mut calls = Calls { format, used: HashSet::new(), open: HashMap::new() };
        let mut messages = vec![rig::Message::system(asked.system())];
        let mut has_reasoning = false;
        for (place, (message, stored)) in asked.messages().iter().zip(stored).enumerate() {
            let images = images.of(place, message.images().len());
            let next = match message {
                Message::User { text, .. } => Some(user(text, images)),
                Message::ToolResult { call, tool, output, is_error, .. } => {
                    calls.result(call, brief::result(tool, output, *is_error), images, *is_error)
                }
                Message::Assistant { text, calls: made, .. }
                    if !text.trim().is_empty() || !made.is_empty() =>
                {
                    let made: Vec<_> = made.iter().filter_map(|call| calls.call(call)).collect();
                    let reply = match stored {
                        None => AssistantMessage::new(stored::plain(text, made).collect()),
                        Some(mut stored) => {
                            if prefix.hash().is_some_and(|now| stored.context.prefix != Some(now)) {
                                stored.drop_reasoning();
                            }
                            has_reasoning |= stored.has_reasoning();
                            AssistantMessage::new(stored.restore(text, made))
                                .with_origin(settings.codec.origin())
                        }
                    };
                    Some(rig::Message::Assistant(reply))
                }
                _ => None,
            };
            messages.extend(next.inspect(|next| prefix.add(next)));
        }
        let context = stored::Context { prefix: prefix.hash(), restarted: omit.reasoning };
        Self { messages, has_reasoning, context }
    }
}

fn blocks(settings: &Settings, message: &Message) -> Option<Stored> {
    let Message::Assistant { provider_data: Some(data), .. } = message else { return None };
    Stored::read(data, &settings.model, settings.endpoint.format)
}

fn user(text: &str, images: impl Iterator<Item = Option<rig::Image>>) -> rig::Message {
    let text = if text.trim().is_empty() { "(empty message)" } else { text };
    let images = images
        .map(|image| image.map_or_else(|| UserContent::text(IMAGE_LEFT_OUT), UserContent::Image));
    rig::Message::User { content: [UserContent::text(text)].into_iter().chain(images).collect() }
}

/// A hash of the request so far, for a model that binds its reasoning to that.
///
/// Another build may hash differently. That only drops the earlier reasoning, which is always safe.
struct Prefix(Option<DefaultHasher>);

impl Prefix {
    fn add(&mut self, part: &impl Serialize) {
        if let Some(hasher) = &mut self.0 {
            hasher.write(&serde_json::to_vec(part).unwrap_or_default());
        }
    }

    fn hash(&self) -> Option<String> {
        self.0.as_ref().map(|hasher| format!("{:016x}", hasher.finish()))
    }
}

struct Calls<'a> {
    format: Format,
    /// Every call id sent so far.
    used: HashSet<String>,
    /// The calls that await a result, by their stored id.
    open: HashMap<&'a str, (CallId, ToolName)>,
}

impl<'a> Calls<'a> {
    fn call(&mut self, call: &'a ToolUse) -> Option<ToolCall> {
        // A model may invent any name and any arguments, but is refused when it quotes them.
        let name = call.tool.chars().take(TOOL_NAME_CHARS);
        let name: String = name.map(|c| if is_plain(c) { c } else { '_' }).collect();
        let name = ToolName::new(name).or_else(|_| ToolName::new("unnamed")).ok()?;
        let arguments = match &call.input {
            Value::Object(_) | Value::Null => call.input.clone(),
            other => json!({ "malformed_arguments": other }),
        };
        let id = CallId::from_wire(self.unique_id(&call.id));
        self.open.insert(&call.id, (id.clone(), name.clone()));
        Some(ToolCall::new(id, ToolFunction::new(name, arguments)))
    }

    fn result(
        &mut self,
        call: &str,
        text: String,
        images: impl Iterator<Item = Option<rig::Image>>,
        is_error: bool,
    ) -> Option<rig::Message> {
        let (call, name) = self.open.remove(call)?;
        let images = images.map(|image| {
            image.map_or_else(|| ToolResultContent::text(IMAGE_LEFT_OUT), ToolResultContent::Image)
        });
        let content = [ToolResultContent::text(text)].into_iter().chain(images).collect();
        let result = rig::ToolResult { call, name, content, is_error };
        Some(rig::Message::User { content: vec![UserContent::ToolResult(result)] })
    }

    /// Keeps `stored` if it is allowed and new. Some servers number every reply's calls from zero.
    fn unique_id(&mut self, stored: &str) -> String {
        let is_allowed = stored.len() <= CALL_ID_BYTES
            && (self.format == Format::Chat || stored.chars().all(is_plain));
        let mut id = if is_allowed { stored.to_owned() } else { String::new() };
        let mut number = self.used.len();
        while id.is_empty() || !self.used.insert(id.clone()) {
            id = format!("call{number:05}");
            number += 1;
        }
        id
    }
}

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}
