use serde_json::{Value, json};

use super::{CACHED_TOKENS, OUTPUT_TOKENS, Turn, pieces, signature, stop_reason};
use crate::provider::answer::{Answer, End, Part};

pub(super) fn events(answer: &Answer, turn: Turn) -> Vec<Value> {
    let usage = json!({
        "input_tokens": turn.input_tokens() - CACHED_TOKENS,
        "cache_read_input_tokens": CACHED_TOKENS,
        "output_tokens": 1,
    });
    let message = json!({"id": "msg", "role": "assistant", "content": [], "usage": usage});
    let mut events =
        vec![json!({"type": "message_start", "message": message}), json!({"type": "ping"})];

    let deltas = |kind: &str, field: &str, text: &str| -> Vec<Value> {
        pieces(text).into_iter().map(|piece| json!({"type": kind, field: piece})).collect()
    };
    for (index, part) in answer.parts.iter().enumerate() {
        let (start, deltas) = match part {
            Part::Reasoning(text) => {
                let signature = signature(turn.prefix, index, text);
                let mut all = deltas("thinking_delta", "thinking", text);
                all.push(json!({"type": "signature_delta", "signature": signature}));
                (json!({"type": "thinking", "thinking": "", "signature": ""}), all)
            }
            Part::Text(text) => {
                (json!({"type": "text", "text": ""}), deltas("text_delta", "text", text))
            }
            Part::Call { id, tool, arguments } => (
                json!({"type": "tool_use", "id": turn.call_id(id, index), "name": tool, "input": {}}),
                deltas("input_json_delta", "partial_json", arguments),
            ),
        };
        events.push(json!({"type": "content_block_start", "index": index, "content_block": start}));
        for delta in deltas {
            events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        }
        events.push(json!({"type": "content_block_stop", "index": index}));
    }

    if let Some(reason) = stop_reason(answer, ["end_turn", "tool_use", "max_tokens", "refusal"]) {
        let (delta, usage) =
            (json!({"stop_reason": reason}), json!({"output_tokens": OUTPUT_TOKENS}));
        events.push(json!({"type": "message_delta", "delta": delta, "usage": usage}));
        events.push(json!({"type": "message_stop"}));
    } else if answer.end == End::Overloaded {
        let error = json!({"type": "overloaded_error", "message": "Overloaded"});
        events.push(json!({"type": "error", "error": error}));
    }
    events
}
