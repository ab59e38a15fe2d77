//! The CLI's questions about tool calls, put to the host's hooks and approver.

use std::collections::HashMap;

use scopetree::Fiber;
use scopetree_host::{Checked, Error, Link, ToolUse};
use serde_json::{Value, json};

use crate::bare::{OwnRules, Verdict};
use crate::calls::{Calls, OPEN_CALLS, Passage};
use crate::input::Input;
use crate::message::text;
use crate::shared::is_shared;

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
        // Without it, the results of a nested foreground subagent's calls are never shown.
        "forwardSubagentText": true,
    })
}

/// Each question has a fiber, so one that waits for a person holds up nothing else.
pub(crate) struct Questions {
    link: Link,
    input: Input,
    calls: Calls,
    open: HashMap<String, Fiber<()>>,
    /// Set once the CLI asks about every call.
    pub(crate) own_rules: Option<OwnRules>,
    /// The CLI's permission mode.
    pub(crate) mode: String,
}

impl Questions {
    pub(crate) fn new(link: &Link, input: &Input, calls: &Calls) -> Self {
        let (link, input, calls) = (link.clone(), input.clone(), calls.clone());
        Self { link, input, calls, open: HashMap::new(), own_rules: None, mode: String::new() }
    }

    /// A `PreToolUse` hook, which comes before every call.
    pub(crate) fn check(&mut self, id: &str, hook: &Value) -> anyhow::Result<()> {
        let (link, calls, call) =
            (self.link.clone(), self.calls.clone(), call_in(hook, "tool_input"));
        calls.open(&call);
        if is_shared(hook) {
            return self.input.answer(id, Ok(json!({})));
        }
        self.answer_with(id, async move {
            let verdict = link.check_tool(call.clone()).await;
            // No decision is ever `allow`, which would skip the CLI's own permission rules.
            let mut output = match verdict.inspect(|checked| calls.passed(&call.id, checked)) {
                Ok(checked) if checked.input == call.input => return json!({}),
                Ok(checked) => json!({ "updatedInput": checked.input }),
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
        let (link, calls, call) =
            (self.link.clone(), self.calls.clone(), call_in(request, "input"));
        let need = match &self.own_rules {
            Some(rules) => rules.verdict(request, &self.mode, link.session().cwd()),
            None if needs_person(request) => Verdict::AskPerson,
            None => Verdict::AskApprover,
        };
        let passage = if is_shared(request) { Passage::Shared } else { calls.passage(&call) };
        let mut reason = format!("the tool `{}` needs the user's permission", call.tool);
        if self.own_rules.is_some() {
            reason += " (in bare mode with hooks, only rules for a whole tool allow a call)";
        }
        self.answer_with(id, async move {
            let passed = |checked: Checked| {
                calls.passed(&call.id, &checked);
                checked.input
            };
            let verdict = match (need, passage) {
                (Verdict::AskPerson, _) => ask_person(&link, &calls, call.clone(), passage).await,
                (Verdict::Run, Passage::Unchecked) => {
                    link.check_tool(call.clone()).await.map(passed)
                }
                (Verdict::Run, _) | (_, Passage::Approved | Passage::Shared) => {
                    Ok(call.input.clone())
                }
                (_, Passage::PastHooks) => {
                    link.ask_approver(call.clone(), reason).await.map(|()| call.input.clone())
                }
                (_, Passage::Unchecked) => {
                    link.approve_tool(call.clone(), reason).await.map(passed)
                }
            };
            match verdict {
                Ok(input) => json!({ "behavior": "allow", "updatedInput": input }),
                Err(refusal) => json!({ "behavior": "deny", "message": refusal.to_string() }),
            }
        })
    }

    /// The CLI no longer wants the answer.
    pub(crate) fn withdraw(&mut self, id: &str) {
        if let Some(fiber) = self.open.remove(id) {
            fiber.request_interrupt();
        }
    }

    fn answer_with(
        &mut self,
        id: &str,
        answer: impl Future<Output = Value> + Send + 'static,
    ) -> anyhow::Result<()> {
        self.open.retain(|_, fiber| !fiber.is_finished());
        if self.open.len() >= OPEN_CALLS {
            let refusal = format!("{OPEN_CALLS} tool calls already wait for permission");
            return self.input.answer(id, Err(refusal));
        }
        let (input, request) = (self.input.clone(), id.to_owned());
        let reply = async move |_| input.answer(&request, Ok(answer.await));
        self.withdraw(id);
        self.open.insert(id.to_owned(), self.link.scope().fork("permission", reply));
        Ok(())
    }
}

/// Whether the user's own settings or hooks, or the tool itself, ask for a person's decision.
fn needs_person(request: &Value) -> bool {
    request["matched_ask_rule"].is_object()
        || request["requires_user_interaction"] == true
        || matches!(text(request, "decision_reason_type"), "rule" | "hook")
}

async fn ask_person(
    link: &Link,
    calls: &Calls,
    mut call: ToolUse,
    passage: Passage,
) -> Result<Value, Error> {
    if passage == Passage::Unchecked {
        let checked = link.check_tool(call.clone()).await?;
        calls.passed(&call.id, &checked);
        call.input = checked.input;
    }
    let reason = format!("Claude Code wants a person to approve this call of `{}`", call.tool);
    link.ask_person(call.clone(), reason).await.map(|()| call.input)
}

fn call_in(request: &Value, input_field: &str) -> ToolUse {
    let call = ToolUse::new(text(request, "tool_name"), request[input_field].clone());
    match request["tool_use_id"].as_str() {
        Some(id) => call.with_id(id),
        None => call,
    }
}
