//! A node's transitions: open, closing, closed.

use std::sync::Arc;
use std::task::Waker;

use super::entries::Entry;
use super::rt::MutexGuard;
use super::state::State;
use super::waiters::Wakeups;
use super::{Closer, Finalizer, Kind, Node, Observer, flag, turns};
use crate::Cause;

impl Node {
    /// Marks the node as closing, if it is not already. `exit` is what its finalizers will see.
    #[inline]
    pub(super) fn begin_closing(
        &self,
        state: &mut State,
        exit: Option<&Cause>,
        wakeups: &mut Wakeups,
    ) {
        if self.has(flag::CLOSING) {
            return;
        }
        self.set(state, flag::CLOSING, 0);
        wakeups.add(state.driver.take());
        if let Some(exit) = exit {
            state.extra_mut().exit = Some(exit.clone());
        }
        if state.has_extra() {
            let extra = state.extra_mut();
            wakeups.tokens.extend(extra.token.take());
            extra.waiters.wake_all(wakeups);
        }
    }

    /// Returns whether the caller has become the driver (invariant 5).
    #[inline]
    pub(super) fn take_over(&self, state: &mut State) -> bool {
        let is_free = !self.has(flag::DRIVEN);
        self.set(state, flag::DRIVEN, 0);
        is_free
    }

    /// Starts the close. If this returns true, the caller is the driver and must run it.
    #[must_use]
    pub(crate) fn start_close(&self, exit: Option<&Cause>) -> bool {
        let mut wakeups = Wakeups::default();
        let mut state = self.lock();
        self.begin_closing(&mut state, exit, &mut wakeups);
        let is_driver = self.take_over(&mut state);
        drop(state);
        wakeups.fire();
        is_driver
    }

    /// Like `start_close`, but also takes a lone finalizer out if that needs no second lock.
    #[inline]
    #[must_use]
    pub(crate) fn start_close_taking(
        &self,
        exit: Option<&Cause>,
        lone: &mut Option<Finalizer>,
    ) -> bool {
        let mut state = self.lock();
        if exit.is_some() || state.has_extra() || self.has(flag::CLOSING | flag::DRIVEN) {
            drop(state);
            return self.start_close(exit);
        }
        self.set(&mut state, flag::CLOSING | flag::DRIVEN, 0);
        *lone = state.take_lone();
        true
    }

    /// Starts the close and leaves it to run in the background.
    pub(crate) fn request_close(self: &Arc<Self>, exit: Option<&Cause>) {
        if self.start_close(exit) {
            self.close_in_background();
        }
    }

    /// The caller must be the driver.
    pub(super) fn close_in_background(self: &Arc<Self>) {
        if !self.try_finish(0) {
            Closer::new(self.clone()).spawn();
        }
    }

    /// Stores the waker that interrupts the body. Returns false if it is interrupted already.
    pub(super) fn park(&self, waker: &Waker) -> bool {
        let mut state = self.lock();
        if self.has(flag::CLOSING) {
            return false;
        }
        state.set_driver(waker);
        if self.kind != Kind::Inline {
            self.set(&mut state, flag::PARKED, 0);
        }
        true
    }

    /// Records that the body is gone. Returns true if that left nothing to do, and the node closed.
    ///
    /// `ending` is `INTERRUPTED` or nothing.
    #[inline]
    pub(super) fn end_body(&self, ending: u16, failure: Option<Cause>) -> bool {
        if failure.is_none() && !self.has(flag::USED) && self.try_finish(ending) {
            return true;
        }
        self.end_body_in_steps(ending, failure)
    }

    fn end_body_in_steps(&self, ending: u16, failure: Option<Cause>) -> bool {
        let mut wakeups = Wakeups::default();
        let mut state = self.lock();
        let _own_waker = state.driver.take();
        self.begin_closing(&mut state, None, &mut wakeups);
        self.set(&mut state, ending, flag::BODY);
        let mut _replaced = None;
        if let Some(failure) = failure {
            let extra = state.extra_mut();
            _replaced = extra.exit.replace(failure.clone());
            extra.outcome = Some(failure);
        }
        let is_empty = state.owns_nothing();
        drop(state);
        wakeups.fire();
        is_empty && self.try_finish(0)
    }

    /// Gives up driving a node whose body was dropped from outside, and sees that it still closes.
    pub(super) fn hand_over(self: &Arc<Self>) {
        self.set(&mut self.lock(), 0, flag::DRIVEN);
        // A parent that is dropping its body has not begun on its entries. Leaving this node to it
        // keeps the order last in, first out.
        let unwinding = flag::BODY | flag::CLOSING;
        let parent_will = self.parent.as_ref().is_some_and(|parent| {
            let _state = parent.lock();
            parent.flags() & unwinding == unwinding
        });
        if !parent_will {
            self.request_close(None);
        }
    }

