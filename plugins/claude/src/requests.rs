//! The CLI's questions about tool calls, put to the host's hooks and approver.

use std::collections::HashMap;

use scopetree::Fiber;
use scopetree_host::{Error, Link, ToolUse};
use serde_json::{Value, json};

use crate::calls::{Calls, OPEN_CALLS};
use crate::input::Input;
use crate::message::text;

/// A hook waits for an approver, who may be a person. JavaScript's timers reach 24 days.
const HOOK_SECONDS: u32 = 20 * 24 * 60 * 60;

/// The first request, which asks for the callbacks that this module and the snapshots need.
pub(crate) fn initialize() -> Value {
    let guard =
        json!({ "hookCallbackIds": ["tool"], "timeout": HOOK_SECONDS, "onFailure": "block" });
    json!({
        "subtype": "initialize",
        "hooks": { "PreToolUse": [guard], "Stop": [{ "hookCallbackIds": ["stop"] }] },
        // Makes an interrupt spare the background tasks.
        "perTaskStopAffordance": true,
    })
}

/// Each question has a fiber, so one that waits for a person holds up nothing else.
pub(crate) struct Questions {
    link: Link,
    input: Input,
    calls: Calls,
    open: HashMap<String, Fiber<()>>,
}

impl Questions {
    pub(crate) fn new(link: &Link, input: &Input, calls: &Calls) -> Self {
        let (link, input, calls) = (link.clone(), input.clone(), calls.clone());
        Self { link, input, calls, open: HashMap::new() }
    }

    /// A `PreToolUse` hook, which comes before every call.
    pub(crate) fn check(&mut self, id: &str, hook: &Value) -> anyhow::Result<()> {
        let call = call_in(hook, "tool_input");
        let (link, asked) = (self.link.clone(), call.clone());
        let original = call.input.clone();
        self.ask(id, &call, async move { link.check_tool(asked).await }, move |verdict| {
            // No decision is ever `allow`, which would skip the CLI's own permission rules.
            let mut output = match verdict {
                Ok(input) if input == original => return json!({}),
                Ok(input) => json!({ "updatedInput": input }),
                Err(refusal) => json!({
                    "permissionDecision": "deny",
                    "permissionDecisionReason": refusal.to_string(),
                }),
            };
            output["hookEventName"] = "PreToolUse".into();
            json!({ "hookSpecificOutput": output })
        })
    }

    /// A `can_use_tool` request, for a call that the CLI's own rules do not allow.
    pub(crate) fn approve(&mut self, id: &str, request: &Value) -> anyhow::Result<()> {
        let call = call_in(request, "input");
        let reason = format!("{} needs permission", call.tool);
        let (link, asked) = (self.link.clone(), call.clone());
        let approval = async move { link.approve_tool(asked, reason).await };
        self.ask(id, &call, approval, |verdict| match verdict {
            Ok(input) => json!({ "behavior": "allow", "updatedInput": input }),
            Err(refusal) => json!({ "behavior": "deny", "message": refusal.to_string() }),
        })
    }

    /// The CLI no longer wants the answer.
    pub(crate) fn withdraw(&mut self, id: &str) {
        if let Some(fiber) = self.open.remove(id) {
            fiber.request_interrupt();
        }
    }

    fn ask(
        &mut self,
        id: &str,
        call: &ToolUse,
        verdict: impl Future<Output = Result<Value, Error>> + Send + 'static,
        word: impl FnOnce(Result<Value, Error>) -> Value + Send + 'static,
    ) -> anyhow::Result<()> {
        self.open.retain(|_, fiber| !fiber.is_finished());
        anyhow::ensure!(
            self.open.len() < OPEN_CALLS,
            "Claude Code has asked about {OPEN_CALLS} tool calls at once"
        );
        let (input, calls) = (self.input.clone(), self.calls.clone());
        let (request, call) = (id.to_owned(), call.id.clone());
        let fiber = self.link.scope().fork("permission", async move |_| {
            let verdict = verdict.await.inspect(|input| calls.rewrite(&call, input));
            input.answer(&request, Ok(word(verdict)))
        });
        self.open.insert(id.to_owned(), fiber);
        Ok(())
    }
}

fn call_in(request: &Value, input_field: &str) -> ToolUse {
    let call = ToolUse::new(text(request, "tool_name"), request[input_field].clone());
    match request["tool_use_id"].as_str() {
        Some(id) => call.with_id(id),
        None => call,
    }
}
