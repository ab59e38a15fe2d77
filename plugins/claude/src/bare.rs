//! Bare mode, in which the CLI calls no hooks.
//!
//! An `ask` rule for every tool brings each call to the host all the same. It also hides whether
//! the CLI would have allowed the call, so that is worked out here, for the cases that are certain.

use std::path::Path;

use anyhow::Context;
use serde_json::{Value, json};

use crate::input::Input;
use crate::message::text;

const CANNOT_ASK: &str = "Claude Code is in bare mode (--bare or CLAUDE_CODE_SIMPLE), in which it \
    calls no hooks, and cannot be made to ask about each call, so the plugins' rules would not hold";

/// What the CLI would have done with a call, but for the added rule.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Verdict {
    Run,
    AskApprover,
    AskPerson,
}

/// The user's own permission rules.
#[derive(Debug)]
pub(crate) struct OwnRules {
    allow: Vec<String>,
    ask: Vec<String>,
}

/// Sends the requests now, so that they come before the next prompt.
pub(crate) fn ask_about_every_call(
    input: &Input,
) -> impl Future<Output = anyhow::Result<OwnRules>> + Send + use<> {
    let settings = json!({ "permissions": { "ask": ["*"] } });
    let applied = input.request(json!({ "subtype": "apply_flag_settings", "settings": settings }));
    let listed = input.request(json!({ "subtype": "list_permission_rules" }));
    async move {
        applied.await.context(CANNOT_ASK)?;
        let listing = listed.await.context(CANNOT_ASK)?;
        let mut rules = listing["state"]["rules"].as_array().cloned().unwrap_or_default();
        rules.retain(|rule| rule["notInEffect"] != true);
        let added = rules.iter().position(|rule| {
            rule["behavior"] == "ask" && rule["rule"] == "*" && rule["source"] == "flagSettings"
        });
        rules.remove(added.context(CANNOT_ASK)?);
        let of_kind = |behavior: &str| {
            let rules = rules.iter().filter(|rule| rule["behavior"] == behavior);
            rules.map(|rule| text(rule, "rule").to_owned()).collect()
        };
        Ok(OwnRules { allow: of_kind("allow"), ask: of_kind("ask") })
    }
}

impl OwnRules {
    /// Judges a `can_use_tool` request, in the CLI's permission `mode`.
    pub(crate) fn verdict(&self, request: &Value, mode: &str, cwd: &Path) -> Verdict {
        let tool = text(request, "tool_name");
        let may_cover = |rule: &String| {
            let start = rule.split(['(', '*']).next().unwrap_or_default();
            tool.starts_with(start)
        };
        if self.ask.iter().any(may_cover) || request["requires_user_interaction"] == true {
            return Verdict::AskPerson;
        }
        let covers = |rule: &String| {
            let server = rule.strip_suffix("__*").unwrap_or(rule);
            let of_server = tool.strip_prefix(server).is_some_and(|rest| rest.starts_with("__"));
            rule == tool || of_server && server.starts_with("mcp__")
        };
        let reads_in_cwd = || {
            let path = cwd.join(text(&request["input"], "file_path")).canonicalize();
            tool == "Read" && path.is_ok_and(|path| path.starts_with(cwd))
        };
        let is_allowed = match mode {
            "bypassPermissions" => true,
            "default" | "acceptEdits" => self.allow.iter().any(covers) || reads_in_cwd(),
            _ => reads_in_cwd(),
        };
        // No `allow` rule outweighs a safety check, which may be nested in another reason.
        let reason = text(request, "decision_reason_type");
        let is_routine =
            matches!(reason, "" | "rule" | "subcommandResults" | "workingDir" | "other")
                && request["classifier_approvable"].is_null();
        if is_allowed && is_routine { Verdict::Run } else { Verdict::AskApprover }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_cli_would_surely_allow_runs_unasked() {
        let rules = |rules: &[&str]| rules.iter().map(|rule| rule.to_string()).collect();
        let own = OwnRules {
            allow: rules(&["Bash(git log *)", "Edit", "Write", "mcp__notes"]),
            ask: rules(&["Write(secrets/*)"]),
        };
        let cwd = Path::new(env!("CARGO_MANIFEST_DIR")).canonicalize().unwrap();
        for (tool, path, reason, expected) in [
            ("Edit", "", "rule", Verdict::Run),
            ("Edit", "", "", Verdict::Run),
            ("Edit", "", "safetyCheck", Verdict::AskApprover),
            ("Bash", "", "rule", Verdict::AskApprover),
            ("Write", "", "rule", Verdict::AskPerson),
            ("mcp__notes__add", "", "rule", Verdict::Run),
            ("mcp__notes2__add", "", "rule", Verdict::AskApprover),
            ("Read", "Cargo.toml", "rule", Verdict::Run),
            ("Read", "..", "rule", Verdict::AskApprover),
        ] {
            let request = json!({
                "tool_name": tool, "input": { "file_path": path }, "decision_reason_type": reason,
            });
            assert_eq!(own.verdict(&request, "default", &cwd), expected, "{request}");
        }
    }
}
