//! Asking the person at the terminal about a tool call.

use std::sync::Arc;

use scopetree_host::{Approval, ApprovalRequest, ToolUse};
use scopetree_tools::StandingApprovals;
use serde_json::Value;
use tokio::sync::Mutex;

use super::output::Floor;
use crate::config::Plugins;
use crate::console::Keyboard;
use crate::text::{escape_json, one_line, printable};

#[derive(Clone)]
pub(super) struct Approver {
    plugins: Plugins,
    floor: Floor,
    /// Holding it keeps the questions in a line.
    always: Arc<Mutex<StandingApprovals>>,
}

impl Approver {
    pub(super) fn new(plugins: Plugins, floor: Floor) -> Self {
        Self { plugins, floor, always: Arc::default() }
    }

    pub(super) async fn decide(&self, request: ApprovalRequest) -> anyhow::Result<Approval> {
        let ApprovalRequest { call, reason, needs_person, .. } = request;
        // A backend asks about its own tools whatever the `permissions` plugin has said.
        let permissions = self.plugins.permissions().await;
        if !needs_person && permissions.allows_call(&call) {
            return Ok(Approval::Allow);
        }
        let mut always = self.always.lock().await;
        if !needs_person && always.covers(&call, &permissions) {
            return Ok(Approval::Allow);
        }
        let tool = one_line(&call.tool, 128);
        let Some(mut keyboard) = Keyboard::open() else {
            let advice = match needs_person {
                true => String::new(),
                false => format!("; the user can allow the tool with `--allow {tool}`"),
            };
            return Ok(Approval::Deny(format!(
                "this call of `{tool}` is not allowed ({reason}), and there is no terminal to ask \
                 at{advice}"
            )));
        };
        let _floor = self.floor.lock().await;
        let (shown, extent) = (describe(&call), printable(&StandingApprovals::describe(&call)));
        let question = match needs_person {
            true => format!("{shown}Allow? [y]es, [n]o and why: "),
            false => format!("{shown}Allow? [y]es, [n]o and why, [a]lways for {extent}: "),
        };
        let answer = keyboard.ask(question).await?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => {}
            "a" | "always" if needs_person => {}
            "a" | "always" => always.add(call),
            _ => return Ok(Approval::Deny(refusal(&tool, &answer))),
        }
        Ok(Approval::Allow)
    }
}

/// Any other answer refuses. What it has beyond a first "no" is the person's reason.
fn refusal(tool: &str, answer: &str) -> String {
    let (answer, separators) = (answer.trim(), [' ', ',', ':', '.']);
    let (first, rest) = answer.split_once(separators).unwrap_or((answer, ""));
    let is_no = matches!(&*first.to_lowercase(), "n" | "no");
    match if is_no { rest.trim_start_matches(separators) } else { answer } {
        "" => format!("the user refused this call of `{tool}`"),
        why => format!("the user refused this call of `{tool}`, and said: {why}"),
    }
}

/// The whole call: what is cut off could be the part that matters.
fn describe(call: &ToolUse) -> String {
    let mut text = format!("The agent wants to call {}\n", one_line(&call.tool, 128));
    let mut show = |key: &str, value: &Value| {
        let value = match value {
            Value::String(text) if !text.contains('\r') => {
                printable(text).replace('\n', "\n    | ")
            }
            other => escape_json(&other.to_string()),
        };
        text += &format!("  {}: {value}\n", one_line(key, 128));
    };
    match &call.input {
        Value::Object(fields) => fields.iter().for_each(|(key, value)| show(key, value)),
        other => show("input", other),
    }
    text
}
