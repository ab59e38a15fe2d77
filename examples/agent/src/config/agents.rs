//! The config's `[agents.NAME]` tables.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use scopetree_host::{AgentSpec, Budget, Error};
use serde::Deserialize;

#[derive(Debug, Default, Deserialize)]
#[serde(transparent)]
pub(crate) struct Agents(BTreeMap<Name, AgentSettings>);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
struct Name(String);

#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
struct ToolRule(String);

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct AgentSettings {
    #[serde(default)]
    description: String,
    model: Option<super::models::Name>,
    system: Option<String>,
    tools: Option<Vec<ToolRule>>,
    max_turns: Option<NonZeroU32>,
    budget: Option<CheckedBudget>,
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "Limits")]
struct CheckedBudget(Budget);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { tokens = 100000, usd = 1.5 }")]
struct Limits {
    tokens: Option<u64>,
    usd: Option<f64>,
}

impl Agents {
    /// Each agent's name, its spec without a backend, and the model that it names.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, AgentSpec, Option<&str>)> {
        self.0.iter().map(|(Name(name), settings)| {
            let model = settings.model.as_ref().map(|model| model.0.as_str());
            (name.as_str(), settings.spec(name), model)
        })
    }

    pub(crate) fn max_turns(&self, name: &str) -> Option<NonZeroU32> {
        self.0.get(&Name(name.to_owned()))?.max_turns
    }
}

impl AgentSettings {
    fn spec(&self, name: &str) -> AgentSpec {
        let mut spec = AgentSpec::new(name).description(&self.description);
        if let Some(text) = &self.system {
            spec = spec.system(text);
        }
        if let Some(tools) = &self.tools {
            spec = spec.tools(tools.iter().map(|rule| &rule.0));
        }
        if let Some(limit) = self.max_turns {
            spec = spec.max_turns(limit.get());
        }
        spec.budget(self.budget.as_ref().map(|budget| budget.0).unwrap_or_default())
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        AgentSpec::new(&name).validate().map(|()| Self(name))
    }
}

impl TryFrom<String> for ToolRule {
    type Error = Error;

    fn try_from(rule: String) -> Result<Self, Error> {
        let rule = rule.trim();
        AgentSpec::new("any").tools([rule]).validate().map(|()| Self(rule.to_owned()))
    }
}

impl TryFrom<Limits> for CheckedBudget {
    type Error = Error;

    fn try_from(Limits { tokens, usd }: Limits) -> Result<Self, Error> {
        let mut budget = Budget::new();
        (budget.tokens, budget.usd) = (tokens, usd);
        budget.validate().map(|()| Self(budget))
    }
}
