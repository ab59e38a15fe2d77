//! Keeping failures until somebody hears of them.
//!
//! A node that closes with a failure always leaves it with its parent. A joiner or closer that
//! receives the failure then claims it back, so no drop or race in between can lose it.

use std::any::Any;
use std::panic::Location;

use super::state::State;
use super::{Node, Observer, flag};
use crate::cause::{MAX_REASONS, Omitted, Reasons};
use crate::reason::{Site, What};
use crate::{Cause, Exit};

/// Longer paths are cut in reports, so that a failure at each level of a deep tree stays linear.
const MAX_PATH_NAMES: usize = 32;

#[derive(Default)]
pub(super) struct Failures {
    kept: Vec<Cause>,
    omitted: Omitted,
}

impl Failures {
    pub(super) fn is_empty(&self) -> bool {
        self.kept.is_empty() && self.omitted.all == 0
    }

    pub(super) fn record(&mut self, cause: &Cause) {
        if self.kept.len() < MAX_REASONS {
            self.kept.push(cause.clone());
        } else {
            self.omitted.add(cause.count());
        }
    }

    fn claim(&mut self, cause: &Cause) {
        match self.kept.iter().rposition(|kept| kept.is_same(cause)) {
            Some(index) => drop(self.kept.remove(index)),
            None => self.omitted.remove(cause.count()),
        }
    }

    /// `first`, then everything recorded.
    pub(super) fn after(&self, first: Option<&Cause>) -> Option<Cause> {
        if self.is_empty() {
            return first.cloned();
        }
        let mut reasons = Reasons::default();
        first.into_iter().chain(&self.kept).for_each(|cause| reasons.add(cause));
        reasons.omit(self.omitted);
        reasons.finish()
    }
}

impl Node {
    pub(crate) fn path(&self, max_names: usize) -> String {
        let mut lineage = self.lineage().map(|node| node.name.as_str());
        let mut names: Vec<_> = lineage.by_ref().take(max_names).collect();
        names.extend(lineage.next().map(|_| "..."));
        names.reverse();
        names.join("/")
    }

    pub(crate) fn short_path(&self) -> String {
        self.path(MAX_PATH_NAMES)
    }

    fn site(&self, location: &'static Location<'static>) -> Site {
        Site { path: self.short_path(), location }
    }

    #[cold]
    pub(crate) fn refusal(&self, location: &'static Location<'static>) -> Cause {
        Cause::single(What::Closed, self.site(location))
    }

    /// Makes a fiber that was born closed fail as refused.
    #[cold]
    pub(crate) fn mark_refused(&self) {
        let refusal = self.refusal(self.location);
        let mut state = self.lock();
        state.extra_mut().outcome = Some(refusal);
        self.set(&mut state, flag::FAILED, 0);
    }

    #[cold]
    pub(crate) fn interruption(&self) -> Cause {
        Cause::single(What::Interruption, self.site(self.location))
    }

    #[cold]
    pub(crate) fn failure(&self, error: anyhow::Error, at: &'static Location<'static>) -> Cause {
        Cause::from_error(error, || self.site(at))
    }

    #[cold]
    pub(super) fn panic(
        &self,
        payload: Box<dyn Any + Send>,
        at: &'static Location<'static>,
    ) -> Cause {
        Cause::single(What::panic(payload), self.site(at))
    }

    /// Keeps the faults in `cause` for whoever closes this node.
    #[cold]
    pub(crate) fn record(&self, cause: &Cause) {
        if let Some(faults) = cause.faults() {
            self.lock().extra_mut().failures.record(&faults);
        }
    }

    pub(crate) fn failures_so_far(&self) -> Option<Cause> {
        self.lock().extra()?.failures.after(None)
    }

    pub(crate) fn exit(&self) -> Exit {
        self.exit_in(&mut self.lock())
    }

    /// An interruption gets its `Cause` only here, as most are never looked at.
    #[inline]
    pub(super) fn exit_in(&self, state: &mut State) -> Exit {
        if self.has(flag::INTERRUPTED) {
            return Exit(Some(
                state.extra_mut().exit.get_or_insert_with(|| self.interruption()).clone(),
            ));
        }
        Exit(state.extra().and_then(|extra| extra.exit.clone()))
    }

    /// Everything that went wrong in a closed node, as its joiner sees it.
    #[inline]
    pub(crate) fn outcome(&self) -> Option<Cause> {
        self.has(flag::FAILED | flag::INTERRUPTED).then(|| self.unhappy_outcome()).flatten()
    }

    #[cold]
    fn unhappy_outcome(&self) -> Option<Cause> {
        let outcome = self.lock().extra().and_then(|extra| extra.outcome.clone());
        let was_stopped = self.has(flag::INTERRUPTED) && !self.has(flag::TRIPPED);
        match outcome {
            Some(outcome) if was_stopped => Some(self.interruption().and(&outcome)),
            None if self.has(flag::INTERRUPTED) => Some(self.interruption()),
            outcome => outcome,
        }
    }

    /// What the body of a closed node comes to. The caller now answers for any failure.
    #[inline]
    pub(crate) fn deliver<T>(&self, value: Option<T>) -> Result<T, Cause> {
        match self.outcome() {
            None => value.ok_or_else(|| self.interruption()),
            Some(cause) => {
                self.claim();
                Err(cause)
            }
        }
    }

    /// What closing a closed node comes to. The caller now answers for any failure.
    #[inline]
    pub(crate) fn deliver_close(&self) -> Result<(), Cause> {
        if self.has(flag::FAILED) { self.claim().map_or(Ok(()), Err) } else { Ok(()) }
    }

    /// Takes this node's faults back from its parent, and returns them.
    #[cold]
    fn claim(&self) -> Option<Cause> {
        let mut parent_state = self.parent.as_ref().map(|parent| parent.lock());
        let mut state = self.lock();
        let reported = state.extra()?.reported.clone()?;
        if let Some(parent_state) = &mut parent_state
            && self.has(flag::CLAIMABLE)
        {
            self.set(&mut state, 0, flag::CLAIMABLE);
            parent_state.extra_mut().failures.claim(&reported);
        }
        Some(reported)
    }

    /// The joiner or closer has gone without the result.
    #[inline]
    pub(crate) fn stop_observing(&self) {
        // Under the lock, so that either this sees the failure or the finishing node sees this.
        let state = self.lock();
        self.set_observer(Observer::Nobody);
        drop(state);
        if self.has(flag::FAILED) {
            self.log_unheard();
        }
    }

    #[cold]
    pub(super) fn log_unheard(&self) {
        let reported = self.lock().extra().and_then(|extra| extra.reported.clone());
        let reasons = reported.iter().flat_map(Cause::reasons);
        for reason in reasons.filter(|reason| reason.take_turn_to_log()) {
            if self.is_observed_by(Observer::Holding) {
                tracing::warn!(target: "scopetree", "failure not joined yet: {reason}");
            } else {
                tracing::error!(target: "scopetree", "failure that nobody joined: {reason}");
            }
        }
    }
}
