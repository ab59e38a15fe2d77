//! A reply's blocks as they are stored in a message's `provider_data`. No rig type is in the format.
//!
//! Version 2 keeps every block in order. Version 1 kept only the reasoning, and is still read.

use rig_core::message::{AssistantContent, Opaque, Reasoning, Text, ToolCall};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::format::Format;

const VERSION: u32 = 2;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stored {
    version: u32,
    model: String,
    format: Format,
    #[serde(flatten)]
    pub(crate) context: Context,
    blocks: Vec<Block>,
}

/// What a reply's reasoning depends on.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Context {
    /// A hash of all that came before the reply, for a model that binds its reasoning to that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) prefix: Option<String>,
    /// The server refused the earlier replies' reasoning, so that is never sent again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) restarted: bool,
}

/// Each `item` is the block as the provider wrote it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text {
        bytes: usize,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        item: Option<Value>,
    },
    /// The next of the message's calls. Its item lacks the name and the arguments.
    Call {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        item: Option<Value>,
    },
    Reasoning {
        item: Value,
    },
    Other {
        item: Value,
    },
}

impl Stored {
    pub(crate) fn new(
        model: &str,
        format: Format,
        context: Context,
        content: &[AssistantContent],
    ) -> Self {
        let blocks = content.iter().filter_map(Block::new).collect();
        Self { version: VERSION, model: model.to_owned(), format, context, blocks }
    }

    /// What was stored, if this same model wrote it: another would refuse the signatures.
    pub(crate) fn read(data: &Value, model: &str, format: Format) -> Option<Self> {
        let stored = match data["version"].as_u64()? {
            1 => Version1::deserialize(data).ok()?.upgrade(),
            _ => Self::deserialize(data).ok()?,
        };
        let is_ours = stored.version == VERSION && stored.model == model && stored.format == format;
        is_ours.then_some(stored)
    }

    pub(crate) fn drop_reasoning(&mut self) {
        self.blocks.retain(|block| !matches!(block, Block::Reasoning { .. }));
        if self.format == Format::Responses {
            // An item's id ties it to the reasoning before it.
            for block in &mut self.blocks {
                if let Block::Text { item, .. } | Block::Call { item } = block {
                    *item = None;
                }
            }
        }
    }

    pub(crate) fn has_reasoning(&self) -> bool {
        self.blocks.iter().any(|block| matches!(block, Block::Reasoning { .. }))
    }

    /// The reply in its own order. The words and the arguments are always the message's own.
    pub(crate) fn restore(self, mut text: &str, calls: Vec<ToolCall>) -> Vec<AssistantContent> {
        let mut calls = calls.into_iter();
        let mut content = Vec::new();
        for block in self.blocks {
            content.extend(match block {
                Block::Text { bytes, item } => {
                    let (piece, rest) = text.split_at(text.floor_char_boundary(bytes));
                    text = rest;
                    let item = item.filter(|item| is_item_of(piece, item));
                    Some(with_item(AssistantContent::Text(Text::new(piece)), item))
                }
                Block::Call { item } => calls.next().map(|call| {
                    let item = item.and_then(|item| complete_call(self.format, item, &call));
                    with_item(AssistantContent::ToolCall(call), item)
                }),
                Block::Reasoning { item } => {
                    // In Chat Completions rig sends the block's text, under the item's one text field.
                    let mut fields = item.as_object().into_iter().flatten();
                    let text = fields.find_map(|(_, value)| value.as_str()).unwrap_or_default();
                    Some(AssistantContent::Reasoning(Reasoning::new(text)).with_native(item))
                }
                Block::Other { item } => {
                    Some(AssistantContent::Opaque(Opaque { item, replay: true }))
                }
            });
        }
        content.extend(plain(text, calls));
        content
    }
}

/// A reply of which only the text and the calls are known.
pub(crate) fn plain(
    text: &str,
    calls: impl IntoIterator<Item = ToolCall>,
) -> impl Iterator<Item = AssistantContent> {
    let text = (!text.trim().is_empty()).then(|| AssistantContent::Text(Text::new(text)));
    text.into_iter().chain(calls.into_iter().map(AssistantContent::ToolCall))
}

impl Block {
    fn new(content: &AssistantContent) -> Option<Self> {
        let mut item = content.native_item().cloned();
        match content {
            AssistantContent::Text(Text { text, .. }) => {
                item.take_if(|item| *item == json!({ "type": "text", "text": text }));
                Some(Self::Text { bytes: text.len(), item })
            }
            AssistantContent::ToolCall(_) => {
                if let Some(Value::Object(fields)) = &mut item {
                    fields.retain(|field, _| {
                        !matches!(field.as_str(), "name" | "input" | "arguments" | "function")
                    });
                }
                Some(Self::Call { item })
            }
            AssistantContent::Reasoning(_) => Some(Self::Reasoning { item: item? }),
            AssistantContent::Opaque(Opaque { item, replay: true }) => {
                Some(Self::Other { item: item.clone() })
            }
            _ => None,
        }
    }
}

fn with_item(content: AssistantContent, item: Option<Value>) -> AssistantContent {
    match item {
        Some(item) => content.with_native(item),
        None => content,
    }
}

/// Whether `item` still says `text`, which whoever built the request may have changed.
fn is_item_of(text: &str, item: &Value) -> bool {
    let parts = item["content"].as_array().map_or(std::slice::from_ref(item), Vec::as_slice);
    parts.iter().filter_map(|part| part["text"].as_str()).collect::<String>() == text
}

/// `None` for an item that adds nothing to the call. rig hashes and copies each one that it is given.
fn complete_call(format: Format, mut item: Value, call: &ToolCall) -> Option<Value> {
    let arguments = || call.function.arguments_value();
    let fields = item.as_object_mut()?;
    let (field, arguments) = match format {
        Format::Messages => ("input", arguments()),
        Format::Responses => ("arguments", arguments().to_string().into()),
        // rig fills these in itself.
        Format::Chat => {
            let is_usual = |field: &String| matches!(field.as_str(), "id" | "index" | "type");
            return (!fields.keys().all(is_usual)).then_some(item);
        }
    };
    fields.insert("name".into(), call.function.name.as_str().into());
    fields.insert(field.into(), arguments);
    Some(item)
}

#[derive(Deserialize)]
struct Version1 {
    model: String,
    reasoning: Vec<Part>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Part {
    Text(String),
    Signature(String),
    Opaque(Value),
}

impl Version1 {
    fn upgrade(self) -> Stored {
        let format =
            if self.model.starts_with("anthropic::") { Format::Messages } else { Format::Chat };
        let mut items = Vec::new();
        let (mut text, mut signature) = (None, None);
        for part in self.reasoning {
            match part {
                Part::Text(text) if format == Format::Chat => {
                    items.push(json!({ "reasoning_content": text }));
                }
                _ if format == Format::Chat => {}
                Part::Text(part) => text = Some(part),
                Part::Signature(part) => signature = Some(part),
                Part::Opaque(item) => items.push(item),
            }
            if text.is_some() && signature.is_some() {
                let (text, signature) = (text.take(), signature.take());
                items.push(json!({ "type": "thinking", "thinking": text, "signature": signature }));
            }
        }
        let blocks = items.into_iter().map(|item| Block::Reasoning { item }).collect();
        Stored { version: VERSION, model: self.model, format, context: Context::default(), blocks }
    }
}
