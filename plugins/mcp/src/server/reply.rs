//! The two forms of a reply.

use base64::{Engine, prelude::BASE64_STANDARD};
use rmcp::model::{CallToolResult, ContentBlock};
use scopetree_host::{Event, Image, Session, ToolResult, brief};
use serde::Deserialize;
use serde_json::{Value, json};

/// The result object with the `news` in it, as structured content and again as text.
pub(super) fn full(result: ToolResult, news: Vec<Event>) -> CallToolResult {
    let mut output = result.output;
    let (notices, updates): (Vec<_>, Vec<_>) =
        news.into_iter().partition(|event| matches!(event, Event::Notice(_)));
    let (messages, updates): (Vec<_>, Vec<_>) =
        updates.into_iter().partition(|event| matches!(event, Event::PluginMessage(_)));
    if let Value::Object(fields) = &mut output {
        let rare = [("updates", updates), ("plugin_messages", messages)];
        let rare = rare.into_iter().filter(|(_, events)| !events.is_empty());
        for (name, events) in [("notices", notices)].into_iter().chain(rare) {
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

pub(super) fn images_of(result: &ToolResult) -> Vec<Image> {
    Vec::deserialize(&result.output["images"]).unwrap_or_default()
}

/// The images that `result` lists, to follow its text. One that `session` lacks is left out.
pub(super) async fn images(session: &Session, result: &ToolResult) -> Vec<ContentBlock> {
    let mut blocks = Vec::new();
    for image in images_of(result) {
        if let Ok(data) = session.read_image(&image).await {
            blocks.push(ContentBlock::image(BASE64_STANDARD.encode(data), image.media_type()));
        }
    }
    blocks
}
