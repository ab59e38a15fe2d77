//! One request, and its stream read to the end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::StreamExt;
use genai::chat::{ChatRequest, ChatStreamEvent, ContentPart, StopReason, StreamEnd, ToolCall};
use scopetree_host::{ModelReply, ModelRequest, ToolUse};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::failure::Failure;
use crate::retry::Retry;
use crate::{Llm, reasoning};

/// These bound a server that streams, or sends pings, for ever.
const STREAM_MIB: usize = 64;
const STREAM_TIME: Duration = Duration::from_secs(2 * 60 * 60);

/// What the raw events show and genai's do not.
#[derive(Default)]
struct Wire {
    bytes: AtomicUsize,
    /// Told of every event, also a keep-alive comment or an empty delta.
    heard: Notify,
    /// Servers that send this field want it back; those that call it otherwise refuse it.
    has_reasoning_content: AtomicBool,
    /// OpenAI sends a refusal in a field of its own, and then ends the reply as usual.
    has_refusal: AtomicBool,
}

fn is_refusal(event: &str) -> bool {
    event.contains("\"refusal\"")
        && serde_json::from_str::<Value>(event).is_ok_and(|event| {
            event["choices"][0]["delta"]["refusal"].as_str().is_some_and(|text| !text.is_empty())
        })
}

pub(crate) async fn receive(
    llm: &Llm,
    chat: ChatRequest,
    request: &ModelRequest<'_>,
) -> Result<ModelReply, Failure> {
    let wire = Arc::new(Wire::default());
    let seen = wire.clone();
    let options = llm.options.clone().with_raw_frame_fn(move |_, frame| {
        seen.heard.notify_one();
        seen.bytes.fetch_add(frame.data.len(), Relaxed);
        seen.has_refusal.fetch_or(is_refusal(frame.data), Relaxed);
        seen.has_reasoning_content.fetch_or(frame.data.contains("\"reasoning_content\""), Relaxed);
    });
    let response = llm.client.exec_chat_stream(llm.target.clone(), chat, Some(&options)).await;
    let mut stream = response.map_err(|error| Failure::from_error(llm, &error))?.stream;

    let (mut text, started) = (String::new(), Instant::now());
    loop {
        let sign_of_life = async {
            tokio::select! {
                biased;
                event = stream.next() => Some(event),
                () = wire.heard.notified() => None,
            }
        };
        let Ok(event) = timeout(llm.stall_timeout, sign_of_life).await else {
            let (address, limit) = (&llm.address, llm.stall_timeout);
            return Err(Failure::fatal(format!("timed out: {address} sent nothing for {limit:?}")));
        };
        let bytes = wire.bytes.load(Relaxed);
        if bytes > STREAM_MIB << 20 {
            return Err(Failure::cut_off(llm, &format!("its stream passed {STREAM_MIB} MiB")));
        }
        if started.elapsed() > STREAM_TIME {
            return Err(Failure::cut_off(llm, &format!("it took more than {STREAM_TIME:?}")));
        }
        let Some(event) = event else { continue };
        match event {
            Some(Ok(ChatStreamEvent::Chunk(chunk))) => {
                request.stream_text(&chunk.content).await;
                text += &chunk.content;
            }
            Some(Ok(ChatStreamEvent::End(mut end))) => {
                if wire.has_refusal.load(Relaxed) {
                    return Err(Failure::fatal(format!("{} refused to answer", llm.model)));
                }
                if !wire.has_reasoning_content.load(Relaxed) {
                    end.captured_reasoning_content = None;
                }
                return finish(llm, text, end);
            }
            Some(Ok(_)) => {}
            Some(Err(error)) if text.is_empty() => return Err(Failure::from_error(llm, &error)),
            // What was shown cannot be taken back, and a second try would say it again.
            Some(Err(error)) => {
                return Err(Failure { retry: Retry::Never, ..Failure::from_error(llm, &error) });
            }
            None if bytes == 0 => {
                let address = &llm.address;
                return Err(Failure::fatal(format!("{address} answered without an event stream")));
            }
            None => return Err(Failure::cut_off(llm, "the stream ended before its last event")),
        }
    }
}

fn finish(llm: &Llm, text: String, end: StreamEnd) -> Result<ModelReply, Failure> {
    let mut parts: Vec<ContentPart> = end.captured_content.into_iter().flatten().collect();
    let mut reply = ModelReply::text(text);
    reply.calls = calls(llm, &parts);
    let why_incomplete = match &end.captured_stop_reason {
        Some(StopReason::MaxTokens(raw)) => Some(format!("it reached the token limit ({raw})")),
        Some(StopReason::ContentFilter(raw)) => Some(format!("the provider stopped it ({raw})")),
        Some(StopReason::Other(raw)) if is_abnormal(raw) => Some(format!("it ended with {raw:?}")),
        Some(StopReason::ToolCall(_)) if reply.calls.is_empty() => {
            Some("it announced a tool call that did not arrive".to_owned())
        }
        None => Some("the stream gave no reason for ending".to_owned()),
        Some(_) => None,
    };
    if let Some(why) = why_incomplete {
        return Err(Failure::cut_off(llm, &why));
    }
    if !parts.iter().any(|part| matches!(part, ContentPart::ReasoningContent(_))) {
        parts.extend(end.captured_reasoning_content.map(ContentPart::ReasoningContent));
    }
    reply.provider_data = reasoning::store(&llm.model, &parts);
    let usage = end.captured_usage.unwrap_or_default();
    let count = |tokens: Option<i32>| tokens.and_then(|n| n.try_into().ok()).unwrap_or(0);
    reply.usage.input_tokens = count(usage.prompt_tokens);
    reply.usage.output_tokens = count(usage.completion_tokens);
    Ok(reply)
}

/// Compatible servers have their own words for a normal end, such as `eos`, so only these fail.
fn is_abnormal(reason: &str) -> bool {
    matches!(reason, "error" | "abort" | "pause_turn" | "insufficient_system_resource")
}

fn calls(llm: &Llm, parts: &[ContentPart]) -> Vec<ToolUse> {
    let calls: Vec<&ToolCall> = parts.iter().filter_map(ContentPart::as_tool_call).collect();
    // Where a server skips an index, genai fills the gap with the next call's first fragment.
    let is_filler = |call: &ToolCall, next: &ToolCall| {
        (&call.call_id, &call.fn_name) == (&next.call_id, &next.fn_name)
            && (call.fn_arguments.is_string() || call.fn_arguments == next.fn_arguments)
    };
    let convert = |call: &ToolCall| {
        // Arguments that are not JSON stay a string, which the host refuses as a tool error.
        let input = match &call.fn_arguments {
            Value::String(raw) if raw.trim().is_empty() => json!({}),
            other => other.clone(),
        };
        ToolUse::new(llm.provider.tool_name(&call.fn_name), input).with_id(&call.call_id)
    };
    (calls.iter().enumerate())
        .filter(|(place, call)| !calls.get(place + 1).is_some_and(|next| is_filler(call, next)))
        .map(|(_, call)| convert(call))
        .collect()
}
