use serde_json::{Value, json};

use super::{CACHED_TOKENS, GEMINI_CALL, GEMINI_SIGNATURE, OUTPUT_TOKENS, Turn};
use super::{ciphertext, pieces, stop_reason};
use crate::provider::answer::{Answer, End, Habit, Part};

pub(super) fn events(answer: &Answer, turn: Turn) -> String {
    let habit = answer.habit;
    let first_content = if habit == Habit::LlamaCpp { Value::Null } else { "".into() };
    let mut deltas = vec![json!({"role": "assistant", "content": first_content})];
    for part in &answer.parts {
        match part {
            Part::Reasoning(text) => deltas.extend(reasoning(habit, text)),
            Part::Text(text) => {
                deltas.extend(pieces(text).iter().map(|piece| json!({"content": piece})));
            }
            Part::Call { .. } => {}
        }
    }
    deltas.extend(calls(answer, turn));

    let chunk = |delta: Value| {
        let choice = json!({"index": 0, "delta": delta, "finish_reason": null});
        json!({"object": "chat.completion.chunk", "choices": [choice]})
    };
    let mut chunks: Vec<_> = deltas.into_iter().map(chunk).collect();
    let for_calls = if habit == Habit::Gemini { "stop" } else { "tool_calls" };
    let reason = stop_reason(answer, ["stop", for_calls, "length", "content_filter"]);
    if let Some(reason) = reason {
        let ends_at_once = matches!(habit, Habit::Gemini | Habit::Mistral);
        if !ends_at_once {
            chunks.push(chunk(json!({})));
        }
        chunks.last_mut().unwrap()["choices"][0]["finish_reason"] = reason.into();
        if !ends_at_once {
            chunks.push(json!({"choices": []}));
        }
        let last = chunks.last_mut().unwrap();
        last["usage"] = json!({
            "prompt_tokens": turn.input_tokens(),
            "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
            "completion_tokens": OUTPUT_TOKENS,
        });
        match habit {
            Habit::OpenRouter => last["usage"]["cost"] = 0.25.into(),
            Habit::LlamaCpp => last["timings"] = json!({"prompt_ms": 1.5}),
            _ => {}
        }
    } else if answer.end == End::Overloaded {
        let mut failure = json!({"error": {"type": "server_error", "message": "Overloaded"}});
        if habit == Habit::OpenRouter {
            failure["error"] = json!({"code": 502, "message": "Overloaded"});
            failure["choices"] = json!([{"delta": {"content": ""}, "finish_reason": "error"}]);
        }
        chunks.push(failure);
    }

    let data = chunks.iter().map(Value::to_string).chain(reason.map(|_| "[DONE]".to_owned()));
    let event = |data| match habit {
        Habit::Gemini => format!("data: {data}\r\n\r\n"),
        Habit::OpenRouter => format!(": OPENROUTER PROCESSING\n\ndata: {data}\n\n"),
        _ => format!("data: {data}\n\n"),
    };
    data.map(event).collect()
}

fn reasoning(habit: Habit, text: &str) -> Vec<Value> {
    let delta = |piece: String| match habit {
        Habit::OpenRouter | Habit::Vllm | Habit::Ollama => {
            json!({"content": "", "reasoning": piece})
        }
        Habit::Mistral => {
            json!({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": piece}]}]})
        }
        _ => json!({"reasoning_content": piece}),
    };
    let detail = json!({"type": "reasoning.encrypted", "data": ciphertext(text), "index": 0});
    let details = (habit == Habit::OpenRouter).then(|| json!({"reasoning_details": [detail]}));
    pieces(text).into_iter().map(delta).chain(details).collect()
}

fn calls(answer: &Answer, turn: Turn) -> Vec<Value> {
    let mut starts = Vec::new();
    let mut rests = Vec::new();
    for part in &answer.parts {
        let Part::Call { id, tool, arguments } = part else { continue };
        let index = starts.len();
        let id = turn.call_id(id, index);
        let function = json!({"name": tool, "arguments": arguments});
        let mut call = json!({"id": id, "type": "function", "function": function});
        match answer.habit {
            Habit::Gemini => {
                call["id"] = format!("{GEMINI_CALL}{id}").into();
                call["extra_content"] = json!({"google": {"thought_signature": GEMINI_SIGNATURE}});
            }
            Habit::Ollama => call["index"] = 0.into(),
            Habit::Mistral => call["index"] = index.into(),
            _ => {
                call["index"] = index.into();
                call["function"]["arguments"] = "".into();
                rests.push(pieces(arguments));
            }
        }
        starts.push(call);
    }
    if answer.habit == Habit::Mistral {
        return vec![json!({"content": "", "tool_calls": starts})];
    }
    for round in 0..rests.iter().map(Vec::len).max().unwrap_or(0) {
        for (index, pieces) in rests.iter().enumerate() {
            starts.extend(pieces.get(round).map(|piece| match answer.habit {
                Habit::Vllm => json!({
                    "index": index, "id": null, "type": null,
                    "function": {"name": null, "arguments": piece},
                }),
                _ => json!({"index": index, "function": {"arguments": piece}}),
            }));
        }
    }
    starts.into_iter().map(|call| json!({"tool_calls": [call]})).collect()
}
