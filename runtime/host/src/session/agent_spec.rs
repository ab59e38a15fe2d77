use std::sync::Arc;

use crate::backend::Backend;
use crate::base::{Error, shorten};
use crate::data::Budget;

/// A named agent: what it runs on, what it is told, and what it may use.
///
/// Register it with [`HostBuilder::agent`](crate::HostBuilder::agent) or
/// [`Activation::agent`](crate::Activation::agent). A session stores its
/// agent's name, and looks that up each time it is opened, so that a resume, a wake or a follow-up
/// never runs it as another. A name that is no longer registered is refused.
#[derive(Debug, Clone)]
#[must_use]
pub struct AgentSpec {
    pub(crate) name: String,
    pub(super) description: String,
    pub(crate) backend: Option<Arc<dyn Backend>>,
    pub(crate) model: Option<String>,
    pub(super) system: Option<String>,
    pub(super) tools: Option<Vec<String>>,
    pub(super) max_turns: Option<u32>,
    pub(super) budget: Budget,
}

impl AgentSpec {
    /// An agent with all the tools, on the backend of its session's options or of its parent.
    /// Its name is 1 to 64 ASCII letters, digits, `_` and `-`.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            description: String::new(),
            backend: None,
            model: None,
            system: None,
            tools: None,
            max_turns: None,
            budget: Budget::new(),
        }
    }

    /// Says what the agent is for. Models read this when they choose a subagent.
    pub fn description(mut self, text: impl Into<String>) -> Self {
        self.description = text.into();
        self
    }

    /// What it runs on, such as an [`Agent`](crate::Agent) with a model of its own.
    pub fn backend(mut self, backend: impl Backend) -> Self {
        self.backend = Some(Arc::new(backend));
        self.model = None;
        self
    }

    /// Runs it on the [model that a plugin has registered](crate::Activation::model) under `name`.
    pub fn model(mut self, name: impl Into<String>) -> Self {
        self.model = Some(name.into());
        self
    }

    /// Opens its system prompt with `text`, in place of [`Agent::system`](crate::Agent::system).
    pub fn system(mut self, text: impl Into<String>) -> Self {
        self.system = Some(text.into());
        self
    }

    /// The only tools that it, or any subagent under it, is offered or may call: names, or
    /// prefixes such as `job_*`. The list also holds for calls that those tools make.
    pub fn tools(mut self, tools: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.tools = Some(tools.into_iter().map(Into::into).collect());
        self
    }

    /// Its [turn limit](crate::SessionOptions::max_turns), unless its session's options set one.
    /// As a subagent it counts against both.
    pub fn max_turns(mut self, max_turns: u32) -> Self {
        self.max_turns = Some(max_turns);
        self
    }

    /// What each of its sessions may spend, unless that has a limit of its own.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.budget = budget;
        self
    }

    /// Checks the name, the tool list and the budget. Registering the agent makes the same checks.
    pub fn validate(&self) -> Result<(), Error> {
        let in_a_name = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        if !(1..=64).contains(&self.name.len()) || !self.name.bytes().all(in_a_name) {
            let (name, rule) =
                (shorten(&self.name, 80), "1 to 64 ASCII letters, digits, `_` and `-`");
            return Err(Error::invalid(format!("the agent's name {name:?} must be {rule}")));
        }
        for rule in self.tools.iter().flatten() {
            if rule.is_empty() || !rule.strip_suffix('*').unwrap_or(rule).bytes().all(in_a_name) {
                let rule = shorten(rule, 80);
                let message = format!("{rule:?} is no tool's name, nor a prefix such as `job_*`");
                return Err(Error::invalid(message));
            }
        }
        self.budget.validate()
    }

    pub(super) fn allows(&self, tool: &str) -> bool {
        let matches = |rule: &String| match rule.strip_suffix('*') {
            Some(prefix) => tool.starts_with(prefix),
            None => rule == tool,
        };
        self.tools.as_ref().is_none_or(|rules| rules.iter().any(matches))
    }
}

/// The agents that a host was built with. Its scope provides them.
#[derive(Debug)]
pub(crate) struct Roster(pub(crate) Vec<AgentSpec>);

impl Roster {
    pub(crate) fn new(agents: Vec<AgentSpec>) -> Result<Self, Error> {
        for (place, agent) in agents.iter().enumerate() {
            agent.validate()?;
            if agents[..place].iter().any(|earlier| earlier.name == agent.name) {
                return Err(Error::invalid(format!("two agents are called {:?}", agent.name)));
            }
        }
        Ok(Self(agents))
    }
}
