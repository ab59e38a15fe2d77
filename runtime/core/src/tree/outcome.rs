//! What went wrong in a node, and who hears of it.

use std::any::Any;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::{Arc, Weak};

use super::state::{Extra, State};
use super::waiters::Effects;
use super::{Closer, Kind, Node, Observer, Standing, flag, role};
use crate::cause::{Reasons, keep_notes};
use crate::reason::{Heard, Site, What};
use crate::{Cause, Exit};

/// Longer paths are cut in reports, so that a failure at each level of a deep tree stays linear.
const MAX_PATH_NAMES: usize = 32;

/// Making causes.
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
        Cause::single(What::Closed(None), self.site(location))
    }

    #[cold]
    pub(crate) fn interruption(&self) -> Cause {
        let what = What::Interruption { by_owner: self.has(flag::AWAITED) };
        Cause::single(what, self.site(self.location))
    }

    #[cold]
    pub(crate) fn failure(&self, error: anyhow::Error, at: &'static Location<'static>) -> Cause {
        Cause::from_error(error, || self.site(at))
    }

    #[cold]
    pub(crate) fn panic(
        &self,
        payload: Box<dyn Any + Send>,
        at: &'static Location<'static>,
    ) -> Cause {
        Cause::single(What::panic(payload), self.site(at))
    }

    /// The cause for an error that this node's body or finalizer has just returned (rule 4).
    #[cold]
    pub(super) fn returned(&self, error: anyhow::Error, at: &'static Location<'static>) -> Cause {
        let cause = self.failure(error, at);
        if !self.has(flag::BODY) {
            return cause.as_failed_cleanup();
        }
        cause.with_refusals_counted(|| self.standing() != Standing::BeingClosed)
    }
}

/// Keeping failures, and telling of them before the cleanup has ended.
impl Node {
    /// Keeps the faults in `cause` for whoever closes this node.
    #[cold]
    pub(crate) fn record(&self, cause: &Cause) {
        let Some(faults) = cause.faults() else { return };
        let mut effects = Effects::default();
        let mut state = self.lock();
        self.set(&mut state, flag::FAILED | flag::UNANNOUNCED, 0);
        state.extra_mut().failures.record(faults, Weak::new(), &mut effects);
        drop(state);
        effects.run();
    }

