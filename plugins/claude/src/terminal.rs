//! What a `result` says of its turn.

use scopetree_host::Terminal;
use serde_json::Value;

use crate::TurnResult;
use crate::message::text;

/// The CLI calls a turn a success also when something stopped it before its answer.
pub(crate) fn terminal_of(
    raw: &Value,
    result: &TurnResult<'_>,
    stopped_by: Option<String>,
) -> Terminal {
    let reason = text(raw, "terminal_reason");
    let was_stopped = match reason {
        "" | "completed" => stopped_by.is_some() && raw["num_turns"] == 0,
        "hook_stopped" | "tool_deferred" | "aborted_streaming" | "aborted_tools" => true,
        _ => result.text.is_empty() && !result.is_blank,
    };
    if was_stopped && !result.is_error {
        let reason = if matches!(reason, "" | "completed") { "hook_stopped" } else { reason };
        let words = stopped_by.unwrap_or_else(|| result.text.to_owned());
        let colon = if words.is_empty() { "" } else { ": " };
        return Terminal::error(format!("Claude Code stopped the turn ({reason}){colon}{words}"));
    }
    match (result.is_error, result.text, &result.errors[..]) {
        _ if result.is_blank => Terminal::blank(),
        (false, text, _) => Terminal::answer(text),
        (true, "", []) => Terminal::error(format!("the turn failed ({})", result.subtype)),
        (true, "", errors) => Terminal::error(errors.join("; ")),
        (true, text, _) => Terminal::error(text),
    }
}
