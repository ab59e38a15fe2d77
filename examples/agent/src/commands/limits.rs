//! The flags that limit what a prompt may lead to, for `run` and `acp`.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use clap::Args;
use scopetree_host::{Budget, Ceiling, QueryOptions, SessionOptions, parse_duration};

use super::ceiling;
use crate::app::Setup;
use crate::backend::BackendArgs;
use crate::cli::at_least_one;
use crate::config::Settings;
use crate::exit::Failure;

#[derive(Debug, Default, Args)]
pub(super) struct LimitArgs {
    /// How long background work may hold the answer: 30s, 1h30m, 0 or none [default: 10m]
    #[arg(long, value_name = "D", allow_hyphen_values = true)]
    ceiling: Option<Ceiling>,
    /// End the hold when the tasks have drained and no turn starts for this long
    #[arg(long, value_name = "D", value_parser = parse_duration, allow_hyphen_values = true)]
    drain_grace: Option<Duration>,
    /// What runs without asking: tools, commands such as 'shell(git status*)', or all
    #[arg(long, value_name = "RULE,...", value_parser = rules)]
    allow: Vec<Rules>,
    /// The most model calls that the prompt may lead to, subagents' included [default: 500 each]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    max_turns: Option<NonZeroU32>,
    /// The most tokens that the session may use, with its subagents and its earlier runs
    #[arg(long, value_name = "N", value_parser = tokens, allow_hyphen_values = true)]
    budget_tokens: Option<NonZeroU64>,
    /// The same in US dollars. Each model needs a known price
    #[arg(long, value_name = "X", value_parser = dollars, allow_hyphen_values = true)]
    budget_usd: Option<f64>,
}

impl LimitArgs {
    /// The rules for what runs without asking.
    pub(super) fn allow(&self, backend: &BackendArgs) -> Vec<String> {
        if backend.is_trusted() { Setup::allow_all().allow } else { self.allow.concat() }
    }

    pub(super) fn for_query(&self, settings: &Settings) -> Result<QueryOptions, Failure> {
        let ceiling =
            self.ceiling.map_or_else(ceiling::from_our_variable, |flag| Ok(Some(flag)))?;
        let ceiling = ceiling.or(settings.ceiling.map(|ceiling| ceiling.0));
        let options = QueryOptions::new().end_on_store_failure();
        let options = options.ceiling(ceiling.unwrap_or_else(ceiling::from_claude_variable));
        Ok(match self.drain_grace.or(settings.drain_grace.map(|grace| grace.0)) {
            Some(grace) => options.drain_grace(grace),
            None => options,
        })
    }

    pub(super) fn for_session(
        &self,
        mut options: SessionOptions,
        agent: Option<&str>,
        settings: &Settings,
    ) -> SessionOptions {
        if let Some(name) = agent {
            options = options.agent(name);
        }
        let mut budget = Budget::new();
        (budget.tokens, budget.usd) = (self.budget_tokens.map(NonZeroU64::get), self.budget_usd);
        options = options.budget(budget);
        match self
            .max_turns
            .or(agent.and_then(|name| settings.agents.max_turns(name)))
            .or(settings.max_turns)
        {
            Some(limit) => options.max_turns(limit.get()),
            None => options,
        }
    }
}

fn tokens(text: &str) -> Result<NonZeroU64, &'static str> {
    text.trim().replace('_', "").parse().map_err(|_| "write a whole number above 0")
}

fn dollars(text: &str) -> Result<f64, &'static str> {
    let amount = text.trim().trim_start_matches('$').parse().ok();
    amount
        .filter(|usd: &f64| usd.is_finite() && *usd > 0.0)
        .ok_or("write an amount above 0, such as 2.50")
}

/// The rules of one `--allow`.
type Rules = Vec<String>;

/// Splits at the commas outside parentheses.
fn rules(text: &str) -> Result<Rules, scopetree_host::Error> {
    let mut depth = 0;
    let rules = text.split(|character| {
        depth += i32::from(character == '(') - i32::from(character == ')');
        character == ',' && depth == 0
    });
    let rules: Vec<_> = rules.map(str::to_owned).collect();
    scopetree_tools::Permissions::new().allow(&rules).validate().map(|()| rules)
}
