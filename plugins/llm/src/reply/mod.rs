//! One attempt: the request, its stream read to the end, and whether the reply is whole.

mod events;
mod screen;

use rig_core::ProviderError;
use rig_core::completion::{CompletionResponse, FinishReason};
use rig_core::message::ToolCall;
use scopetree_host::{ModelErrorKind, ModelReply, ModelRequest, ToolUse, Usage};
use serde_json::Value;

use self::events::Events;
use self::screen::{Screen, Seen};
use crate::codec::{Decoder, Request};
use crate::failure::Failure;
use crate::format::Format;
use crate::model::Settings;
use crate::request::Prepared;
use crate::stored::Stored;

/// Compatible servers have their own words for a normal end, such as `eos`, so only these fail.
const STOPPED: [&str; 8] =
    ["filter", "safety", "prohibited", "recitation", "blocklist", "sensitive", "refusal", "pause"];
const FAILED: [&str; 6] = ["error", "abort", "cancel", "timeout", "malformed", "insufficient"];
const UNENDED: &str = "the stream ended before its last event";

/// A failed attempt's tokens are counted here, and a whole reply's by the agent.
pub(crate) async fn receive(
    settings: &Settings,
    prepared: Prepared,
    asked: &ModelRequest<'_>,
) -> Result<ModelReply, Failure> {
    let mut bill = Bill { screen: Screen::new(settings), settings, asked, cost: None };
    let response =
        read(settings, prepared.request, prepared.decoder, &mut bill.screen, asked).await?;
    bill.update(&response);
    judge(settings, &response, &bill.screen.seen)?;

    let mut reply = ModelReply::text(response.text());
    reply.calls = response.tool_calls().map(tool_use).collect();
    reply.usage = bill.take().unwrap_or_default();
    let format = settings.endpoint.format;
    let stored = Stored::new(&settings.model, format, prepared.context, &response.choice);
    reply.provider_data = serde_json::to_value(stored).ok();
    Ok(reply)
}

async fn read(
    settings: &Settings,
    request: Request,
    mut decoder: Decoder,
    screen: &mut Screen<'_>,
    asked: &ModelRequest<'_>,
) -> Result<CompletionResponse, Failure> {
    let broken = |error| match error {
        ProviderError::Truncated => Failure::broken(settings, UNENDED),
        other => Failure::broken(settings, &other.to_string()),
    };
    let mut events = Events::open(settings, request).await?;
    while !decoder.has_ended()
        && let Some(data) = events.next().await?
    {
        for data in screen.pass(data)? {
            asked.stream_text(&decoder.feed(data).map_err(broken)?).await;
        }
    }
    events.close().await;
    decoder.finish().await.map_err(broken)
}

/// Counts what an attempt has cost, however it ends: an interrupt drops it.
struct Bill<'a> {
    screen: Screen<'a>,
    settings: &'a Settings,
    asked: &'a ModelRequest<'a>,
    /// As the server reports it.
    cost: Option<f64>,
}

impl Bill<'_> {
    fn update(&mut self, response: &CompletionResponse) {
        let reported = &response.usage;
        if reported.input_tokens.is_none() && reported.output_tokens.is_none() {
            return;
        }
        let mut usage =
            Usage::new(reported.input_tokens.unwrap_or(0), reported.output_tokens.unwrap_or(0));
        usage.cache_read_tokens = reported.cached_input_tokens.unwrap_or(0);
        usage.cache_write_tokens = reported.cache_creation_input_tokens.unwrap_or(0);
        self.screen.seen.usage = Some(usage);
        self.cost = reported.cost.map(|cost| cost.total).filter(|cost| *cost >= 0.0);
    }

    fn take(&mut self) -> Option<Usage> {
        let mut usage = self.screen.seen.usage.take()?;
        let at = |price: Option<crate::Price>| price.map(|price| price.cost_of(&usage));
        usage.cost_usd = at(self.settings.price).or(self.cost).or(at(self.settings.facts().price));
        Some(usage)
    }
}

impl Drop for Bill<'_> {
    fn drop(&mut self) {
        if let Some(usage) = self.take() {
            self.asked.session().add_usage(usage);
        }
    }
}

/// rig takes a pause, a refusal and an empty reply for successes.
fn judge(settings: &Settings, response: &CompletionResponse, seen: &Seen) -> Result<(), Failure> {
    use ModelErrorKind::{ContextOverflow, Empty, TruncatedToolCall, Unfinished};

    let model = &settings.model;
    let reason = seen.stop_reason.as_str();
    let cut_off = |why: &str, kind| Err(Failure::cut_off(settings, why).of_kind(kind));
    let calls = response.tool_calls().count();
    if seen.has_refusal {
        return Err(Failure::fatal(format!("{model} refused to answer")).of_kind(Unfinished));
    }
    if matches!(reason, "model_context_window_exceeded" | "model_length") {
        return cut_off(&format!("it filled the context ({reason})"), ContextOverflow);
    }
    let finish = response.finish_reason();
    if finish == Some(FinishReason::Length) {
        let kind = if calls.max(seen.calls) > 0 { TruncatedToolCall } else { Unfinished };
        return cut_off(&format!("it reached the token limit ({reason})"), kind);
    }
    let word = reason.to_ascii_lowercase();
    let says = |words: &[&str]| words.iter().any(|part| word.contains(part));
    if finish == Some(FinishReason::ContentFilter) || says(&STOPPED) {
        return cut_off(&format!("the provider stopped it ({reason})"), Unfinished);
    }
    let is_in_doubt = settings.endpoint.format == Format::Chat
        && (seen.went_on || matches!(finish, Some(FinishReason::Other(_))));
    let why_broken = if says(&FAILED) {
        format!("it ended with {reason:?}")
    } else if is_in_doubt && !seen.is_done {
        UNENDED.to_owned()
    } else if let Some(error) = &response.error {
        error.clone()
    } else if calls < seen.calls || calls == 0 && finish == Some(FinishReason::ToolCalls) {
        "it announced a tool call that did not arrive".to_owned()
    } else if calls == 0 && response.text().trim().is_empty() {
        return Err(Failure::fatal(format!("{model} gave an empty reply")).of_kind(Empty));
    } else {
        return Ok(());
    };
    Err(Failure::broken(settings, &why_broken))
}

fn tool_use(call: &ToolCall) -> ToolUse {
    // rig completes cut arguments. The text as it came makes the host refuse the call.
    let input = match &call.function.invalid_arguments {
        Some(raw) => Value::String(raw.clone()),
        None => call.function.arguments_value(),
    };
    let made = ToolUse::new(call.function.name.as_str(), input);
    match call.id.provider() {
        Some(id) => made.with_id(id.as_str()),
        None => made,
    }
}
