//! Running a close: a loop that walks down and up the tree, with no recursion and no stack.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::entries::{Entries, Entry};
use super::rt::{MutexGuard, Runtime};
use super::state::State;
use super::waiters::{BATCH, Effects};
use super::{Finalizer, Kind, Node, context, flag, prefetch, role};
use crate::Exit;

/// A close yields after this many steps, so that a large tree does not starve other tasks.
const STEPS_PER_POLL: u32 = 256;

/// The driver of a closing node (invariant 5). It resolves to the node once that is closed.
pub(crate) struct Closer {
    /// Where the work is now: the node to close, or a descendant. `None` once done.
    node: Option<Arc<Node>>,
    /// How far below the node to close that is.
    levels_down: u32,
    /// A finalizer that has returned `Pending`.
    waiting_on: Option<Finalizer>,
    /// How many runtimes have been given it as a task. A task is dropped only with its runtime.
    runtimes_tried: u8,
    is_first_step: bool,
}

enum Step {
    /// Look for a failure that the finalizers must be told of.
    Foresee,
    Finalize(Finalizer, Exit),
    Descend(Arc<Node>),
    StartAll(Vec<Entry>, Exit),
    Wait,
    Yield,
    LookAgain,
    Finish,
}

impl Closer {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        let node = Some(node);
        Self { node, levels_down: 0, waiting_on: None, runtimes_tried: 0, is_first_step: true }
    }

    /// Goes on with the close on a task (rule 7).
    pub(crate) fn spawn(mut self) {
        let Some(target) = self.upwards().last().cloned() else { return };
        let runtime = target.runtimes().nth(self.runtimes_tried.into());
        if runtime.is_none() && self.runtimes_tried > 0 {
            return self.give_up();
        }
        self.runtimes_tried += 1;
        let span = target.span().map_or_else(Span::current, Arc::unwrap_or_clone);
        let task = async move { drop(self.await) }.instrument(span);
        match runtime {
            Some(runtime) => drop(runtime.spawn(task)),
            None => Runtime::spawn_alone(task),
        }
    }

    /// From where the work is now up to the node to close.
    fn upwards(&self) -> impl Iterator<Item = &Arc<Node>> {
        let ancestors = std::iter::successors(self.node.as_ref(), |node| node.parent.as_ref());
        ancestors.take(self.levels_down as usize + 1)
    }

    #[cold]
    fn give_up(mut self) {
        if let Some(finalizer) = self.waiting_on.take() {
            self.node().record_skipped(finalizer);
        }
        self.upwards().for_each(Node::abandon);
        self.node = None;
    }

    fn node(&self) -> &Arc<Node> {
        self.node.as_ref().expect("a close was polled after it finished")
    }

    /// Polls a finalizer: for the first time if `exit` is given.
    fn finalize(
        &mut self,
        mut finalizer: Finalizer,
        mut exit: Option<Exit>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let (is_first_poll, location) = (exit.is_some(), finalizer.location());
        let mut error = None;
        let polled = context::enter(&mut self.node, || finalizer.poll(&mut exit, &mut error, cx));
        if let Some(error) = error {
            self.node().record(&self.node().returned(error, location));
        }
        match polled {
            Ok(Poll::Ready(())) => {}
            Ok(Poll::Pending) => {
                if is_first_poll {
                    self.node().lock().extra_mut().finalizing = Some((location, Instant::now()));
                    self.announce_failures();
                }
                self.waiting_on = Some(finalizer);
                return Poll::Pending;
            }
            Err(payload) => {
                let again = context::enter(&mut self.node, || finalizer.clear()).err();
                for payload in std::iter::once(payload).chain(again) {
                    self.node().record(&self.node().panic(payload, location).as_failed_cleanup());
                }
            }
        }
        if !is_first_poll {
            self.node().lock().extra_mut().finalizing = None;
        }
        Poll::Ready(())
    }

    /// The close is about to wait, for all it knows for ever (rule 6).
    fn announce_failures(&self) {
        let node = self.node();
        if node.has(flag::UNANNOUNCED) {
            node.change(0, flag::UNANNOUNCED);
            node.failures_so_far().inspect(|cause| node.announce(cause));
        }
    }
}

