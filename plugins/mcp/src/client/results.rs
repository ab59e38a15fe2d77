//! An MCP tool result as the host's kind, which is one JSON object.

use rmcp::model::{CallToolResult, ContentBlock};
use scopetree_host::{ErrorCode, ToolResult};
use serde_json::{Map, Value, json};

pub(super) fn convert(result: CallToolResult) -> ToolResult {
    let structured = result.structured_content;
    // A server repeats its structured content as text, for older clients.
    let is_repeat =
        |text: &str| structured.is_some() && serde_json::from_str(text).ok() == structured;
    let parts = result.content.iter().map(describe).filter(|text| !is_repeat(text));
    let text = parts.collect::<Vec<_>>().join("\n");
    let mut output = match structured {
        Some(Value::Object(fields)) => fields,
        Some(value) => Map::from_iter([("value".to_owned(), value)]),
        None => Map::new(),
    };
    let is_error = result.is_error == Some(true);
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

/// Models get text only, so anything else is named and left out.
fn describe(block: &ContentBlock) -> String {
    let block = json!(block);
    let inner = block.get("resource").unwrap_or(&block);
    if let Some(text) = inner["text"].as_str() {
        return text.to_owned();
    }
    let facts = [&block["type"], &inner["mimeType"], &inner["uri"]];
    format!(
        "[not shown: {}]",
        facts.into_iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn output(result: Value) -> Value {
        convert(serde_json::from_value(result).unwrap()).output
    }

    #[test]
    fn text_is_joined_and_media_is_named() {
        let content = json!([
            { "type": "text", "text": "one" },
            { "type": "image", "data": "AAAA", "mimeType": "image/png" },
            { "type": "resource", "resource": { "uri": "note:1", "text": "two" } },
        ]);
        let text = "one\n[not shown: image, image/png]\ntwo";
        assert_eq!(output(json!({ "content": content })), json!({ "text": text }));
    }

    #[test]
    fn structured_content_is_the_result_and_only_its_repeat_is_dropped() {
        let content =
            json!([{ "type": "text", "text": "{ \"n\": 1 }" }, { "type": "text", "text": "note" }]);
        let result = json!({ "content": content, "structuredContent": { "n": 1 } });
        assert_eq!(output(result), json!({ "n": 1, "text": "note" }));
    }

    #[test]
    fn a_failure_has_a_code_and_a_message() {
        let result = json!({ "content": [{ "type": "text", "text": "no" }], "isError": true });
        assert_eq!(output(result), json!({ "error": { "code": "failed", "message": "no" } }));
    }
}