    /// Drops `value`, and keeps a panic of its destructor.
    pub(crate) fn dispose<T>(&self, value: T) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| drop(value))) {
            self.record(&self.panic(payload, self.location));
        }
    }

    /// The part of `cause` that is a failure for the parent.
    pub(super) fn counted(&self, cause: &Cause) -> Option<Cause> {
        if self.has_role(role::CLEANUP) {
            return cause.faults().as_ref().map(Cause::as_failed_cleanup);
        }
        if self.has_role(role::TOLERATED) { cause.intolerable() } else { cause.faults() }
    }

    /// Whether a failure of this node is about to be returned to a caller, who may handle it.
    pub(super) fn returns_to_caller(&self) -> bool {
        (self.kind != Kind::Fiber || self.has(flag::RETURNS))
            && self.is_observed_by(Observer::Waiting)
    }

    /// Whether this node's failure closes its parent.
    pub(super) fn trips(&self, parent: &Node) -> bool {
        parent.has_role(role::FAIL_FAST)
            && !parent.has(flag::CLOSING | flag::TRIPPED)
            && !self.returns_to_caller()
    }

    /// Acts on a failure that is sure to be in this node's result. Its cleanup may take any time,
    /// so nothing here waits for that (rules 6 and 8).
    #[cold]
    pub(super) fn announce(self: &Arc<Self>, cause: &Cause) {
        let Some(mut faults) = self.counted(cause) else { return };
        self.log(&faults);
        self.tell_watcher(&faults);
        if !self.returns_to_caller() {
            self.mark_failure();
        }
        let mut node = self;
        while let Some(parent) = node.parent.as_ref().filter(|parent| node.trips(parent)) {
            parent.trip(&faults);
            let Some(counted) = parent.counted(&faults) else { return };
            (node, faults) = (parent, counted);
        }
    }

    pub(super) fn mark_failure(&self) {
        let unmarked = self.lineage().take_while(|node| !node.has(flag::FAILURE_BELOW));
        unmarked.for_each(|node| node.change(flag::FAILURE_BELOW, 0));
    }

    /// Closes a fail-fast node.
    fn trip(self: &Arc<Self>, faults: &Cause) {
        let mut effects = Effects::default();
        let mut state = self.lock();
        if self.has(flag::CLOSING | flag::TRIPPED) {
            return;
        }
        self.set(&mut state, flag::TRIPPED | flag::FAILED, 0);
        state.extra_mut().failures.record(faults.clone(), Weak::new(), &mut effects);
        self.begin_closing(&mut state, Some(faults), &mut effects);
        let is_driver = self.take_over(&mut state);
        drop(state);
        effects.run();
        if is_driver {
            Closer::new(self.clone()).spawn();
        }
    }

    pub(super) fn log(&self, faults: &Cause) {
        let is_kept = self.parent.as_ref().is_some_and(|parent| parent.keeps_failure_of(self));
        let heard = if self.is_observed_by(Observer::Waiting) || is_kept && self.has(flag::AWAITED)
        {
            Heard::AfterCleanup
        } else if self.is_observed_by(Observer::Holding) {
            Heard::IfJoined
        } else {
            Heard::ByNobody
        };
        faults.reasons().iter().for_each(|reason| reason.log(heard));
    }

    pub(super) fn keeps_failure_of(&self, child: &Node) -> bool {
        !self.has_role(role::LOG_ONLY)
            || child.kind == Kind::Finalizer
            || child.has_role(role::CLEANUP)
    }

    /// From now on a failure of this fiber is its scope's concern too.
    pub(crate) fn stop_returning(&self) {
        self.change(0, flag::RETURNS);
        self.set_observer(Observer::Holding);
    }

    /// The joiner or closer has gone without the result.
    #[inline]
    pub(crate) fn stop_observing(self: &Arc<Self>) {
        // Under the lock, so that either this sees the failure or the failing node sees this.
        let state = self.lock();
        self.set_observer(Observer::Nobody);
        drop(state);
        if self.has(flag::FAILED)
            && let Some(cause) = self.failures_so_far()
        {
            self.announce(&cause);
        }
    }

    /// Makes the exit a failure if the result is sure to be one (rule 8). Failed finalizers count
    /// only if they ran before this close did, so that cleanup does not undo a success halfway.
    #[cold]
    pub(super) fn foresee_failure(self: &Arc<Self>, is_first_step: bool) {
        let mut found = Reasons::default();
        let mut visited = vec![self.clone()];
        let mut next = 0;
        while let Some(node) = visited.get(next).cloned() {
            next += 1;
            let may_fail = |child: &&Arc<Node>| {
                child.flags() & (flag::FAILURE_BELOW | flag::CLOSED) == flag::FAILURE_BELOW
                    && node.keeps_failure_of(child)
                    && !child.has_role(role::TOLERATED)
            };
            visited.extend(node.lock().children().filter(may_fail).cloned());
            let cause = node.failures_so_far();
            let cause =
                cause.and_then(|all| if is_first_step { Some(all) } else { all.failed_bodies() });
            cause.inspect(|cause| found.add(cause));
        }
        let Some(cause) = found.finish() else {
            return visited[1..].iter().for_each(|node| node.change(0, flag::FAILURE_BELOW));
        };
        let mut state = self.lock();
        self.set(&mut state, flag::FAILED, 0);
        state.extra_mut().exit = Some(cause.clone());
        drop(state);
        self.announce(&cause);
    }
}

/// Reading and delivering the outcome.
impl Node {
    /// The faults of the body, of finalizers and of children that have closed.
    pub(crate) fn failures_so_far(&self) -> Option<Cause> {
        let state = self.lock();
        let Extra { outcome, failures, .. } = state.extra()?;
        let all = if failures.is_empty() {
            outcome.clone()
        } else {
            failures.after(outcome.as_ref()).finish()
        };
        drop(state);
        all?.faults()
    }

    /// Like `failures_so_far`, without what the parent will never be given.
    pub(crate) fn failures_for_parent(&self) -> Option<Cause> {
        self.counted(&self.failures_so_far()?)
    }

