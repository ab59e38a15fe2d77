use std::collections::HashSet;

use scopetree_host::ToolUse;
use serde_json::Value;

use super::Permissions;

/// The calls that a person has answered with "always", for an approver to remember.
///
/// For a shell, an approval covers the [commands of that call](Permissions::rules_for), or else
/// that exact call. For any other tool, it covers the tool.
///
/// ```
/// use scopetree_host::{ToolUse, serde_json::json};
/// use scopetree_tools::{Permissions, StandingApprovals};
///
/// let shell = |command| ToolUse::new("shell", json!({ "command": command }));
/// let mut approvals = StandingApprovals::new();
/// approvals.add(shell("git log -3"));
/// assert!(approvals.covers(&shell("git log -5"), &Permissions::new()));
/// assert!(!approvals.covers(&shell("git push"), &Permissions::new()));
/// ```
#[derive(Debug, Clone, Default)]
pub struct StandingApprovals {
    tools: HashSet<String>,
    /// Rules for the commands of a shell.
    commands: Vec<String>,
    /// The arguments of shell calls that no rule can express.
    scripts: Vec<Value>,
}

impl StandingApprovals {
    /// No approvals.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether `call` is approved already. Some of a script's commands may be allowed by `rules`
    /// instead.
    pub fn covers(&self, call: &ToolUse, rules: &Permissions) -> bool {
        let Some(script) = as_shell_call(call) else { return self.tools.contains(&call.tool) };
        let rules = if call.tool == script.tool { rules.clone() } else { Permissions::new() };
        self.scripts.contains(&call.input) || rules.allow(&self.commands).allows_call(&script)
    }

    /// Describes what [`add`](Self::add) would allow for `call`, to show in an approval prompt.
    pub fn describe(call: &ToolUse) -> String {
        match as_shell_call(call).map(|script| Permissions::rules_for(&script)) {
            None => call.tool.clone(),
            Some(rules) if rules.is_empty() => "this exact call".to_owned(),
            Some(rules) => rules.join(", "),
        }
    }

    /// Allows calls like this one from now on.
    pub fn add(&mut self, call: ToolUse) {
        match as_shell_call(&call) {
            Some(script) => {
                self.commands.extend(Permissions::rules_for(&script));
                self.scripts.push(call.input);
            }
            None => _ = self.tools.insert(call.tool),
        }
    }
}

/// Claude Code's `Bash` also has its script in `command`.
fn as_shell_call(call: &ToolUse) -> Option<ToolUse> {
    matches!(&*call.tool, "shell" | "Bash").then(|| ToolUse::new("shell", call.input.clone()))
}
