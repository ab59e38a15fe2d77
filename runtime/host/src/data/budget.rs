use serde::{Deserialize, Serialize};

use super::Usage;
use crate::base::{Error, ErrorCode};

/// What a session may spend in its whole life, with all its subagents.
///
/// Once it is spent, no model call starts, and a query ends with
/// [`LimitReached`](ErrorCode::LimitReached). The calls in flight finish, and so may overshoot it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[must_use]
pub struct Budget {
    /// Input and output tokens together, those of the cache included.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
    /// US dollars. A model with no known price is refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usd: Option<f64>,
}

impl Budget {
    /// No limit.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`tokens`](#structfield.tokens).
    pub fn tokens(self, tokens: u64) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// Sets [`usd`](#structfield.usd).
    pub fn usd(self, usd: f64) -> Self {
        Self { usd: Some(usd), ..self }
    }

    /// Takes the limits that this one lacks from `other`.
    pub(crate) fn or(self, other: Self) -> Self {
        Self { tokens: self.tokens.or(other.tokens), usd: self.usd.or(other.usd) }
    }

    /// Checks that the limit in dollars is finite and not negative. The host makes the same check
    /// when it is given a budget.
    pub fn validate(&self) -> Result<(), Error> {
        match self.usd.filter(|usd| !usd.is_finite() || *usd < 0.0) {
            Some(usd) => Err(Error::invalid(format!("a budget cannot be {usd} dollars"))),
            None => Ok(()),
        }
    }

    /// Refuses a further model call if `spent` has used it up.
    pub(crate) fn check(&self, spent: &Usage) -> Result<(), Error> {
        let tokens = spent.input_tokens.saturating_add(spent.output_tokens);
        let cost = spent.cost_usd.unwrap_or_default();
        let message = match (self.tokens, self.usd) {
            (Some(limit), _) if tokens >= limit => {
                format!("the budget of {limit} tokens is spent ({tokens} were used)")
            }
            (_, Some(limit)) if cost >= limit => {
                format!("the budget of ${limit} is spent (${cost:.4} was used)")
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorCode::LimitReached, message))
    }

    /// Refuses a model whose calls have no price, if this limits money.
    pub(crate) fn check_price(&self, lacks_price: bool) -> Result<(), Error> {
        if lacks_price && self.usd.is_some() {
            let message = "a budget in dollars needs a model whose price is known; set its price, \
                or use a budget in tokens";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        Ok(())
    }
}
