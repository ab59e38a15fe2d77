//! An MCP tool result as the host's kind, which is one JSON object.

use std::collections::HashSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use rmcp::model::CallToolResult;
use scopetree_host::{ErrorCode, Image, Session, ToolResult};
use serde_json::{Map, Value, json};

const MAX_IMAGES: usize = 20;

/// Images are stored in `session`. Without one, they are named like any other binary content.
pub(super) async fn convert(result: CallToolResult, session: Option<&Session>) -> ToolResult {
    let blocks: Vec<_> = result.content.iter().map(|block| json!(block)).collect();
    let (mut parts, mut images) = (Vec::new(), Vec::new());
    for block in &blocks {
        let inner = content_of(block);
        let is_image = inner["mimeType"].as_str().is_some_and(|kind| kind.starts_with("image/"));
        match (inner["text"].as_str(), session.zip(binary_of(block)).filter(|_| is_image)) {
            (Some(text), _) => parts.push(text.to_owned()),
            (None, Some((session, data))) => match store(session, data, images.len()).await {
                Ok(image) => images.push(image),
                Err(why) => parts.push(format!("[not shown: {}; {why}]", describe(block))),
            },
            (None, None) => parts.push(format!("[not shown: {}]", describe(block))),
        }
    }
    let structured = result.structured_content.and_then(|it| without_blocks(it, &blocks));
    let mut result = assemble(structured, &parts, result.is_error == Some(true));
    if !images.is_empty() {
        let own = std::mem::replace(&mut result.output["images"], json!(images));
        // Another scopetree lists the same images under its own ids.
        if !own.is_null() && serde_json::from_value::<Vec<Image>>(own.clone()).is_err() {
            result.output["tool_images"] = own;
        }
    }
    result
}

async fn store(session: &Session, data: &str, earlier: usize) -> anyhow::Result<Image> {
    anyhow::ensure!(earlier < MAX_IMAGES, "a result can have {MAX_IMAGES} images");
    Ok(session.store_image(BASE64_STANDARD.decode(data)?).await?)
}

fn content_of(block: &Value) -> &Value {
    block.get("resource").unwrap_or(block)
}

fn binary_of(block: &Value) -> Option<&str> {
    block["data"].as_str().or(block["resource"]["blob"].as_str())
}

fn describe(block: &Value) -> String {
    let facts = [&block["type"], &content_of(block)["mimeType"], &content_of(block)["uri"]];
    facts.into_iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", ")
}

/// The value of an object's only field. SDKs wrap what is not an object in one.
fn wrapped(structured: &Value) -> Option<&Value> {
    structured.as_object().filter(|fields| fields.len() == 1)?.values().next()
}

/// Structured content, less what it repeats of the blocks: all of them, or their base64.
fn without_blocks(mut structured: Value, blocks: &[Value]) -> Option<Value> {
    fn remove(value: &mut Value, binaries: &HashSet<&str>) {
        match value {
            Value::String(text) if binaries.contains(&**text) => *text = "[binary data]".into(),
            Value::Array(items) => items.iter_mut().for_each(|item| remove(item, binaries)),
            Value::Object(fields) => fields.values_mut().for_each(|field| remove(field, binaries)),
            _ => {}
        }
    }
    if !blocks.is_empty()
        && wrapped(&structured).and_then(Value::as_array).is_some_and(|items| items == blocks)
    {
        return None;
    }
    remove(
        &mut structured,
        &blocks.iter().filter_map(binary_of).filter(|data| !data.is_empty()).collect(),
    );
    Some(structured)
}

/// The parts that do not repeat the structured content, as servers do for older clients.
fn own_text(structured: Option<&Value>, parts: &[String]) -> String {
    let says = |text: &str, value: &Value| {
        value == text || serde_json::from_str::<Value>(text).is_ok_and(|parsed| parsed == *value)
    };
    let Some(structured) = structured else { return parts.join("\n") };
    if let Some(Value::Array(items)) = wrapped(structured)
        && items.len() == parts.len()
        && parts.iter().zip(items).all(|(part, item)| says(part, item))
    {
        return String::new();
    }
    let own = parts.iter().map(String::as_str).filter(|part| !says(part, structured));
    own.collect::<Vec<_>>().join("\n")
}

fn assemble(structured: Option<Value>, parts: &[String], is_error: bool) -> ToolResult {
    let text = own_text(structured.as_ref(), parts);
    let mut output = match structured {
        Some(Value::Object(fields)) => fields,
        Some(value) => Map::from_iter([("value".to_owned(), value)]),
        None => Map::new(),
    };
    let is_refusal = output
        .get("error")
        .is_some_and(|error| error["code"].is_string() && error["message"].is_string());
    if is_error && !is_refusal {
        let message = if text.is_empty() { "the tool failed" } else { &text };
        let mut refusal = json!({ "error": { "code": ErrorCode::Failed, "message": message } });
        if !output.is_empty() {
            refusal["details"] = output.into();
        }
        return ToolResult::new(refusal, true);
    }
    if !text.is_empty() && output.get("text").is_none_or(|own| *own != text) {
        let key = if output.contains_key("text") { "content" } else { "text" };
        output.entry(key).or_insert(text.into());
    }
    ToolResult::new(output.into(), is_error)
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn output(result: Value) -> Value {
        convert(serde_json::from_value(result).unwrap(), None).now_or_never().unwrap().output
    }

    fn text(text: &str) -> Value {
        json!({ "type": "text", "text": text })
    }

    #[test]
    fn text_is_joined_and_media_is_named() {
        let content = json!([
            text("one"),
            { "type": "image", "data": "AAAA", "mimeType": "image/png" },
            { "type": "resource", "resource": { "uri": "note:1", "text": "two" } },
        ]);
        let text = "one\n[not shown: image, image/png]\ntwo";
        assert_eq!(output(json!({ "content": content })), json!({ "text": text }));
    }

    #[test]
    fn structured_content_is_the_result_and_only_its_repeat_is_dropped() {
        let content = [text("{ \"n\": 1 }"), text("note")];
        let result = json!({ "content": content, "structuredContent": { "n": 1 } });
        assert_eq!(output(result), json!({ "n": 1, "text": "note" }));
    }

    #[test]
    fn a_model_reads_text_once_and_base64_never() {
        let audio = json!({ "type": "audio", "data": "QUJDRA==", "mimeType": "audio/wav" });
        let once = text("once");
        for (content, structured) in [
            (json!([once]), json!({ "content": "once" })),
            (json!([once]), json!({ "text": "once", "size": 4 })),
            (json!([once]), json!("once")),
            (json!([once, audio]), json!({ "content": [once, audio] })),
            (json!([once, text("2")]), json!({ "result": ["once", 2] })),
            (json!([once, audio]), json!({ "files": [{ "bytes": "QUJDRA==" }] })),
        ] {
            let output = output(json!({ "content": content, "structuredContent": structured }));
            let read = scopetree_host::brief::result("files__read", &output, false);
            assert!(read.matches("once").count() == 1 && !read.contains("QUJD"), "{read}");
        }
    }

    #[test]
    fn a_failure_has_a_code_and_a_message() {
        let result = json!({ "content": [text("no")], "isError": true });
        assert_eq!(output(result), json!({ "error": { "code": "failed", "message": "no" } }));
    }
}
