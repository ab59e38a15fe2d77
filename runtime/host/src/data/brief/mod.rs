//! The *brief form* of a tool's result: the compact text that a model reads in place of the JSON.
//!
//! It has the output, and anything unusual in square brackets. A long output shows its start and its
//! end, and says how to read the rest. The wording is for models, and may change in any release.
//!
//! ```
//! use scopetree_host::{brief, serde_json::json};
//!
//! let mut output = json!({ "job": "job_1", "state": "completed", "exit_code": 0, "text": "hi\n" });
//! assert_eq!(brief::result("shell", &output, false), "hi\n");
//! (output["state"], output["exit_code"]) = (json!("failed"), json!(2));
//! assert_eq!(brief::result("shell", &output, false), "[failed, exit 2]\nhi\n");
//! ```

mod job;

use serde_json::{Map, Value};

use self::job::Report;

/// The most bytes in a brief form, unless the call has asked for more with `max_bytes`.
pub const MAX_BYTES: usize = 16 << 10;
/// An amount of a job's output that a brief form shows whole.
pub const PAGE_BYTES: usize = 15_000;

/// The brief form of `tool`'s result. It is never empty.
pub fn result(tool: &str, output: &Value, is_error: bool) -> String {
    with_news(tool, output, is_error, &[])
}

/// Like [`result`], followed by `news`: notices and job updates, each serialised as its event.
///
/// This is for an external agent, such as an MCP client, which learns of its jobs only from tool
/// results.
pub fn with_news(tool: &str, output: &Value, is_error: bool, news: &[Value]) -> String {
    let asked = Report::of(output).map_or(0, |report| report.asked_bytes());
    let limit = MAX_BYTES.max(asked.saturating_add(MAX_BYTES - PAGE_BYTES));
    let news = share_out(news, MAX_BYTES * 5 / 8, job::news);
    let room = limit - news.len() - usize::from(!news.is_empty());
    let text = match (Report::of(output), output["jobs"].as_array()) {
        _ if is_error => other(output, true, room),
        (Some(report), _) => report.alone(tool, room),
        (_, Some(jobs)) if tool == "job_list" => job::list(jobs),
        (_, Some(jobs)) if tool == "job_wait" => job::waited(output, jobs, room),
        _ => other(output, false, room),
    };
    let text = if text.trim().is_empty() { "[no output]".to_owned() } else { text };
    join([fit(&text, room, "ask for less at a time"), news])
}

/// A result that is not about a job: its text, and then its other fields as JSON.
fn other(output: &Value, is_error: bool, room: usize) -> String {
    let mut fields = match output {
        Value::Object(fields) => fields.clone(),
        other => Map::from_iter([("value".to_owned(), other.clone())]),
    };
    let mut parts = Vec::new();
    if is_error {
        let error = &output["error"];
        parts.push(match (error["code"].as_str(), error["message"].as_str()) {
            (Some(code), Some(message)) => {
                fields.remove("error");
                format!("[error: {code}] {message}")
            }
            _ => "[error]".to_owned(),
        });
    }
    if let Some(text) = output["text"].as_str() {
        // Some MCP servers send their text again as a field.
        fields.retain(|name, value| name != "text" && (text.is_empty() || value != text));
        parts.push(text.to_owned());
    }
    if !fields.is_empty() {
        parts.push(Value::Object(fields).to_string());
    }
    fit(&join(parts), room, "ask the tool for a smaller part")
}

/// Renders each item, and joins them in at most `room` bytes. What one leaves, later ones may use.
fn share_out(items: &[Value], mut room: usize, render: impl Fn(&Value, usize) -> String) -> String {
    let parts = items.iter().enumerate().map(|(index, item)| {
        let share = (room / (items.len() - index)).saturating_sub(1);
        let mut part = render(item, share);
        part.truncate(part.floor_char_boundary(share));
        room = room.saturating_sub(part.len() + 1);
        part
    });
    join(parts)
}

/// Joins the parts that are not empty, each on a new line.
fn join(parts: impl IntoIterator<Item = String>) -> String {
    let mut joined = String::new();
    for part in parts.into_iter().filter(|part| !part.is_empty()) {
        if !joined.is_empty() && !joined.ends_with('\n') {
            joined.push('\n');
        }
        joined += &part;
    }
    joined
}

/// `text`, or its start and its end with `advice` between them.
fn fit(text: &str, room: usize, advice: &str) -> String {
    if text.len() <= room {
        return text.to_owned();
    }
    let total = text.len();
    both_ends(text, text, room, |_| format!("[the middle of {total} bytes is left out; {advice}]"))
}

/// The start of `first`, a line that `gap` makes from that start, and the end of `last`.
fn both_ends(first: &str, last: &str, room: usize, gap: impl Fn(&str) -> String) -> String {
    /// How far a cut may move in order to fall between lines.
    const SLACK: usize = 200;
    let room = room.saturating_sub(gap(first).len() + 2);
    let start = &first[..first.floor_char_boundary(room / 4)];
    let start = match start.rfind('\n') {
        Some(newline) if start.len() - newline < SLACK => &start[..=newline],
        _ => start,
    };
    let end = &last[last.ceil_char_boundary(last.len().saturating_sub(room - start.len()))..];
    let end = match end.find('\n') {
        Some(newline) if newline < SLACK && newline + 1 < end.len() => &end[newline + 1..],
        _ => end,
    };
    join([start.to_owned(), gap(start), end.to_owned()])
}
