//! Asking the person at the terminal about a tool call.

use std::collections::HashSet;
use std::sync::Arc;

use scopetree_host::{Approval, ApprovalRequest, ToolUse};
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
    /// The tools that were answered with "always". Holding it keeps the questions in a line.
    always: Arc<Mutex<HashSet<String>>>,
}

impl Approver {
    pub(super) fn new(plugins: Plugins, floor: Floor) -> Self {
        Self { plugins, floor, always: Arc::default() }
    }

    pub(super) async fn decide(&self, request: ApprovalRequest) -> anyhow::Result<Approval> {
        let ApprovalRequest { call, .. } = request;
        // A backend asks about its own tools whatever the `permissions` plugin has said.
        if self.plugins.allows(&call.tool).await {
            return Ok(Approval::Allow);
        }
        let mut always = self.always.lock().await;
        if always.contains(&call.tool) {
            return Ok(Approval::Allow);
        }
        let tool = one_line(&call.tool, 128);
        let Some(mut keyboard) = Keyboard::open() else {
            return Ok(Approval::Deny(format!(
                "the tool `{tool}` is not allowed, and there is no terminal to ask at; \
                 the user can allow it with `--allow {tool}`"
            )));
        };
        let _floor = self.floor.lock().await;
        let question = format!("{}Allow? [y]es, [n]o, [a]lways for {tool}: ", describe(&call));
        match keyboard.ask(question).await?.trim().to_lowercase().as_str() {
            "y" | "yes" => {}
            "a" | "always" => _ = always.insert(call.tool),
            _ => return Ok(Approval::Deny(format!("the user refused this call of `{tool}`"))),
        }
        Ok(Approval::Allow)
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