impl Future for Closer {
    type Output = Arc<Node>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Arc<Node>> {
        let this = self.get_mut();
        if let Some(finalizer) = this.waiting_on.take() {
            ready!(this.finalize(finalizer, None, cx));
        }
        for _ in 0..STEPS_PER_POLL {
            let is_first_step = std::mem::take(&mut this.is_first_step);
            match this.node().next_step(cx.waker()) {
                Step::Foresee => this.node().foresee_failure(is_first_step),
                Step::Finalize(finalizer, exit) => ready!(this.finalize(finalizer, Some(exit), cx)),
                Step::Descend(child) => {
                    this.announce_failures();
                    this.node = Some(child);
                    this.levels_down += 1;
                }
                Step::StartAll(round, exit) => this.node().start_all(round, &exit),
                Step::Wait => {
                    this.announce_failures();
                    return Poll::Pending;
                }
                Step::Yield => break,
                Step::LookAgain => {}
                Step::Finish if !this.node().try_finish(0) => {}
                Step::Finish if this.levels_down > 0 => {
                    this.node = this.node().parent.clone();
                    this.levels_down -= 1;
                }
                Step::Finish => return this.node.take().map_or(Poll::Pending, Poll::Ready),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Drop for Closer {
    #[inline]
    fn drop(&mut self) {
        if self.node.is_some() {
            Self { node: self.node.take(), waiting_on: self.waiting_on.take(), ..*self }.spawn();
        }
    }
}

impl Node {
    fn next_step(&self, waker: &Waker) -> Step {
        let mut guard = self.lock();
        let state = &mut *guard;
        if state.entries_so_far().is_empty() {
            let values = self.release_values(state);
            return values.map_or(Step::Finish, |values| Step::Finalize(values, Exit(None)));
        }
        if self.flags() & (flag::FAILURE_BELOW | flag::INTERRUPTED) == flag::FAILURE_BELOW
            && state.extra().is_none_or(|extra| extra.exit.is_none())
        {
            // Cleared first, so that a failure which arrives during the search is not missed.
            self.set(state, 0, flag::FAILURE_BELOW);
            return Step::Foresee;
        }
        let entries = state.entries();
        if entries.awaited == 0 && entries.unvisited == 0 {
            entries.pop_closed();
            if self.has_role(role::PARALLEL) && !entries.as_slice().is_empty() {
                return Step::StartAll(entries.take_round(), self.exit_in(state));
            }
            if let Some(finalizer) = entries.pop_finalizer() {
                return Step::Finalize(finalizer, self.exit_in(state));
            }
            match entries.as_slice().last() {
                Some(Entry::Child(Some(top))) if top.kind != Kind::Fiber => {
                    let top = top.clone();
                    return self.stop_child(guard, top, waker);
                }
                Some(_) => entries.unvisited = entries.as_slice().len() as u32,
                None => return Step::LookAgain,
            }
        }
        let mut effects = Effects::default();
        stop_batch_of_fibers(entries, &mut effects);
        let step = if entries.unvisited > 0 {
            Step::Yield
        } else if entries.awaited > 0 {
            state.set_driver(waker);
            Step::Wait
        } else {
            Step::LookAgain
        };
        drop(guard);
        effects.run();
        step
    }

    fn stop_child(
        &self,
        mut state: MutexGuard<'_, State>,
        child: Arc<Node>,
        waker: &Waker,
    ) -> Step {
        let mut effects = Effects::default();
        let exit = if child.kind == Kind::Plain { self.exit_in(&mut state) } else { Exit(None) };
        let Some(is_driver) = child.stop_for_parent(&exit, &mut effects) else {
            return Step::LookAgain;
        };
        state.entries().awaited = 1;
        if !is_driver {
            state.set_driver(waker);
        }
        drop(state);
        effects.run();
        if is_driver { Step::Descend(child) } else { Step::Wait }
    }

    /// Called under the parent's lock (invariant 2), which must then count this node as awaited.
    ///
    /// Returns whether the caller became the driver, or `None` if the node is closed already.
    #[inline]
    fn stop_for_parent(&self, parent_exit: &Exit, effects: &mut Effects) -> Option<bool> {
        let mut state = self.lock();
        if self.has(flag::CLOSED) {
            return None;
        }
        self.set(&mut state, flag::AWAITED, 0);
        if !self.kind.is_shielded() {
            let exit = parent_exit.cause().filter(|_| self.kind == Kind::Plain);
            self.begin_closing(&mut state, exit, effects);
        }
        prefetch::children(&state);
        Some(self.take_over(&mut state))
    }

    /// One round of a parallel close: starts every entry, newest first, and awaits them all.
    fn start_all(self: &Arc<Self>, round: Vec<Entry>, exit: &Exit) {
        for entry in round.into_iter().rev() {
            match entry {
                Entry::Finalizer(finalizer) => finalizer.spawn(self, exit),
                Entry::Child(None) => {}
                Entry::Child(Some(child)) => {
                    let mut effects = Effects::default();
                    let mut state = self.lock();
                    let Some(is_driver) = child.stop_for_parent(exit, &mut effects) else {
                        continue;
                    };
                    state.entries().awaited += 1;
                    drop(state);
                    effects.run();
                    if is_driver {
                        child.close_in_background();
                    }
                }
            }
        }
    }
}

/// Goes on down a run of neighbouring fibers, and stops them without waiting.
fn stop_batch_of_fibers(entries: &mut Entries, effects: &mut Effects) {
    prefetch::fibers(&entries.as_slice()[..entries.unvisited as usize]);
    let mut stopped = 0;
    while entries.unvisited > 0 && stopped < BATCH as u32 {
        entries.unvisited -= 1;
        match &entries.as_slice()[entries.unvisited as usize] {
            Entry::Child(None) => {}
            Entry::Child(Some(child)) if child.kind == Kind::Fiber || child.has(flag::CLOSED) => {
                stopped += u32::from(child.stop_for_parent(&Exit(None), effects).is_some());
            }
            _ => entries.unvisited = 0,
        }
    }
    entries.awaited += stopped;
}
