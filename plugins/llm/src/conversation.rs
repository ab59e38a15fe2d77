//! The stored conversation in the shape that a provider accepts, whichever model wrote it.

use std::collections::{HashMap, HashSet};

use genai::chat::{
    CacheControl, ChatMessage, ChatRequest, ChatRole, ContentPart, CustomPart, Tool, ToolCall,
    ToolResponse,
};
use scopetree_host::{Message, ModelRequest, ToolUse};
use serde_json::{Value, json};

use crate::provider::Provider;
use crate::{Llm, reasoning};

const CALL_ID_BYTES: usize = 40;
const TOOL_NAME_CHARS: usize = 64;

pub(crate) fn chat_request(llm: &Llm, request: &ModelRequest<'_>) -> ChatRequest {
    let mut turns = Turns { llm, turns: Vec::new(), used: HashSet::new(), open: HashMap::new() };
    request.messages().iter().for_each(|message| turns.add(message));
    let mut messages: Vec<_> =
        turns.turns.into_iter().map(|(role, parts)| ChatMessage::new(role, parts)).collect();
    if llm.provider == Provider::Anthropic {
        // Each step repeats all the earlier ones, and Anthropic caches only where it is asked to.
        let last = messages.pop();
        messages.extend(last.map(|last| last.with_options(CacheControl::Ephemeral)));
    }
    let mut chat = ChatRequest::new(messages).with_system(request.system());
    if !request.tools().is_empty() {
        chat = chat.with_tools(request.tools().iter().map(|tool| {
            Tool::new(llm.provider.wire_name(&tool.name))
                .with_description(&tool.description)
                .with_schema(tool.input_schema.clone())
        }));
    }
    chat
}

struct Turns<'a> {
    llm: &'a Llm,
    turns: Vec<(ChatRole, Vec<ContentPart>)>,
    /// Every call id sent so far.
    used: HashSet<String>,
    /// The calls that await a result: the stored id, and the one sent for it.
    open: HashMap<&'a str, String>,
}

impl<'a> Turns<'a> {
    fn add(&mut self, message: &'a Message) {
        match message {
            Message::User { text, .. } => {
                let text = if text.trim().is_empty() { "(empty message)" } else { text };
                self.push(ChatRole::User, text.into());
            }
            Message::Assistant { text, calls, provider_data, .. } => {
                let has_text = !text.trim().is_empty();
                if !has_text && calls.is_empty() {
                    return;
                }
                for part in reasoning::restore(&self.llm.model, provider_data.as_ref()) {
                    self.push(ChatRole::Assistant, part);
                }
                if has_text {
                    self.push(ChatRole::Assistant, text.into());
                }
                calls.iter().for_each(|call| self.add_call(call));
            }
            Message::ToolResult { call, output, is_error, .. } => {
                if let Some(id) = self.open.remove(call.as_str()) {
                    self.add_result(id, output.to_string(), *is_error);
                }
            }
            _ => {}
        }
    }

    /// Joins neighbours of one role, since many servers demand that roles alternate.
    fn push(&mut self, role: ChatRole, part: ContentPart) {
        match self.turns.last_mut() {
            Some((last, parts)) if *last == role => parts.push(part),
            _ => self.turns.push((role, vec![part])),
        }
    }

    fn add_call(&mut self, call: &'a ToolUse) {
        let call_id = self.unique_id(&call.id);
        self.open.insert(&call.id, call_id.clone());
        // A model may invent any name and any arguments, but is refused when it quotes them.
        let name = self.llm.provider.wire_name(&call.tool).chars().take(TOOL_NAME_CHARS);
        let name: String = name.map(|c| if is_plain(c) { c } else { '_' }).collect();
        let fn_name = if name.is_empty() { "unnamed".to_owned() } else { name };
        let fn_arguments = match &call.input {
            Value::Object(_) => call.input.clone(),
            Value::Null => json!({}),
            other => json!({ "malformed_arguments": other }),
        };
        let call = ToolCall { call_id, fn_name, fn_arguments, thought_signatures: None };
        self.push(ChatRole::Assistant, call.into());
    }

    fn add_result(&mut self, id: String, content: String, is_error: bool) {
        match self.llm.provider {
            // genai's own part has no `is_error`.
            Provider::Anthropic => {
                let data = json!({
                    "type": "tool_result",
                    "tool_use_id": id,
                    "content": content,
                    "is_error": is_error,
                });
                self.push(
                    ChatRole::User,
                    ContentPart::Custom(CustomPart { model_iden: None, data }),
                );
            }
            Provider::OpenAi => self.push(ChatRole::Tool, ToolResponse::new(id, content).into()),
        }
    }

    /// Keeps `stored` if it is allowed and new. Some servers number every reply's calls from zero.
    fn unique_id(&mut self, stored: &str) -> String {
        let is_allowed = stored.len() <= CALL_ID_BYTES
            && (self.llm.provider == Provider::OpenAi || stored.chars().all(is_plain));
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
