//! The last changes to a request's body.

use serde_json::{Map, Value, json};

use crate::format::Format;

/// Stands between a tool's result and a notice or a prompt.
const BRIDGE: &str = "(I have the results.)";

pub(super) fn finish(format: Format, body: &mut Value, extra: &Map<String, Value>) {
    let Some(body) = body.as_object_mut() else { return };
    if let (Format::Chat, Some(Value::Array(messages))) = (format, body.get_mut("messages")) {
        *messages = for_chat_templates(std::mem::take(messages));
    }
    merge(body, extra);
    // Servers refuse these without tools, and a summary request has none.
    if !body.contains_key("tools") {
        body.retain(|field, _| !matches!(field.as_str(), "tool_choice" | "parallel_tool_calls"));
    }
}

/// Many servers' chat templates take only a string as content, and no user message after a tool's.
fn for_chat_templates(messages: Vec<Value>) -> Vec<Value> {
    let mut fitted: Vec<Value> = Vec::with_capacity(messages.len());
    for mut message in messages {
        if message["role"] == "user" && fitted.last().is_some_and(|last| last["role"] == "tool") {
            fitted.push(json!({ "role": "assistant", "content": BRIDGE }));
        }
        if let Some(text) = as_text(&message["content"]) {
            message["content"] = text.into();
        }
        fitted.push(message);
    }
    fitted
}

fn as_text(content: &Value) -> Option<String> {
    if content.is_null() {
        return Some(String::new());
    }
    let texts: Option<Vec<_>> =
        content.as_array()?.iter().map(|part| part["text"].as_str()).collect();
    Some(texts?.join("\n\n"))
}

fn merge(body: &mut Map<String, Value>, extra: &Map<String, Value>) {
    for (field, value) in extra {
        match (body.get_mut(field), value) {
            (_, Value::Null) => drop(body.shift_remove(field)),
            (Some(Value::Object(ours)), Value::Object(theirs)) => merge(ours, theirs),
            (Some(Value::Array(ours)), Value::Array(theirs)) => ours.extend_from_slice(theirs),
            _ => drop(body.insert(field.clone(), value.clone())),
        }
    }
}
