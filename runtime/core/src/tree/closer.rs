//! Running a close: a loop that walks down and up the tree, with no recursion and no stack.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tokio::time::Instant;

use super::entries::{Entries, Entry};
use super::rt::MutexGuard;
use super::state::State;
use super::waiters::{BATCH, Wakeups};
use super::{Finalizer, Kind, Node, context, flag, prefetch, rt, turns};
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
    /// A task is dropped only with its runtime, so there is nobody further to hand over to.
    is_task: bool,
    /// Tells this close from others that are under way.
    id: usize,
}

enum Step {
    Finalize(Finalizer, Exit),
    Descend(Arc<Node>),
    StartAll(Vec<Entry>, Exit),
    Wait,
    /// Wait for the one fiber that has just been stopped.
    PassTurn,
    Yield,
    LookAgain,
    Finish,
}

impl Closer {
    #[inline]
    pub(crate) fn new(node: Arc<Node>) -> Self {
        let id = Arc::as_ptr(&node).addr();
        Self { node: Some(node), levels_down: 0, waiting_on: None, is_task: false, id }
    }

    /// The node that this closer was made for, until it is closed.
    pub(crate) fn target(&self) -> Option<&Node> {
        self.node.as_ref()?.lineage().nth(self.levels_down as usize)
    }

    pub(super) fn spawn(mut self) {
        self.is_task = true;
        if let Some(node) = self.node.clone() {
            rt::spawn(&node, async move { drop(self.await) });
        }
    }

    #[inline]
    fn node(&self) -> &Arc<Node> {
        self.node.as_ref().expect("a close was polled after it finished")
    }

    /// Polls a finalizer: for the first time if `exit` is given.
    #[inline]
    fn finalize(
        &mut self,
        mut finalizer: Finalizer,
        mut exit: Option<Exit>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let is_first_poll = exit.is_some();
        let mut error = None;
        let polled = context::enter(&mut self.node, || finalizer.poll(&mut exit, &mut error, cx));
        if is_first_poll && error.is_none() && matches!(polled, Ok(Poll::Ready(()))) {
            return Poll::Ready(());
        }
        self.settle(finalizer, is_first_poll, polled, error)
    }

    /// Deals with a finalizer that did anything but succeed at once.
    fn settle(
        &mut self,
        mut finalizer: Finalizer,
        is_first_poll: bool,
        polled: std::thread::Result<Poll<()>>,
        error: Option<anyhow::Error>,
    ) -> Poll<()> {
        let location = finalizer.location();
        if let Some(error) = error {
            self.node().record(&self.node().failure(error, location));
        }
        match polled {
            Ok(Poll::Ready(())) => {}
            Ok(Poll::Pending) => {
                if is_first_poll {
                    self.node().lock().extra_mut().finalizing = Some((location, Instant::now()));
                }
                self.waiting_on = Some(finalizer);
                return Poll::Pending;
            }
            Err(payload) => {
                let again = context::enter(&mut self.node, || finalizer.clear()).err();
                for payload in std::iter::once(payload).chain(again) {
                    self.node().record(&self.node().panic(payload, location));
                }
            }
        }
        if !is_first_poll {
            self.node().lock().extra_mut().finalizing = None;
        }
        Poll::Ready(())
    }

    /// The first poll, after [`Node::start_close_taking`]. The commonest close, of a scope with one
    /// finalizer, ends here.
    #[inline]
    pub(crate) fn poll_first(
        &mut self,
        lone: Option<Finalizer>,
        cx: &mut Context<'_>,
    ) -> Poll<Arc<Node>> {
        if let Some(lone) = lone {
            ready!(self.finalize(lone, Some(Exit(None)), cx));
            if self.node().try_finish(0) {
                return self.done();
            }
        }
        Pin::new(self).poll(cx)
    }

