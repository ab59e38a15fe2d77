//! An answer as server-sent events.

use serde_json::{Value, json};

use super::{Answer, End};

pub(super) fn anthropic(answer: &Answer) -> String {
    let usage = json!({"input_tokens": 4, "cache_read_input_tokens": 6, "output_tokens": 1});
    let message = json!({"id": "msg", "role": "assistant", "content": [], "usage": usage});
    let mut events =
        vec![json!({"type": "message_start", "message": message}), json!({"type": "ping"})];

    let deltas = |kind: &str, field: &str, text: &str| -> Vec<Value> {
        pieces(text).into_iter().map(|piece| json!({"type": kind, field: piece})).collect()
    };
    let mut blocks = Vec::new();
    if let Some(reasoning) = &answer.reasoning {
        let signature = deltas("signature_delta", "signature", "signed-by-the-mock");
        let all = [deltas("thinking_delta", "thinking", reasoning), signature].concat();
        blocks.push((json!({"type": "thinking", "thinking": ""}), all));
    }
    if !answer.text.is_empty() {
        blocks.push((
            json!({"type": "text", "text": ""}),
            deltas("text_delta", "text", &answer.text),
        ));
    }
    for call in &answer.calls {
        let start = json!({"type": "tool_use", "id": call.id, "name": call.tool, "input": {}});
        blocks.push((start, deltas("input_json_delta", "partial_json", &call.arguments)));
    }
    for (index, (start, deltas)) in blocks.into_iter().enumerate() {
        events.push(json!({"type": "content_block_start", "index": index, "content_block": start}));
        for delta in deltas {
            events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        }
        events.push(json!({"type": "content_block_stop", "index": index}));
    }

    if let Some(reason) = stop_reason(answer, ["end_turn", "tool_use", "max_tokens", "refusal"]) {
        let (delta, usage) = (json!({"stop_reason": reason}), json!({"output_tokens": 5}));
        events.push(json!({"type": "message_delta", "delta": delta, "usage": usage}));
        events.push(json!({"type": "message_stop"}));
    } else if answer.end == End::Overloaded {
        let error = json!({"type": "overloaded_error", "message": "Overloaded"});
        events.push(json!({"type": "error", "error": error}));
    }
    let render =
        |event: &Value| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap());
    events.iter().map(render).collect()
}

pub(super) fn openai(answer: &Answer) -> String {
    let mut deltas = vec![json!({"role": "assistant", "content": ""})];
    let reasoning = pieces(answer.reasoning.as_deref().unwrap_or_default());
    deltas.extend(reasoning.iter().map(|piece| json!({"reasoning_content": piece})));
    deltas.extend(pieces(&answer.text).iter().map(|piece| json!({"content": piece})));
    for (index, call) in answer.calls.iter().enumerate() {
        let function = json!({"name": call.tool, "arguments": ""});
        let start =
            json!({"index": index, "id": call.id, "type": "function", "function": function});
        deltas.push(json!({"tool_calls": [start]}));
    }
    // The arguments of parallel calls take turns.
    let arguments: Vec<_> = answer.calls.iter().map(|call| pieces(&call.arguments)).collect();
    for round in 0..arguments.iter().map(Vec::len).max().unwrap_or(0) {
        for (index, pieces) in arguments.iter().enumerate() {
            let more = |piece| json!({"index": index, "function": {"arguments": piece}});
            deltas.extend(pieces.get(round).map(|piece| json!({"tool_calls": [more(piece)]})));
        }
    }

    let chunk = |delta: Value, reason: Option<&str>| {
        let choice = json!({"index": 0, "delta": delta, "finish_reason": reason});
        json!({"object": "chat.completion.chunk", "choices": [choice]}).to_string()
    };
    let mut events: Vec<_> = deltas.into_iter().map(|delta| chunk(delta, None)).collect();
    if let Some(reason) = stop_reason(answer, ["stop", "tool_calls", "length", "content_filter"]) {
        let usage = json!({"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15});
        events.push(chunk(json!({}), Some(reason)));
        events.push(json!({"choices": [], "usage": usage}).to_string());
        events.push("[DONE]".to_owned());
    } else if answer.end == End::Overloaded {
        events
            .push(json!({"error": {"type": "server_error", "message": "Overloaded"}}).to_string());
    }
    events.iter().map(|event| format!("data: {event}\n\n")).collect()
}

fn stop_reason<'a>(answer: &Answer, [done, calls, limit, filter]: [&'a str; 4]) -> Option<&'a str> {
    match answer.end {
        End::Complete => Some(if answer.calls.is_empty() { done } else { calls }),
        End::TokenLimit => Some(limit),
        End::Filtered => Some(filter),
        End::Overloaded | End::Cut | End::Broken | End::Stalled => None,
    }
}

fn pieces(text: &str) -> Vec<String> {
    text.chars().collect::<Vec<_>>().chunks(7).map(String::from_iter).collect()
}
