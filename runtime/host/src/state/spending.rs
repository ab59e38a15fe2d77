//! What a session and its subagents have cost, and what they may.

use super::State;
use crate::base::Error;
use crate::data::{Budget, Event, Usage};

#[derive(Default)]
pub(super) struct Spending {
    /// Without its subagents.
    pub(super) own: Usage,
    pub(super) total: Usage,
    /// Some call of the tree had no price, so the total in dollars is too low.
    lacks_price: bool,
    /// For a subagent that is resumed alone, each ancestor's budget and what its tree has cost.
    of_ancestors: Vec<(Budget, Usage)>,
}

impl State {
    pub(crate) fn usage(&self) -> Usage {
        self.spending.total
    }

    pub(crate) fn add_own_usage(&mut self, usage: Usage) {
        self.spending.own += usage;
        self.add_usage_of_tree(usage);
    }

    pub(crate) fn add_usage_of_tree(&mut self, usage: Usage) {
        self.spending.total += usage;
        self.spending.of_ancestors.iter_mut().for_each(|(_, spent)| *spent += usage);
        self.spending.lacks_price |= usage.cost_usd.is_none() && usage != Usage::default();
        if let Some(query) = &mut self.query {
            query.usage += usage;
        }
        if usage != Usage::default() && !self.is_closed() {
            self.emit(Event::Usage { session: self.setup.session.clone(), usage: self.usage() });
        }
    }

    pub(crate) fn budget(&self) -> Budget {
        self.profile.budget.or(self.setup.budget_of_agent)
    }

    pub(crate) fn set_budget(&mut self, budget: Budget) {
        self.change_profile().budget = budget;
        self.spending.lacks_price = false;
    }

    pub(crate) fn bind_by_ancestor(&mut self, budget: Budget, spent: Usage) {
        self.spending.of_ancestors.push((budget, spent));
    }

    pub(super) fn check_budget(&self) -> Result<(), Error> {
        self.spending.of_ancestors.iter().try_for_each(|(budget, spent)| budget.check(spent))?;
        self.budget().check_price(self.spending.lacks_price)?;
        self.budget().check(&self.spending.total)
    }
}
