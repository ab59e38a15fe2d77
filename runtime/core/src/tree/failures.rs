//! The failures that a node holds for whoever closes it.
//!
//! A child that closes with a failure always leaves it here. A joiner or closer that receives the
//! failure then claims it back, so no drop or race in between can lose it.

use std::collections::BTreeMap;
use std::sync::Weak;

use super::Node;
use super::waiters::Effects;
use crate::cause::{MAX_REASONS, Omitted, Reasons};
use crate::{Cause, Reason};

/// Failures are pruned once there are this many more than needed, so that the cost is spread.
const SLACK: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Default)]
pub(super) struct Ticket(u64);

struct Kept {
    cause: Cause,
    /// The child whose handle may still claim it.
    claimant: Weak<Node>,
}

#[derive(Default)]
pub(super) struct Failures {
    kept: BTreeMap<Ticket, Kept>,
    next: Ticket,
    /// How many could still be claimed at the last pruning.
    claimable: usize,
    omitted: Omitted,
    /// Errors that a combinator tolerated (rule 2).
    pub(super) notes: Vec<Reason>,
}

impl Failures {
    pub(super) fn record(
        &mut self,
        cause: Cause,
        claimant: Weak<Node>,
        effects: &mut Effects,
    ) -> Ticket {
        self.next.0 += 1;
        self.kept.insert(self.next, Kept { cause, claimant });
        if self.kept.len() > MAX_REASONS + 2 * self.claimable + SLACK {
            self.prune(effects);
        }
        self.next
    }

    /// Keeps the oldest, and those that may be claimed. The latter take none of the limited places
    /// (rule 6), and their number is bounded by the handles that the program holds.
    fn prune(&mut self, effects: &mut Effects) {
        let mut settled = 0;
        self.kept.retain(|_, kept| {
            let is_settled = kept.claimant.strong_count() == 0;
            settled += usize::from(is_settled);
            let has_place = !is_settled || settled <= MAX_REASONS;
            if !has_place {
                self.omitted.add(kept.cause.count());
                effects.omitted.extend_from_slice(kept.cause.reasons());
                effects.discarded.push(kept.cause.clone());
            }
            has_place
        });
        self.claimable = self.kept.len() - settled.min(MAX_REASONS);
    }

    /// The claimant still holds the cause, so nothing of it is dropped here.
    pub(super) fn claim(&mut self, ticket: Ticket) {
        self.kept.remove(&ticket);
    }

    /// `first`, then everything recorded.
    pub(super) fn after(&self, first: Option<&Cause>) -> Reasons {
        let mut reasons = Reasons::default();
        let kept = self.kept.values().map(|kept| &kept.cause);
        first.into_iter().chain(kept).for_each(|cause| reasons.add(cause));
        reasons.omit(self.omitted);
        reasons
    }

    pub(super) fn is_empty(&self) -> bool {
        self.kept.is_empty() && self.omitted.all == 0
    }

    /// Takes the failures out. Tickets for them claim nothing afterwards.
    pub(super) fn take(&mut self) -> Self {
        let notes = std::mem::take(&mut self.notes);
        std::mem::replace(self, Self { next: self.next, notes, ..Self::default() })
    }
}
