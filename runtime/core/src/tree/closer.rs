//! Running a close: a loop that walks down and up the tree, with no recursion and no stack.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tokio::time::Instant;

use super::entries::Entry;
use super::node::State;
use super::waiters::Wakeups;
use super::{Finalizer, Kind, Node, context, flag, rt};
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
}

enum Step {
    Finalize(Finalizer, Exit),
    Descend(Arc<Node>),
    StartAll(Vec<Entry>, Exit),
    Wait,
    Finish,
}

impl Closer {
    #[inline]
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self { node: Some(node), levels_down: 0, waiting_on: None, is_task: false }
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
        let is_first_poll = exit.is_some();
        let mut result = Ok(());
        let polled = context::enter(&mut self.node, || {
            result = ready!(finalizer.poll(&mut exit, cx));
            finalizer.clear();
            Poll::Ready(())
        });
        if let Err(error) = result {
            self.node().record(&self.node().failure(error, finalizer.location()));
        }
        match polled {
            Ok(Poll::Ready(())) => {}
            Ok(Poll::Pending) => {
                if is_first_poll {
                    let finalizing = Some((finalizer.location(), Instant::now()));
                    self.node().lock().extra().finalizing = finalizing;
                }
                self.waiting_on = Some(finalizer);
                return Poll::Pending;
            }
            Err(payload) => {
                let again = context::enter(&mut self.node, || finalizer.clear()).err();
                for payload in std::iter::once(payload).chain(again) {
                    self.node().record(&self.node().panic(payload, finalizer.location()));
                }
            }
        }
        if !is_first_poll {
            self.node().lock().extra().finalizing = None;
        }
        Poll::Ready(())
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
            return Self { node: Some(node), levels_down, waiting_on, is_task: false }.spawn();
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
        if state.entries.is_empty() {
            return Step::Finish;
        }
        if state.entries.awaited > 0 {
            state.set_driver(waker);
            return Step::Wait;
        }
        if self.has(flag::PARALLEL) {
            return Step::StartAll(state.entries.take_round(), self.exit_in(state));
        }
        if let Some(finalizer) = state.entries.pop_finalizer() {
            return Step::Finalize(finalizer, self.exit_in(state));
        }
        let mut wakeups = Wakeups::default();
        let step = self.stop_top_children(state, &mut wakeups).map_or(Step::Wait, Step::Descend);
        if matches!(step, Step::Wait) {
            state.set_driver(waker);
        }
        drop(guard);
        wakeups.fire();
        step
    }

    /// Stops the top child, with its neighbours if they are fibers. Returns it if it has no driver.
    fn stop_top_children(&self, state: &mut State, wakeups: &mut Wakeups) -> Option<Arc<Node>> {
        let Some(Entry::Child(Some(top))) = state.entries.as_slice().last() else { return None };
        if top.kind != Kind::Fiber {
            let top = top.clone();
            let exit = if top.kind == Kind::Plain { self.exit_in(state) } else { Exit(None) };
            state.entries.awaited = 1;
            return top.stop_for_parent(&exit, wakeups).then_some(top);
        }
        let mut awaited = 0;
        for entry in state.entries.as_slice().iter().rev() {
            match entry {
                Entry::Child(None) => {}
                Entry::Child(Some(fiber)) if fiber.kind == Kind::Fiber => {
                    fiber.stop_for_parent(&Exit(None), wakeups);
                    awaited += 1;
                }
                _ => break,
            }
        }
        state.entries.awaited = awaited;
        None
    }

    /// Called under the parent's lock (invariant 2). Returns whether the caller became the driver.
    #[inline]
    fn stop_for_parent(&self, parent_exit: &Exit, wakeups: &mut Wakeups) -> bool {
        let mut state = self.lock();
        self.set(&mut state, flag::AWAITED, 0);
        if !self.kind.is_shielded() {
            let exit = parent_exit.cause().filter(|_| self.kind == Kind::Plain);
            self.begin_closing(&mut state, exit, wakeups);
        }
        self.take_over(&mut state)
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
                    if child.has(flag::CLOSED) {
                        continue;
                    }
                    state.entries.awaited += 1;
                    let is_driver = child.stop_for_parent(exit, &mut wakeups);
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