    #[inline]
    fn done(&mut self) -> Poll<Arc<Node>> {
        self.node.take().map_or(Poll::Pending, Poll::Ready)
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
            match this.node().next_step(cx.waker()) {
                Step::Finalize(finalizer, exit) => ready!(this.finalize(finalizer, Some(exit), cx)),
                Step::Descend(child) => {
                    this.node = Some(child);
                    this.levels_down += 1;
                }
                Step::StartAll(round, exit) => this.node().start_all(round, &exit),
                Step::Wait => return Poll::Pending,
                Step::PassTurn => {
                    turns::pass_from_closer(this.id);
                    return Poll::Pending;
                }
                Step::Yield => break,
                Step::LookAgain => {}
                Step::Finish if !this.node().try_finish(0) => {}
                Step::Finish if this.levels_down > 0 => {
                    this.node = this.node().parent.clone();
                    this.levels_down -= 1;
                }
                Step::Finish => return this.done(),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Drop for Closer {
    #[inline]
    fn drop(&mut self) {
        if let Some(node) = self.node.take() {
            self.pass_on(node);
        }
    }
}

impl Closer {
    #[cold]
    fn pass_on(&mut self, node: Arc<Node>) {
        let (levels_down, waiting_on) = (self.levels_down, self.waiting_on.take());
        if !self.is_task {
            return Self { node: Some(node), levels_down, waiting_on, ..*self }.spawn();
        }
        if let Some(finalizer) = waiting_on {
            node.record_skipped(finalizer);
        }
        let upwards = std::iter::successors(Some(&node), |node| node.parent.as_ref());
        upwards.take(levels_down as usize + 1).for_each(Node::abandon);
    }
}

impl Node {
    fn next_step(&self, waker: &Waker) -> Step {
        let mut guard = self.lock();
        let state = &mut *guard;
        if let Some(finalizer) = state.take_lone() {
            return Step::Finalize(finalizer, self.exit_in(state));
        }
        if state.owns_nothing() {
            return Step::Finish;
        }
        let entries = state.entries();
        if entries.awaited == 0 && entries.unvisited == 0 {
            entries.pop_closed();
            if self.has(flag::PARALLEL) && !entries.as_slice().is_empty() {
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
                None => return Step::Finish,
            }
        }
        let mut wakeups = Wakeups::default();
        let stopped = stop_batch_of_fibers(entries, &mut wakeups);
        let step = if entries.unvisited > 0 {
            Step::Yield
        } else if entries.awaited > 0 {
            state.set_driver(waker);
            if stopped == 1 { Step::PassTurn } else { Step::Wait }
        } else {
            Step::LookAgain
        };
        drop(guard);
        wakeups.fire();
        step
    }

    fn stop_child(
        &self,
        mut state: MutexGuard<'_, State>,
        child: Arc<Node>,
        waker: &Waker,
    ) -> Step {
        let mut wakeups = Wakeups::default();
        let exit = if child.kind == Kind::Plain { self.exit_in(&mut state) } else { Exit(None) };
        let Some(is_driver) = child.stop_for_parent(&exit, &mut wakeups) else {
            return Step::LookAgain;
        };
        state.entries().awaited = 1;
        if !is_driver {
            state.set_driver(waker);
        }
        drop(state);
        wakeups.fire();
        if is_driver { Step::Descend(child) } else { Step::Wait }
    }

    /// Called under the parent's lock (invariant 2), which must then count this node as awaited.
    ///
    /// Returns whether the caller became the driver, or `None` if the node is closed already.
    #[inline]
    fn stop_for_parent(&self, parent_exit: &Exit, wakeups: &mut Wakeups) -> Option<bool> {
        let mut state = self.lock();
        if self.has(flag::CLOSED) {
            return None;
        }
        self.set(&mut state, flag::AWAITED, 0);
        if !self.kind.is_shielded() {
            let exit = parent_exit.cause().filter(|_| self.kind == Kind::Plain);
            self.begin_closing(&mut state, exit, wakeups);
        }
        prefetch::children(&state);
        Some(self.take_over(&mut state))
    }

    /// One round of a parallel close: starts every entry, newest first, and awaits them all.
    fn start_all(self: &Arc<Self>, round: Vec<Entry>, exit: &Exit) {
        for entry in round.into_iter().rev() {
            match entry {
                Entry::Finalizer(finalizer) => finalizer.spawn(self, exit.clone()),
                Entry::Child(None) => {}
                Entry::Child(Some(child)) => {
                    let mut wakeups = Wakeups::default();
                    let mut state = self.lock();
                    let Some(is_driver) = child.stop_for_parent(exit, &mut wakeups) else {
                        continue;
                    };
                    state.entries().awaited += 1;
                    drop(state);
                    wakeups.fire();
                    if is_driver {
                        child.close_in_background();
                    }
                }
            }
        }
    }
}

/// Goes on down a run of neighbouring fibers, stops them without waiting, and says how many.
fn stop_batch_of_fibers(entries: &mut Entries, wakeups: &mut Wakeups) -> u32 {
    prefetch::fibers(&entries.as_slice()[..entries.unvisited as usize]);
    let mut stopped = 0;
    while entries.unvisited > 0 && stopped < BATCH as u32 {
        entries.unvisited -= 1;
        match &entries.as_slice()[entries.unvisited as usize] {
            Entry::Child(None) => {}
            Entry::Child(Some(child)) if child.kind == Kind::Fiber || child.has(flag::CLOSED) => {
                stopped += u32::from(child.stop_for_parent(&Exit(None), wakeups).is_some());
            }
            _ => entries.unvisited = 0,
        }
    }
    entries.awaited += stopped;
    stopped
}
