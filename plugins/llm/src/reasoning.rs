//! Reasoning that a model must be shown again. It is stored, so no genai type is in its format.

use genai::chat::{ContentPart, CustomPart};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    model: String,
    reasoning: Vec<Part>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Part {
    Text(String),
    Signature(String),
    Opaque(Value),
}

/// The reasoning among `parts`, as a message's `provider_data`.
pub(crate) fn store(model: &str, parts: &[ContentPart]) -> Option<Value> {
    let keep = |part: &ContentPart| match part {
        ContentPart::ReasoningContent(text) => Some(Part::Text(text.clone())),
        ContentPart::ThoughtSignature(signature) => Some(Part::Signature(signature.clone())),
        ContentPart::Custom(custom) => Some(Part::Opaque(custom.data.clone())),
        _ => None,
    };
    let reasoning: Vec<_> = parts.iter().filter_map(keep).collect();
    if reasoning.is_empty() {
        return None;
    }
    serde_json::to_value(Stored { version: VERSION, model: model.to_owned(), reasoning }).ok()
}

/// What [`store`] kept, if this same model wrote it: another would refuse the signatures.
pub(crate) fn restore(model: &str, data: Option<&Value>) -> Vec<ContentPart> {
    let stored = data.and_then(|data| Stored::deserialize(data).ok());
    let stored = stored.filter(|stored| stored.version == VERSION && stored.model == model);
    let restore = |part| match part {
        Part::Text(text) => ContentPart::ReasoningContent(text),
        Part::Signature(signature) => ContentPart::ThoughtSignature(signature),
        Part::Opaque(data) => ContentPart::Custom(CustomPart { model_iden: None, data }),
    };
    stored.into_iter().flat_map(|stored| stored.reasoning).map(restore).collect()
}
