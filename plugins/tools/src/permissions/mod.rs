//! The `permissions` plugin.

mod command;
mod script;
mod standing;

use scopetree_host::{Activation, Decision, Error, Needs, Plugin, ToolCall, ToolUse, async_trait};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

pub use self::standing::StandingApprovals;
use self::{
    command::Pattern,
    script::{Clarity, Script},
};

/// Tools that start no program of their own, and touch only the session's own jobs and wakes.
const HARMLESS: &[&str] = &[
    "job_list",
    "job_output",
    "job_stop",
    "job_wait",
    "subagent",
    "wake_cancel",
    "wake_list",
    "wake_schedule",
];

/// The `permissions` plugin: a guard that decides whether a tool may be called.
///
/// A denied tool is neither offered nor run, and an allowed one runs. Of the rest, the tools that only read, wait
/// for or stop the session's jobs run, and so do the wake tools and `subagent`, since the calls
/// that they lead to are checked in turn.
/// Any other goes to the session's approver, and is refused if there is none.
/// A backend's own tools can be denied here, but the backend says which of them need approval.
///
/// A rule is a tool's name, the start of one followed by `*`, or `all`. Letter case matters.
///
/// A rule can also name a command or its start: `shell(git status*)`. Such rules allow a script
/// only if they allow every command in it, and it has no substitution and no redirection to a
/// file. If any command is denied, a script that cannot be understood goes to the approver.
/// Rules guard against accidents, and are no sandbox.
///
/// ```
/// let permissions = scopetree_tools::Permissions::new().allow(["job_*"]).deny(["job_input"]);
/// assert!(permissions.allows("job_stop"));
/// assert!(!permissions.allows("job_input"));
/// ```
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Permissions {
    #[serde(deserialize_with = "valid_rules")]
    allow: Vec<String>,
    #[serde(deserialize_with = "valid_rules")]
    deny: Vec<String>,
}

impl Permissions {
    /// No rules.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds rules for tools that run without asking.
    pub fn allow(mut self, rules: impl IntoIterator<Item: Into<String>>) -> Self {
        self.allow.extend(rules.into_iter().map(Into::into));
        self
    }

    /// Adds rules for tools that never run, whatever allows them.
    pub fn deny(mut self, rules: impl IntoIterator<Item: Into<String>>) -> Self {
        self.deny.extend(rules.into_iter().map(Into::into));
        self
    }

    /// Whether a rule allows `tool` and none denies it: for an approver that is asked anyway,
    /// as it is about a backend's own tools. A denied command makes it false for `shell`.
    pub fn allows(&self, tool: &str) -> bool {
        let denies_some = tool == "shell" && !patterns(&self.deny).is_empty();
        covers(&self.allow, tool) && !covers(&self.deny, tool) && !denies_some
    }

    /// Like [`allows`](Self::allows), but also applies the rules for commands.
    pub fn allows_call(&self, call: &ToolUse) -> bool {
        match &*call.tool {
            "shell" => self.decide(call, false) == Decision::Allow,
            tool => self.allows(tool),
        }
    }

    /// Rules that allow calls like this one, for an approver that offers "always".
    ///
    /// For a script they name its commands, such as `shell(cargo test *)`, and never the whole
    /// shell. There are none if no such rule could allow it.
    ///
    /// ```
    /// use scopetree_host::{ToolUse, serde_json::json};
    ///
    /// let call = ToolUse::new("shell", json!({ "command": "git log -3 | wc -l; rm old" }));
    /// let rules = scopetree_tools::Permissions::rules_for(&call);
    /// assert_eq!(rules, ["shell(git log *)", "shell(rm old)", "shell(wc *)"]);
    /// ```
    pub fn rules_for(call: &ToolUse) -> Vec<String> {
        if call.tool != "shell" {
            return vec![call.tool.clone()];
        }
        let script = script_of(&call.input);
        let rules = script.commands.iter().map(|command| command::rule_for(command));
        let rules: Option<std::collections::BTreeSet<_>> = rules.collect();
        rules.filter(|_| script.clarity == Clarity::Plain).into_iter().flatten().collect()
    }

    /// The tools that are denied by their full names, to check for a misspelt one.
    pub fn denied_names(&self) -> impl Iterator<Item = &str> {
        let rules = self.deny.iter().map(|rule| rule.trim());
        rules.filter(|rule| *rule != "all" && !rule.ends_with(['*', ')']))
    }

    /// Whether a rule denies `all` or the start of a name, and so tools that
    /// [`denied_names`](Self::denied_names) does not list.
    pub fn denies_by_prefix(&self) -> bool {
        self.deny.iter().map(|rule| rule.trim()).any(|rule| rule == "all" || rule.ends_with('*'))
    }

    /// Names the first malformed rule. With one, the plugin fails to activate and no tool runs.
    pub fn validate(&self) -> Result<(), Error> {
        validate(&self.allow).and(validate(&self.deny))
    }

