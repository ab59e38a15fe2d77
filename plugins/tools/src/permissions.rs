use scopetree_host::{Activation, Decision, Error, Plugin, ToolCall, ToolUse, async_trait};
use serde::{Deserialize, Deserializer};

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

/// The `permissions` plugin: a guard that decides, by a tool's name, whether it may be called.
///
/// A denied tool is refused and an allowed one runs. Of the rest, the tools that only read, wait
/// for or stop the session's jobs run, and so do the wake tools and `subagent`, since the calls
/// that they lead to are checked in turn.
/// Any other goes to the session's approver, and is refused if there is none.
/// A backend's own tools can be denied here, but the backend says which of them need approval.
///
/// A rule is a tool's name, the start of one followed by `*`, or `all`. Letter case matters.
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
    /// as it is about a backend's own tools.
    pub fn allows(&self, tool: &str) -> bool {
        covers(&self.allow, tool) && !covers(&self.deny, tool)
    }

    /// The tools that are denied by their full names, to check for a misspelt one.
    pub fn denied_names(&self) -> impl Iterator<Item = &str> {
        let rules = self.deny.iter().map(|rule| rule.trim());
        rules.filter(|rule| *rule != "all" && !rule.ends_with('*'))
    }

    /// Names the first malformed rule. With one, the plugin fails to activate and no tool runs.
    pub fn validate(&self) -> Result<(), Error> {
        validate(&self.allow).and(validate(&self.deny))
    }

    fn decide(&self, tool: &str, foreign: bool) -> Decision {
        if covers(&self.deny, tool) {
            Decision::Deny(format!("the user has denied the tool `{tool}`"))
        } else if foreign || covers(&self.allow, tool) || HARMLESS.contains(&tool) {
            Decision::Allow
        } else {
            Decision::Ask(format!("the tool `{tool}` needs the user's permission"))
        }
    }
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
    let malformed = |rule: &&str| !rule.strip_suffix('*').unwrap_or(rule).chars().all(in_a_name);
    match rules.iter().map(|rule| rule.trim()).find(malformed) {
        None => Ok(()),
        Some(rule) => Err(Error::invalid(format!(
            "{rule:?} is not a rule: write one tool's name, the start of one and `*`, or `all`"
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

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        self.validate()?;
        let rules = std::sync::Arc::new(self.clone());
        Ok(plugin.before_call(async move |call: ToolCall, request: ToolUse| {
            Ok(rules.decide(&request.tool, call.is_foreign()))
        })?)
    }
}
