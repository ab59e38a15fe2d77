//! A failed attempt as one short line, and what could put it right.

use reqwest::StatusCode;
use reqwest::header::HeaderMap;
use scopetree_host::ModelErrorKind;
use serde_json::Value;

use crate::endpoint::root_cause;
use crate::model::Settings;
use crate::retry::{Retry, retry_after};

/// How servers say that a request does not fit, in lower case.
const OVERFLOWS: [&str; 15] = [
    // Anthropic
    "prompt is too long",
    "request_too_large",
    "exceed context limit",
    // OpenAI
    "context_length_exceeded",
    "exceeds the context window",
    "string_above_max_length",
    // OpenRouter, vLLM, Mistral and DeepSeek
    "maximum context length",
    "maximum model length",
    // llama.cpp
    "exceeds the available context size",
    "context size has been exceeded",
    // Gemini
    "exceeds the maximum number of tokens",
    // Ollama and LM Studio
    "exceeds the context length",
    "greater than the context length",
    // xAI
    "maximum prompt length",
    // Bedrock
    "input is too long",
];

/// The types and codes of errors that pass, when they come in a stream.
const PASSING: [&str; 7] = [
    "overloaded_error",
    "rate_limit_error",
    "api_error",
    "timeout_error",
    "server_error",
    "server_is_overloaded",
    "rate_limit_exceeded",
];

pub(crate) struct Failure {
    pub(crate) message: String,
    /// Whether the same request may succeed later.
    pub(crate) retry: Retry,
    pub(crate) remedy: Option<Remedy>,
}

/// What may help more than a wait.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Remedy {
    /// The server does not accept the reasoning that was sent back.
    OmitReasoning,
    /// The server does not accept an image.
    OmitImages,
    /// The agent may know what to do.
    Report(ModelErrorKind),
    /// The request is too long. The error may say how many tokens would fit.
    Compact(Option<u64>),
}

impl Failure {
    pub(crate) fn fatal(message: String) -> Self {
        Self { message, retry: Retry::Never, remedy: None }
    }

    /// A reply that would be no better a second time.
    pub(crate) fn cut_off(settings: &Settings, why: &str) -> Self {
        let why = settings.endpoint.quote(why);
        Self::fatal(format!("the reply of {} was cut off: {why}", settings.model))
    }

    /// A stream that broke, or made no sense.
    pub(crate) fn broken(settings: &Settings, why: &str) -> Self {
        Self { retry: Retry::After(None), ..Self::cut_off(settings, why) }
    }

    pub(crate) fn of_kind(self, kind: ModelErrorKind) -> Self {
        Self { remedy: Some(Remedy::Report(kind)), ..self }
    }

    /// An HTTP status other than 200.
    pub(crate) fn refused(
        settings: &Settings,
        status: StatusCode,
        headers: &HeaderMap,
        body: &str,
    ) -> Self {
        let endpoint = &settings.endpoint;
        let json = serde_json::from_str(body).unwrap_or(Value::Null);
        let status_line =
            format!("{} {}", status.as_str(), status.canonical_reason().unwrap_or(""));
        let mut message = format!("{} answered {}", endpoint.address, status_line.trim_end());
        let detail = endpoint.quote(explanation(&json).unwrap_or(body));
        if !detail.is_empty() {
            message = format!("{message}: {detail}");
        }
        match status.as_u16() {
            401 => message += &format!(" (check {})", endpoint.format.key_variable()),
            404 => {
                message += " (check the model's name and the base URL, which usually ends in /v1)"
            }
            300..=399 => message += " (redirects are not followed)",
            400 if body.contains("/v1/responses") => {
                message += " (name the model as openai-responses::NAME)"
            }
            _ => {}
        }
        let passes = match headers.get("x-should-retry").map(|value| value.as_bytes()) {
            Some(b"true") => true,
            Some(b"false") => false,
            // OpenAI also says 429 of an empty account, which no wait will fix.
            _ => {
                is_passing(status.as_u16().into()) && json["error"]["code"] != "insufficient_quota"
            }
        };
        let wait = retry_after(headers, jiff::Timestamp::now());
        let retry = if passes { Retry::After(wait) } else { Retry::Never };
        let remedy = match status.as_u16() {
            413 => Some(Remedy::Compact(None)),
            400 | 422 | 500 => remedy_for(body),
            _ => None,
        };
        Self { message, retry, remedy }
    }

    /// An error event in a stream that had begun with status 200.
    pub(crate) fn reported(settings: &Settings, error: &Value) -> Self {
        let passes = PASSING.iter().any(|kind| error["type"] == *kind || error["code"] == *kind)
            || error["code"].as_u64().is_some_and(is_passing);
        let whole = error.to_string();
        let detail = settings.endpoint.quote(explanation(error).unwrap_or(&whole));
        Self {
            message: format!("{} failed during its reply: {detail}", settings.model),
            retry: if passes { Retry::After(None) } else { Retry::Never },
            remedy: remedy_for(&whole),
        }
    }

    /// No response came.
    pub(crate) fn unanswered(settings: &Settings, error: &reqwest::Error) -> Self {
        // Otherwise the server closed a connection, often an idle one, without answering.
        let retry = if error.is_connect() { Retry::Unreachable } else { Retry::After(None) };
        let cause = settings.endpoint.quote(&root_cause(error));
        let message = format!("cannot reach {}: {cause}", settings.endpoint.address);
        Self { message, retry, remedy: None }
    }
}

/// For an error that blames a part of the request.
fn remedy_for(error: &str) -> Option<Remedy> {
    let error = error.to_ascii_lowercase();
    let says = |words| error.contains(words);
    if OVERFLOWS.into_iter().any(says) {
        Some(Remedy::Compact(stated_context(&error)))
    } else if says("invalid_encrypted_content")
        || says("thinking") && says("signature")
        || says("reasoning") && says("without its required")
    {
        Some(Remedy::OmitReasoning)
    } else if says("image") || says("multimodal") {
        Some(Remedy::OmitImages)
    } else {
        None
    }
}

fn stated_context(error: &str) -> Option<u64> {
    const BEFORE_THE_SIZE: [&str; 7] = [
        "tokens > ",
        "context length is ",
        "configured limit of ",
        "model length of ",
        "for model with ",
        "context size (",
        "tokens allowed (",
    ];
    let size_after = |words| {
        let (_, rest) = error.split_once(words)?;
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    };
    BEFORE_THE_SIZE.into_iter().find_map(size_after).filter(|tokens| *tokens > 0)
}

fn is_passing(status: u64) -> bool {
    matches!(status, 408 | 429 | 500..600)
}

/// The sentence in an error body, wherever this kind of server puts it.
fn explanation(body: &Value) -> Option<&str> {
    ["/error/message", "/0/error/message", "/message", "/error", "/detail", ""]
        .into_iter()
        .find_map(|place| body.pointer(place)?.as_str())
}
