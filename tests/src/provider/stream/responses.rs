use serde_json::{Value, json};

use super::{AFTER_REASONING, CACHED_TOKENS, OUTPUT_TOKENS, Turn, ciphertext, pieces};
use crate::provider::answer::{Answer, End, Part};

pub(super) fn events(answer: &Answer, turn: Turn) -> Vec<Value> {
    let response =
        json!({"id": "resp", "object": "response", "status": "in_progress", "output": []});
    let mut events = vec![json!({"type": "response.created", "response": response})];
    let mut output: Vec<Value> = Vec::new();
    for (index, part) in answer.parts.iter().enumerate() {
        let follows_reasoning = output.last().is_some_and(|item| item["type"] == "reasoning");
        let suffix = if follows_reasoning { AFTER_REASONING } else { "" };
        let item_id = |kind: &str| format!("{kind}_{}_{index}{suffix}", turn.number);
        let (added, whole, event, streamed) = match part {
            Part::Reasoning(text) => {
                let summary = json!([{"type": "summary_text", "text": text}]);
                (
                    json!({"type": "reasoning", "id": item_id("rs"), "summary": []}),
                    json!({"summary": summary, "encrypted_content": ciphertext(text)}),
                    "reasoning_summary_text",
                    text,
                )
            }
            Part::Text(text) => (
                json!({"type": "message", "id": item_id("msg"), "role": "assistant", "content": []}),
                json!({"content": [{"type": "output_text", "text": text, "annotations": []}]}),
                "output_text",
                text,
            ),
            Part::Call { id, tool, arguments } => (
                json!({
                    "type": "function_call", "id": item_id("fc"),
                    "call_id": turn.call_id(id, index), "name": tool, "arguments": "",
                }),
                json!({"arguments": arguments}),
                "function_call_arguments",
                arguments,
            ),
        };
        let mut item = added.clone();
        item.as_object_mut().unwrap().extend(whole.as_object().unwrap().clone());
        events.push(
            json!({"type": "response.output_item.added", "output_index": index, "item": added}),
        );
        events.extend(pieces(streamed).into_iter().map(|piece| {
            let kind = format!("response.{event}.delta");
            json!({"type": kind, "output_index": index, "item_id": item["id"], "delta": piece})
        }));
        events.push(
            json!({"type": "response.output_item.done", "output_index": index, "item": item}),
        );
        output.push(item);
    }

    let usage = json!({
        "input_tokens": turn.input_tokens(),
        "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
        "output_tokens": OUTPUT_TOKENS,
    });
    let (status, field, detail) = match answer.end {
        End::Complete => ("completed", "error", Value::Null),
        End::TokenLimit => {
            ("incomplete", "incomplete_details", json!({"reason": "max_output_tokens"}))
        }
        End::Filtered => ("incomplete", "incomplete_details", json!({"reason": "content_filter"})),
        End::Overloaded => {
            ("failed", "error", json!({"code": "server_error", "message": "Overloaded"}))
        }
        End::Cut | End::Broken | End::Stalled => return events,
    };
    let response =
        json!({"id": "resp", "status": status, "output": output, "usage": usage, field: detail});
    events.push(json!({"type": format!("response.{status}"), "response": response}));
    events
}
