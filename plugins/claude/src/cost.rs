//! Turns the CLI's running totals into what each result adds.

use scopetree_host::Usage;
use serde_json::Value;

#[derive(Debug, Default)]
pub(crate) struct Meter {
    last: Option<Totals>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Totals {
    input: u64,
    output: u64,
    cache_read: u64,
    cache_write: u64,
    usd: f64,
}

impl Meter {
    pub(crate) fn read(&mut self, result: &Value) -> Usage {
        let usd = result["total_cost_usd"].as_f64();
        let given = Totals { usd: usd.unwrap_or(0.0), ..Totals::of_models(&result["modelUsage"]) };
        let now = given.or(self.last.unwrap_or_default());
        let added = if now == Totals::default() {
            now
        } else {
            let before = self.last.replace(now).unwrap_or_else(|| inherited(now, result));
            // Totals that fall have been reset, as by `/clear`.
            if now.usd < before.usd || now.input < before.input { now } else { now.less(before) }
        };
        let mut usage = Usage::new(added.input, added.output);
        usage.cache_read_tokens = added.cache_read;
        usage.cache_write_tokens = added.cache_write;
        usage.cost_usd = usd.map(|_| added.usd);
        usage
    }
}

/// What a resumed conversation had cost before this process, where its first result shows that.
fn inherited(now: Totals, result: &Value) -> Totals {
    let own = &result["model_usage_since_last_result"];
    let earlier = now.less(Totals::of_models(own));
    if own.is_object() && result["result_index"] == 0 && earlier.input > 0 {
        earlier
    } else {
        Totals::default()
    }
}

impl Totals {
    fn of_models(models: &Value) -> Self {
        let field = |name: &'static str| {
            models.as_object().into_iter().flatten().map(move |(_, model)| &model[name])
        };
        let tokens = |names: &[&'static str]| {
            let counts = names.iter().copied().flat_map(field).filter_map(Value::as_u64);
            counts.fold(0, u64::saturating_add)
        };
        Self {
            input: tokens(&["inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens"]),
            output: tokens(&["outputTokens"]),
            cache_read: tokens(&["cacheReadInputTokens"]),
            cache_write: tokens(&["cacheCreationInputTokens"]),
            usd: field("costUSD").filter_map(Value::as_f64).sum(),
        }
    }

    /// A total that is missing, or zero as after a crash, has stayed where it was.
    fn or(self, last: Self) -> Self {
        let tokens = if self.input > 0 || self.output > 0 { self } else { last };
        Self { usd: if self.usd > 0.0 { self.usd } else { last.usd }, ..tokens }
    }

    fn less(self, other: Self) -> Self {
        Self {
            input: self.input.saturating_sub(other.input),
            output: self.output.saturating_sub(other.output),
            cache_read: self.cache_read.saturating_sub(other.cache_read),
            cache_write: self.cache_write.saturating_sub(other.cache_write),
            usd: (self.usd - other.usd).max(0.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn total(running_totals: &[u32]) -> (u64, Option<f64>) {
        let (mut meter, mut sum) = (Meter::default(), Usage::default());
        for total in running_totals {
            let models = json!({ "m": { "inputTokens": total, "cacheReadInputTokens": total } });
            sum += meter.read(&json!({ "total_cost_usd": total, "modelUsage": models }));
        }
        (sum.input_tokens, sum.cost_usd)
    }

    #[test]
    fn the_cost_is_the_last_total() {
        assert_eq!(total(&[1, 3, 3, 7]), (14, Some(7.0)));
    }

    #[test]
    fn zeros_change_nothing() {
        assert_eq!(total(&[3, 0, 7, 0]), (14, Some(7.0)));
    }

    #[test]
    fn a_missing_total_is_no_reset() {
        let models = |tokens: u32| json!({ "m": { "inputTokens": tokens } });
        let (mut meter, mut sum) = (Meter::default(), Usage::default());
        sum += meter.read(&json!({ "total_cost_usd": 1, "modelUsage": models(10) }));
        sum += meter.read(&json!({ "total_cost_usd": 3 }));
        sum += meter.read(&json!({ "modelUsage": models(20) }));
        sum += meter.read(&json!({ "total_cost_usd": 4, "modelUsage": models(30) }));
        assert_eq!((sum.input_tokens, sum.cost_usd), (30, Some(4.0)));
    }

    #[test]
    fn what_was_spent_before_a_reset_still_counts() {
        assert_eq!(total(&[5, 1, 2]), (14, Some(7.0)));
    }
}
