//! One model call, in a span under OpenTelemetry's GenAI names.

use serde_json::json;
use tracing::field::{Empty, display};
use tracing::{Instrument, Span, info_span};

use crate::{Link, Model, ModelError, ModelReply, ModelRequest};

/// Asks `model`, and counts what its reply has cost.
pub(super) async fn chat(
    link: &Link,
    model: &dyn Model,
    request: &ModelRequest<'_>,
) -> anyhow::Result<ModelReply> {
    let span = span(link, model);
    let reply = model.respond(request).instrument(span.clone()).await;
    match &reply {
        Ok(reply) => {
            link.add_usage(reply.usage);
            record_reply(&span, reply, link.session().traces_content());
        }
        Err(error) => {
            let kind = error.downcast_ref().map(|error| format!("{:?}", ModelError::kind(error)));
            span.record("error.type", kind.as_deref().unwrap_or("failed"));
            span.record("otel.status_code", "error");
        }
    }
    reply
}

fn span(link: &Link, model: &dyn Model) -> Span {
    let (provider, name) = match model.qualified_name().map(|name| (name.split_once("::"), name)) {
        Some((Some((provider, name)), _)) => (Some(provider), Some(name)),
        whole => (None, whole.map(|(_, name)| name)),
    };
    info_span!(
        target: "scopetree_host::trace",
        parent: link.span().id(),
        "chat",
        otel.name = name.map_or_else(|| "chat".to_owned(), |name| format!("chat {name}")),
        otel.kind = "client",
        otel.status_code = Empty,
        "error.type" = Empty,
        gen_ai.operation.name = "chat",
        gen_ai.conversation.id = link.session().id().as_str(),
        gen_ai.provider.name = provider.map(|name| name.trim_end_matches("-responses")),
        gen_ai.request.model = name,
        gen_ai.response.finish_reasons = Empty,
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
        gen_ai.usage.cache_read.input_tokens = Empty,
        gen_ai.usage.cache_creation.input_tokens = Empty,
        gen_ai.output.messages = Empty,
    )
}

fn record_reply(span: &Span, ModelReply { text, calls, usage, .. }: &ModelReply, in_full: bool) {
    let reason = if calls.is_empty() { "stop" } else { "tool_call" };
    span.record("gen_ai.response.finish_reasons", reason);
    // OpenTelemetry has no unsigned numbers, and would take them as text.
    for (field, tokens) in [
        ("gen_ai.usage.input_tokens", usage.input_tokens),
        ("gen_ai.usage.output_tokens", usage.output_tokens),
        ("gen_ai.usage.cache_read.input_tokens", usage.cache_read_tokens),
        ("gen_ai.usage.cache_creation.input_tokens", usage.cache_write_tokens),
    ] {
        span.record(field, tokens.cast_signed());
    }
    if in_full {
        let parts = [json!({ "type": "text", "content": text })];
        let message = json!({ "role": "assistant", "parts": parts, "finish_reason": reason });
        span.record("gen_ai.output.messages", display(json!([message])));
    }
}
