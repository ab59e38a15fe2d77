//! The last changes to a request's body.
//!
//! The conversation is most of it, and stays the text that rig has written wherever it can.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Result, Value};

use crate::builder::LIMIT_FIELDS;
use crate::format::Format;

/// Stands between a tool's result and a notice or a prompt.
const BRIDGE: &str = "(I have the results.)";

/// An object whose values are not parsed.
type Fields<'a> = BTreeMap<String, Cow<'a, RawValue>>;

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    settings: Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    messages: Option<Messages<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input: Option<&'a RawValue>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Messages<'a> {
    Unchanged(&'a RawValue),
    Fitted(Vec<Fields<'a>>),
}

/// `schemas` go into the tools, in their order, and `extra` over everything but the conversation.
pub(super) fn finish(
    format: Format,
    encoded: &[u8],
    schemas: Vec<Value>,
    extra: &Map<String, Value>,
) -> Result<Vec<u8>> {
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(encoded)?;
    let input = fields.remove("input");
    let messages = fields.remove("messages").map(|messages| match format {
        Format::Chat => for_chat_templates(messages).map(Messages::Fitted),
        _ => Ok(Messages::Unchanged(messages)),
    });
    let parsed = fields.into_iter().map(|(name, raw)| Ok((name, serde_json::from_str(raw.get())?)));
    let mut settings = parsed.collect::<Result<Map<_, _>>>()?;
    add_schemas(format, &mut settings, schemas);
    // Compatible servers differ in what they call the limit, and may refuse its other name.
    if format == Format::Chat
        && LIMIT_FIELDS.iter().any(|name| extra.get(*name).is_some_and(Value::is_number))
    {
        settings.retain(|field, _| !LIMIT_FIELDS.contains(&field.as_str()));
    }
    merge(&mut settings, extra);
    // Servers refuse these without tools, and a summary request has none.
    if !settings.contains_key("tools") {
        settings
            .retain(|field, _| !matches!(field.as_str(), "tool_choice" | "parallel_tool_calls"));
    }
    serde_json::to_vec(&Body { settings, messages: messages.transpose()?, input })
}

fn add_schemas(format: Format, settings: &mut Map<String, Value>, schemas: Vec<Value>) {
    let tools = settings.get_mut("tools").and_then(Value::as_array_mut);
    for (tool, schema) in tools.into_iter().flatten().zip(schemas) {
        match format {
            Format::Messages => tool["input_schema"] = schema,
            Format::Chat => tool["function"]["parameters"] = schema,
            Format::Responses => tool["parameters"] = schema,
        }
    }
}

/// Many servers' chat templates take only a string as content, and no user message after a tool's.
fn for_chat_templates(messages: &RawValue) -> Result<Vec<Fields<'_>>> {
    let is_from = |role: &str, message: &Fields<'_>| {
        message.get("role").is_some_and(|raw| raw.get().trim_matches('"') == role)
    };
    let mut fitted: Vec<Fields<'_>> = Vec::new();
    for message in serde_json::from_str::<Vec<BTreeMap<String, &RawValue>>>(messages.get())? {
        let mut message: Fields<'_> =
            message.into_iter().map(|(name, raw)| (name, Cow::Borrowed(raw))).collect();
        if is_from("user", &message) && fitted.last().is_some_and(|last| is_from("tool", last)) {
            fitted.push([text_field("role", "assistant")?, text_field("content", BRIDGE)?].into());
        }
        let content = message.get("content").map_or("null", |raw| raw.get());
        if !content.starts_with('"')
            && let Some(text) = as_text(&serde_json::from_str(content)?)
        {
            message.extend([text_field("content", &text)?]);
        }
        fitted.push(message);
    }
    Ok(fitted)
}

fn text_field(name: &str, text: &str) -> Result<(String, Cow<'static, RawValue>)> {
    Ok((name.to_owned(), Cow::Owned(to_raw_value(text)?)))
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_limit_is_sent_only_under_the_name_that_was_chosen() {
        let extra = Map::from_iter([("max_completion_tokens".to_owned(), json!(55))]);
        let body = finish(Format::Chat, br#"{"max_tokens":55}"#, Vec::new(), &extra).unwrap();
        assert_eq!(body, br#"{"max_completion_tokens":55}"#);
    }
}