    /// Closes the node, unless it has entries (invariants 1 and 6). The caller must be the driver.
    #[inline]
    pub(super) fn try_finish(&self, ending: u16) -> bool {
        let closed = ending | flag::CLOSING | flag::CLOSED;
        let is_left_to_handle = || self.flags() & (flag::HELD | flag::AWAITED) == flag::HELD;
        if is_left_to_handle() {
            let mut state = self.lock();
            if is_left_to_handle() && !state.has_extra() && state.owns_nothing() {
                self.set(&mut state, closed, flag::BODY);
                let _own_waker = state.driver.take();
                let _spare = self.take_spare(&mut state);
                drop(state);
                return true;
            }
        }
        let mut parent_state = self.parent.as_ref().map(|parent| parent.lock());
        let mut state = self.lock();
        if !state.owns_nothing() {
            return false;
        }
        let _own_waker = state.driver.take();
        let _spare = self.take_spare(&mut state);
        if state.has_extra() {
            self.finish_with_extra(closed, state, parent_state);
            return true;
        }
        self.set(&mut state, closed, flag::BODY | flag::HELD);
        let is_blank = state.is_blank();
        drop(state);
        let closer = parent_state.as_mut().and_then(|siblings| self.leave(siblings, is_blank));
        drop(parent_state);
        if let Some(closer) = closer {
            closer.wake();
            if self.kind == Kind::Fiber {
                turns::pass_from_fiber();
            }
        }
        true
    }

    /// Leaves the parent's entries. Returns its closer if this was the last child awaited.
    #[inline]
    fn leave(&self, parent_state: &mut State, is_blank: bool) -> Option<Waker> {
        // The caller has a handle too, so this is not the node's last.
        let entry = parent_state.entries().remove(self)?;
        if !self.has(flag::AWAITED) {
            if is_blank && let Some(parent) = &self.parent {
                parent.keep_spare(parent_state, entry);
            }
            return None;
        }
        let siblings = parent_state.entries();
        siblings.awaited -= 1;
        if siblings.awaited == 0 { parent_state.driver.take() } else { None }
    }

    /// The rest of `try_finish` for a node that may have failures, waiters, a token or a span.
    #[inline(never)]
    fn finish_with_extra(
        &self,
        mut closed: u16,
        mut state: MutexGuard<'_, State>,
        mut parent_state: Option<MutexGuard<'_, State>>,
    ) {
        let mut wakeups = Wakeups::default();
        let mut parent_to_close = None;
        let extra = state.extra_mut();
        wakeups.tokens.extend(extra.token.take());
        extra.waiters.wake_all(&mut wakeups);
        let span = extra.span.take();
        if let Some(outcome) = extra.failures.after(extra.outcome.as_ref()) {
            closed |= flag::FAILED;
            extra.reported = outcome.faults();
            extra.outcome = Some(outcome);
        }
        if let (Some(faults), Some(parent), Some(parent_state)) =
            (&extra.reported, &self.parent, &mut parent_state)
        {
            parent_state.extra_mut().failures.record(faults);
            if self.trips(parent) {
                parent.set(parent_state, flag::TRIPPED, 0);
                parent.begin_closing(parent_state, Some(faults), &mut wakeups);
                parent_to_close = parent.take_over(parent_state).then_some(parent);
            } else if !self.has(flag::AWAITED) {
                closed |= flag::CLAIMABLE;
            }
        }
        self.set(&mut state, closed, flag::BODY | flag::HELD);
        drop(state);
        wakeups.add(parent_state.as_mut().and_then(|siblings| self.leave(siblings, false)));
        drop(parent_state);

        let is_heard = self.is_observed_by(Observer::Waiting) || self.has(flag::AWAITED);
        if closed & flag::FAILED != 0 && !is_heard {
            self.log_unheard();
        }
        drop(span);
        wakeups.fire();
        if let Some(parent) = parent_to_close {
            Closer::new(parent.clone()).spawn();
        }
    }

    /// The fiber's handle is gone, so it must not be left to remove the node (invariant 1).
    #[inline]
    pub(crate) fn release_handle(&self) {
        if !self.has(flag::CLOSED) {
            let mut state = self.lock();
            if !self.has(flag::CLOSED) {
                return self.set(&mut state, 0, flag::HELD);
            }
        }
        if self.has(flag::HELD)
            && let Some(parent) = &self.parent
        {
            parent.lock().entries().remove(self);
        }
    }

    /// Whether this node's failure closes `parent`. One that is returned to a caller does not.
    fn trips(&self, parent: &Node) -> bool {
        parent.flags() & (flag::FAIL_FAST | flag::CLOSING) == flag::FAIL_FAST
            && (self.kind == Kind::Fiber || !self.is_observed_by(Observer::Waiting))
    }

    /// Closes a subtree without running its finalizers, because there is no runtime to run them on.
    ///
    /// This frees the nodes, and lets waiters on other runtimes go with an error that says so.
    #[cold]
    pub(super) fn abandon(self: &Arc<Self>) {
        let mut pending = vec![self.clone()];
        while let Some(node) = pending.pop() {
            if node.try_finish(0) {
                continue;
            }
            let entries = node.lock().entries().take_all();
            pending.push(node.clone());
            for entry in entries {
                match entry {
                    Entry::Finalizer(finalizer) => node.record_skipped(finalizer),
                    Entry::Child(Some(child)) if !child.kind.is_shielded() => {
                        pending.extend(child.start_close(None).then_some(child));
                    }
                    Entry::Child(_) => {}
                }
            }
        }
    }

    pub(super) fn record_skipped(&self, finalizer: Finalizer) {
        let error = anyhow::anyhow!("the runtime shut down before a finalizer could finish");
        self.record(&self.failure(error, finalizer.location()));
    }
}