    fn decide(&self, call: &ToolUse, foreign: bool) -> Decision {
        let tool = &*call.tool;
        if covers(&self.deny, tool) {
            Decision::Deny(format!("the user has denied the tool `{tool}`"))
        } else if tool == "shell" && self.names_commands() {
            self.decide_script(&script_of(&call.input))
        } else if foreign || covers(&self.allow, tool) || HARMLESS.contains(&tool) {
            Decision::Allow
        } else {
            Decision::Ask(format!("the tool `{tool}` needs the user's permission"))
        }
    }

    fn names_commands(&self) -> bool {
        self.allow.iter().chain(&self.deny).any(|rule| rule.contains('('))
    }

    fn decide_script(&self, script: &Script) -> Decision {
        let (allowed, denied) = (patterns(&self.allow), patterns(&self.deny));
        let commands = || script.commands.iter();
        if let Some((rule, _)) = denied.iter().find(|(_, p)| commands().any(|c| p.catches(c))) {
            return Decision::Deny(format!("the user has denied `{rule}`"));
        }
        let is_named = |command| allowed.iter().any(|(_, pattern)| pattern.covers(command));
        let is_unclear = script.clarity == Clarity::Unclear
            || commands().any(|command| command::hides_commands(command) && !is_named(command));
        let in_doubt =
            denied.iter().find(|(_, p)| is_unclear || commands().any(|c| p.might_catch(c)));
        let is_plain = script.clarity == Clarity::Plain;
        let ask =
            |why: &str| Decision::Ask(format!("this script needs the user's permission: {why}"));
        if let Some((rule, _)) = in_doubt {
            ask(&format!(
                "`{rule}` is denied, and it is not clear which commands would run. Write them \
                 out, without `env`, assignments, here-documents or other shells"
            ))
        } else if covers(&self.allow, "shell") || (is_plain && commands().all(|c| is_named(c))) {
            Decision::Allow
        } else if is_plain {
            ask("no rule allows all of its commands")
        } else {
            ask("it has more than plain commands, such as a substitution or a redirection")
        }
    }
}

fn script_of(input: &Value) -> Script {
    let mut script = Script::parse(input["command"].as_str().unwrap_or_default());
    // `BASH_ENV` or `PATH` can run anything.
    let has_env = input["env"].as_object().is_some_and(|env| !env.is_empty());
    if has_env || !crate::shell::dialect::is_like_bash() {
        script.clarity = Clarity::Unclear;
    }
    script
}

/// The rules for commands.
fn patterns(rules: &[String]) -> Vec<(&str, Pattern)> {
    rules.iter().filter_map(|rule| Some((rule.trim(), Pattern::of_rule(rule)?))).collect()
}

fn covers(rules: &[String], tool: &str) -> bool {
    rules.iter().map(|rule| rule.trim()).any(|rule| match rule.strip_suffix('*') {
        Some(start) => tool.starts_with(start),
        None => rule == "all" || rule == tool,
    })
}

/// A rule that could match nothing, such as `Bash(rm *)`, must not pass for a protection.
fn validate(rules: &[String]) -> Result<(), Error> {
    let in_a_name = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    let names_tools = |rule: &str| rule.strip_suffix('*').unwrap_or(rule).chars().all(in_a_name);
    let malformed = |rule: &&str| !names_tools(rule) && Pattern::of_rule(rule).is_none();
    match rules.iter().map(|rule| rule.trim()).find(malformed) {
        None => Ok(()),
        Some(rule) => Err(Error::invalid(format!(
            "{rule:?} is not a rule: write one tool's name, the start of one and `*`, `all`, or \
             one command or its start, as in `shell(git status*)`"
        ))),
    }
}

fn valid_rules<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let rules = Vec::deserialize(deserializer)?;
    validate(&rules).map(|()| rules).map_err(serde::de::Error::custom)
}

#[async_trait]
impl Plugin for Permissions {
    fn id(&self) -> &str {
        "permissions"
    }

    fn is_guard(&self) -> bool {
        true
    }

    fn revision(&self) -> String {
        format!("{self:?}")
    }

    fn needs(&self) -> Option<Needs> {
        Some(Needs::nothing())
    }

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        self.validate()?;
        let rules = std::sync::Arc::new(self.clone());
        plugin.before_call(async move |call: ToolCall, request: ToolUse| {
            let needs_parsing = request.tool == "shell" && rules.names_commands();
            let decide = move || rules.decide(&request, call.is_foreign());
            Ok(if needs_parsing { tokio::task::spawn_blocking(decide).await? } else { decide() })
        })?;
        plugin.check_rewrites()?;
        let deny = self.deny.clone();
        Ok(plugin.deny_tools(move |tool| covers(&deny, tool))?)
    }
}
