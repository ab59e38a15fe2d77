//! genai's errors as one short line, and a verdict on retrying.

use reqwest::StatusCode;
use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::Llm;
use crate::retry::{Retry, retry_after};

const QUOTED_BYTES: usize = 300;

/// One failed attempt.
pub(crate) struct Failure {
    pub(crate) message: String,
    pub(crate) retry: Retry,
}

impl Failure {
    pub(crate) fn fatal(message: String) -> Self {
        Self { message, retry: Retry::Never }
    }

    pub(crate) fn cut_off(llm: &Llm, why: &str) -> Self {
        Self::fatal(format!("the reply of {} was cut off: {}", llm.model, quote(llm, why)))
    }

    pub(crate) fn from_error(llm: &Llm, error: &genai::Error) -> Self {
        match error {
            genai::Error::HttpError { status, body, headers, .. } => {
                Self::refused(llm, *status, headers, body)
            }
            genai::Error::ChatResponse { body, .. } => Self::reported(llm, body),
            genai::Error::WebStream { error, .. } => match error.downcast_ref() {
                Some(inner) => Self::from_error(llm, inner),
                None => Self::transport(llm, error.as_ref()),
            },
            genai::Error::StreamParse { serde_error, .. } => {
                Self::cut_off(llm, &format!("an event is not valid JSON ({serde_error})"))
            }
            other => Self::fatal(format!("{}: {}", llm.model, quote(llm, &other.to_string()))),
        }
    }

    fn refused(llm: &Llm, status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let json = serde_json::from_str(body).unwrap_or(Value::Null);
        let status_line =
            format!("{} {}", status.as_str(), status.canonical_reason().unwrap_or(""));
        let mut message = format!("{} answered {}", llm.address, status_line.trim_end());
        let detail = quote(llm, explanation(&json).unwrap_or(body));
        if !detail.is_empty() {
            message = format!("{message}: {detail}");
        }
        match status.as_u16() {
            401 => message += &format!(" (check {})", llm.provider.key_variable()),
            404 => {
                message += " (check the model's name and the base URL, which usually ends in /v1)"
            }
            300..=399 => message += " (redirects are not followed)",
            _ => {}
        }
        // OpenAI also says 429 of an empty account, which no wait will mend.
        let passes =
            is_passing(status.as_u16().into()) && json["error"]["code"] != "insufficient_quota";
        let wait = retry_after(headers, jiff::Timestamp::now());
        Self { message, retry: if passes { Retry::After(wait) } else { Retry::Never } }
    }

    /// An error event in a stream that had begun with status 200.
    fn reported(llm: &Llm, body: &Value) -> Self {
        const PASSING: [&str; 4] =
            ["overloaded_error", "rate_limit_error", "api_error", "server_error"];
        let error = body.get("error").unwrap_or(body);
        let passes = PASSING.iter().any(|kind| error["type"] == *kind)
            || error["code"].as_u64().is_some_and(is_passing);
        let detail = quote(llm, explanation(body).unwrap_or(&body.to_string()));
        Self {
            message: format!("{} failed during its reply: {detail}", llm.model),
            retry: if passes { Retry::After(None) } else { Retry::Never },
        }
    }

    fn transport(llm: &Llm, error: &(dyn std::error::Error + 'static)) -> Self {
        let cause = root_cause(error);
        let retry = match error.downcast_ref::<reqwest::Error>() {
            Some(error) if error.is_connect() => Retry::Unreachable,
            // The server closed a connection, often an idle one, without answering.
            Some(error) if error.is_request() => Retry::After(None),
            _ => return Self::cut_off(llm, &cause),
        };
        Self { message: format!("cannot reach {}: {}", llm.address, quote(llm, &cause)), retry }
    }
}

fn is_passing(status: u64) -> bool {
    matches!(status, 408 | 429 | 500..600)
}

/// The sentence in an error body, wherever this kind of server puts it.
fn explanation(body: &Value) -> Option<&str> {
    ["/error/message", "/message", "/error", "/detail", ""]
        .into_iter()
        .find_map(|place| body.pointer(place)?.as_str())
}

/// A server's words, fit for a log or a terminal: one short line, without the key.
pub(crate) fn quote(llm: &Llm, text: &str) -> String {
    // A placeholder such as "x" is no secret, and would match all over the text.
    let text = if llm.key.len() < 8 { text.to_owned() } else { text.replace(&llm.key, "[key]") };
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    let mut line =
        words.filter(|word| !word.is_empty()).take(QUOTED_BYTES).collect::<Vec<_>>().join(" ");
    if line.len() > QUOTED_BYTES {
        line.truncate(line.floor_char_boundary(QUOTED_BYTES));
        line.push('…');
    }
    line
}

pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
