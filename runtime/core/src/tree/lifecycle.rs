//! A node's transitions: open, closing, closed.

use std::sync::Arc;
use std::task::Waker;

use super::entries::Entry;
use super::rt::MutexGuard;
use super::state::State;
use super::waiters::Effects;
use super::{Closer, Finalizer, Kind, Node, Observer, flag, role};
use crate::Cause;

impl Node {
    /// Marks the node as closing, if it is not already. `exit` is what its finalizers will see.
    #[inline]
    pub(super) fn begin_closing(
        &self,
        state: &mut State,
        exit: Option<&Cause>,
        effects: &mut Effects,
    ) {
        if self.has(flag::CLOSING) {
            return;
        }
        if self.has(flag::GRACEFUL) {
            self.set(state, flag::STOPPING, 0);
            return state.wake_waiters(effects);
        }
        self.set(state, flag::CLOSING, 0);
        effects.wake(state.driver.take());
        if let Some(exit) = exit {
            state.extra_mut().exit = Some(exit.clone());
        }
        if !state.is_bare() {
            effects.tokens.push(state.take_tokens());
            state.wake_waiters(effects);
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
        let mut effects = Effects::default();
        let mut state = self.lock();
        self.begin_closing(&mut state, exit, &mut effects);
        let is_driver = self.take_over(&mut state);
        drop(state);
        effects.run();
        is_driver
    }

    /// Starts the close from the body's own driver, which needs no waking and allows no grace.
    pub(super) fn start_own_close(&self) {
        let mut effects = Effects::default();
        let mut state = self.lock();
        let _own_waker = state.driver.take();
        self.set(&mut state, 0, flag::GRACEFUL);
        self.begin_closing(&mut state, None, &mut effects);
        drop(state);
        effects.run();
    }

    /// Starts the close and leaves it to run in the background.
    pub(crate) fn request_close(self: &Arc<Self>, exit: Option<&Cause>) {
        if self.start_close(exit) {
            self.close_in_background();
        }
    }

    /// The caller must be the driver.
    pub(crate) fn close_in_background(self: &Arc<Self>) {
        if !self.try_finish(0) {
            Closer::new(self.clone()).spawn();
        }
    }

    /// Stores the waker that interrupts the body. Returns false if it is interrupted already.
    #[inline]
    pub(super) fn park(self: &Arc<Self>, waker: &Waker) -> bool {
        if self.has(flag::UNLINKED) && !self.has_role(role::BRANCH) {
            self.link(Some(waker));
        } else if Arc::strong_count(self) > 1 {
            // Otherwise it is outside the tree and has no handle, so nobody can interrupt it.
            let mut state = self.lock();
            state.set_driver(waker);
            if self.kind == Kind::Fiber {
                self.set(&mut state, flag::PARKED, 0);
            }
        }
        !self.has(flag::CLOSING)
    }

    /// Records that the body is gone. Returns true if that left nothing to do, and the node closed.
    ///
    /// `ending` is `INTERRUPTED` or nothing.
    #[inline]
    pub(super) fn end_body(self: &Arc<Self>, ending: u32, failure: Option<Cause>) -> bool {
        if self.has(flag::UNLINKED) {
            self.link(None);
        }
        if failure.is_none() && !self.has(flag::USED) && self.try_finish(ending) {
            return true;
        }
        self.end_body_in_steps(ending, failure)
    }

    fn end_body_in_steps(self: &Arc<Self>, ending: u32, failure: Option<Cause>) -> bool {
        let mut effects = Effects::default();
        let mut state = self.lock();
        let _own_waker = state.driver.take();
        self.set(&mut state, ending, flag::BODY | flag::GRACEFUL);
        self.begin_closing(&mut state, None, &mut effects);
        if let Some(failure) = failure {
            self.set(&mut state, flag::FAILED | flag::UNANNOUNCED, 0);
            let extra = state.extra_mut();
            effects.discarded.extend(extra.exit.replace(failure.clone()));
            extra.outcome = Some(failure);
        }
        let is_empty = state.owns_nothing();
        drop(state);
        effects.run();
        is_empty && self.try_finish(0)
    }

    /// Gives up driving a node whose body was dropped from outside, and sees that it still closes.
    pub(super) fn hand_over(self: &Arc<Self>) {
        self.change(0, flag::DRIVEN);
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
    pub(super) fn try_finish(self: &Arc<Self>, ending: u32) -> bool {
        let closed = ending | flag::CLOSING | flag::CLOSED;
        let is_left_to_handle = || self.flags() & (flag::HELD | flag::AWAITED) == flag::HELD;
        if is_left_to_handle() {
            let mut state = self.lock();
            if is_left_to_handle() && state.extra().is_none() && state.owns_nothing() {
                self.set(&mut state, closed, flag::BODY);
                let _after_the_lock = (state.driver.take(), state.span.take(), state.take_tokens());
                drop(state);
                return true;
            }
        }
        let mut parent_state = self.parent.as_ref().map(|parent| parent.lock());
        let mut state = self.lock();
        if !state.owns_nothing() {
            return false;
        }
        if state.extra().is_some() {
            return self.finish_with_extra(ending, state, parent_state);
        }
        self.set(&mut state, closed, flag::BODY | flag::HELD);
        let after_the_locks = (state.driver.take(), state.span.take(), state.take_tokens());
        drop(state);
        let closer = parent_state.as_mut().and_then(|siblings| self.leave(siblings));
        drop(parent_state);
        drop(after_the_locks);
        if let Some(closer) = closer {
            closer.wake();
        }
        true
    }

    /// Leaves the parent's entries. Returns its closer if this was the last child awaited.
    #[inline]
    fn leave(&self, parent_state: &mut State) -> Option<Waker> {
        let siblings = parent_state.entries();
        // The caller has a handle too, so this is not the node's last.
        siblings.remove(self)?;
        if !self.has(flag::AWAITED) {
            return None;
        }
        siblings.awaited -= 1;
        if siblings.awaited == 0 { parent_state.driver.take() } else { None }
    }

    /// The rest of `try_finish` for a node that may have failures or waiters.
    #[inline(never)]
    fn finish_with_extra(
        self: &Arc<Self>,
        ending: u32,
        mut state: MutexGuard<'_, State>,
        mut parent_state: Option<MutexGuard<'_, State>>,
    ) -> bool {
        let mut effects = Effects::default();
        let extra = state.extra_mut();
        let failures = extra.failures.take();
        if !failures.is_empty() {
            let mut all = failures.after(extra.outcome.as_ref());
            effects.omitted = all.take_unlogged();
            effects.discarded.extend(std::mem::replace(&mut extra.outcome, all.finish()));
        }
        let counted = extra.outcome.as_ref().and_then(|outcome| self.counted(outcome));
        let failed = if extra.outcome.is_some() { flag::FAILED } else { 0 };
        self.set(&mut state, failed | ending, 0);
        if let (Some(faults), Some(parent)) = (&counted, &self.parent)
            && self.trips(parent)
        {
            // The parent must be closing before anybody sees that this node has closed.
            drop((state, parent_state));
            effects.run();
            self.announce(faults);
            return self.try_finish(ending);
        }
        if let Some(parent_state) = &mut parent_state {
            self.hand_to_parent(state.extra_mut(), parent_state, &mut effects);
        }
        self.set(&mut state, flag::CLOSING | flag::CLOSED, flag::BODY | flag::HELD);
        effects.tokens.push(state.take_tokens());
        state.wake_waiters(&mut effects);
        let after_the_locks = (state.driver.take(), state.span.take());
        drop(state);
        effects.wake(parent_state.as_mut().and_then(|siblings| self.leave(siblings)));
        drop(parent_state);
        if let Some(faults) = counted {
            if !self.is_observed_by(Observer::Waiting) {
                self.log(&faults);
                self.tell_watcher(&faults);
            }
            if !self.returns_to_caller() {
                self.lineage().nth(2).into_iter().for_each(Node::mark_failure);
            }
        }
        drop(after_the_locks);
        effects.run();
        true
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
            let mut state = node.lock();
            let (entries, values) = (state.entries().take_all(), node.release_values(&mut state));
            drop(state);
            node.dispose(values);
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
        self.record(&self.failure(error, finalizer.location()).as_failed_cleanup());
        self.dispose(finalizer);
    }
}
