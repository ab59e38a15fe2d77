//! An answer as server-sent events.

mod anthropic;
mod chat;
mod responses;

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

use super::{Answer, End, Format};

/// Starts the id of a call that Gemini has signed.
pub(super) const GEMINI_CALL: &str = "function-call-";
pub(super) const GEMINI_SIGNATURE: &str = "c2lnbmVkLWJ5LWdlbWluaQ==";
/// Ends the id of an item that is valid only after its reasoning.
pub(super) const AFTER_REASONING: &str = "_reasoned";
const CACHED_TOKENS: usize = 6;
const OUTPUT_TOKENS: usize = 5;

/// What a reply depends on in its request.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Turn {
    pub(super) number: usize,
    pub(super) prefix: u64,
    pub(super) tokens: Option<usize>,
}

impl Turn {
    fn input_tokens(self) -> usize {
        self.tokens.unwrap_or(10)
    }

    fn call_id(self, chosen: &Option<String>, place: usize) -> String {
        chosen.clone().unwrap_or_else(|| format!("call_{}_{place}", self.number))
    }
}

pub(super) fn events(format: Format, answer: &Answer, turn: Turn) -> String {
    let named = |events: Vec<Value>| {
        let name = |event: &Value| event["type"].as_str().unwrap().to_owned();
        events.iter().map(|event| format!("event: {}\ndata: {event}\n\n", name(event))).collect()
    };
    match format {
        Format::Anthropic => named(anthropic::events(answer, turn)),
        Format::OpenAi => chat::events(answer, turn),
        Format::Responses => named(responses::events(answer, turn)),
    }
}

/// Binds a thinking block to its words, its place in the reply, and all that came before.
pub(super) fn signature(prefix: u64, place: usize, thinking: &str) -> String {
    let mut hasher = DefaultHasher::new();
    (prefix, place, thinking).hash(&mut hasher);
    format!("signed-{:016x}", hasher.finish())
}

pub(super) fn ciphertext(reasoning: &str) -> String {
    signature(0, 0, reasoning)
}

fn stop_reason<'a>(answer: &Answer, [done, calls, limit, filter]: [&'a str; 4]) -> Option<&'a str> {
    let has_calls =
        answer.parts.iter().any(|part| matches!(part, super::answer::Part::Call { .. }));
    match answer.end {
        End::Complete => Some(if has_calls { calls } else { done }),
        End::TokenLimit => Some(limit),
        End::Filtered => Some(filter),
        End::Overloaded | End::Cut | End::Broken | End::Stalled => None,
    }
}

fn pieces(text: &str) -> Vec<String> {
    text.chars().collect::<Vec<_>>().chunks(7).map(String::from_iter).collect()
}
