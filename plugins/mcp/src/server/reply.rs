//! The two forms of a reply.

use rmcp::model::{CallToolResult, ContentBlock};
use scopetree_host::{Event, ToolResult, brief};
use serde_json::{Value, json};

/// The result object with the `news` in it, as structured content and again as text.
pub(super) fn full(result: ToolResult, news: Vec<Event>) -> CallToolResult {
    let mut output = result.output;
    let (notices, updates): (Vec<_>, Vec<_>) =
        news.into_iter().partition(|event| matches!(event, Event::Notice(_)));
    if let Value::Object(fields) = &mut output {
        let updates = (!updates.is_empty()).then_some(("updates", updates));
        for (name, events) in [("notices", notices)].into_iter().chain(updates) {
            if let Some(own) = fields.insert(name.into(), json!(events))
                && own != json!([])
            {
                fields.insert(format!("tool_{name}"), own);
            }
        }
    }
    match result.is_error {
        true => CallToolResult::structured_error(output),
        false => CallToolResult::structured(output),
    }
}

pub(super) fn brief(tool: &str, result: &ToolResult, news: &[Event]) -> CallToolResult {
    let news: Vec<_> = news.iter().map(|event| json!(event)).collect();
    let text = brief::with_news(tool, &result.output, result.is_error, &news);
    match result.is_error {
        true => CallToolResult::error(vec![ContentBlock::text(text)]),
        false => CallToolResult::success(vec![ContentBlock::text(text)]),
    }
}