    /// Takes the failures that the node holds. One that is closing keeps them too.
    pub(crate) fn take_failures(&self) -> Option<Cause> {
        let mut state = self.lock();
        if self.has(flag::CLOSING | flag::TRIPPED) || state.extra().is_none() {
            drop(state);
            return self.failures_so_far();
        }
        self.set(&mut state, 0, flag::FAILED);
        let failures = state.extra_mut().failures.take();
        drop(state);
        failures.after(None).finish_and_log()
    }

    pub(crate) fn forget_notes(&self) {
        let _notes = std::mem::take(&mut self.lock().extra_mut().failures.notes);
    }

    /// Makes a fiber that was born closed fail as refused.
    #[cold]
    pub(crate) fn mark_refused(&self) {
        let refusal = self.refusal(self.location);
        let mut state = self.lock();
        state.extra_mut().outcome = Some(refusal);
        self.set(&mut state, flag::FAILED, 0);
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
        let read = |extra: &Extra| (extra.outcome.clone(), extra.failures.notes.clone());
        let (outcome, notes) = self.lock().extra().map(read).unwrap_or_default();
        let was_stopped = self.has(flag::INTERRUPTED) && !self.has(flag::TRIPPED);
        let cause = match outcome {
            Some(outcome) if was_stopped => self.interruption().and(&outcome),
            None if self.has(flag::INTERRUPTED) => self.interruption(),
            outcome => outcome?,
        };
        Some(cause.with_notes(&notes))
    }

    /// What the body of a closed node comes to. The caller now answers for any failure.
    #[inline]
    pub(crate) fn deliver<T>(&self, value: Option<T>) -> Result<T, Cause> {
        let Some(cause) = self.outcome() else { return value.ok_or_else(|| self.interruption()) };
        self.claim();
        match catch_unwind(AssertUnwindSafe(|| drop(value))) {
            Ok(()) => Err(cause),
            Err(payload) => Err(cause.and(&self.panic(payload, self.location))),
        }
    }

    /// What closing a closed node comes to. The caller now answers for any failure.
    #[inline]
    pub(crate) fn deliver_close(&self) -> Result<(), Cause> {
        if !self.has(flag::FAILED) {
            return Ok(());
        }
        self.claim();
        self.failures_so_far().map_or(Ok(()), Err)
    }

    /// Takes this node's faults back from its parent.
    #[cold]
    fn claim(&self) {
        let Some(parent) = &self.parent else { return };
        let ticket = self.lock().extra_mut().ticket.take();
        if let Some(ticket) = ticket {
            parent.lock().extra_mut().failures.claim(ticket);
        }
    }

    /// Leaves the parent what it must know of this node, which is closing under both locks.
    pub(super) fn hand_to_parent(
        self: &Arc<Self>,
        extra: &mut Extra,
        parent_state: &mut State,
        effects: &mut Effects,
    ) {
        let Some(parent) = &self.parent else { return };
        let mut notes = Vec::new();
        if self.has(flag::INTERRUPTED) && parent.has(flag::CLOSING) {
            notes.extend_from_slice(&extra.failures.notes);
        }
        if let Some(outcome) = &extra.outcome {
            if self.has_role(role::TOLERATED) {
                notes.extend(outcome.tolerable());
            }
            if let Some(faults) = self.counted(outcome).filter(|_| parent.keeps_failure_of(self)) {
                // What a parent's close has waited for is that close's to report.
                let is_claimable = !self.has(flag::AWAITED);
                let claimant = if is_claimable { Arc::downgrade(self) } else { Weak::new() };
                let ticket = parent_state.extra_mut().failures.record(faults, claimant, effects);
                extra.ticket = is_claimable.then_some(ticket);
                if !self.returns_to_caller() {
                    // Under the lock, so that the parent's closer cannot take a step without seeing it.
                    parent.set(parent_state, flag::FAILURE_BELOW, 0);
                }
            }
        }
        if !notes.is_empty() {
            let kept = &mut parent_state.extra_mut().failures.notes;
            effects.discarded.extend(keep_notes(kept, &notes));
        }
    }
}
