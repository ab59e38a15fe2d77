//! Waiting for a node to get a flag, and waking those who do.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use smallvec::SmallVec;

use super::Node;
use super::state::Tokens;
use crate::{Cause, Reason};

/// The wakers of a node's observers. A slot belongs to one `Wait` until that is dropped.
#[derive(Default)]
pub(super) struct Waiters {
    slots: Vec<Option<Waker>>,
    free: Vec<usize>,
}

impl Waiters {
    fn reserve(&mut self) -> usize {
        self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        })
    }

    pub(super) fn wake_all(&mut self, effects: &mut Effects) {
        self.slots.iter_mut().for_each(|slot| effects.wake(slot.take()));
    }
}

/// Fibers are woken this many at a time, so that they run while they are still in the cache, fit in
/// a worker's local queue, and need no allocation.
pub(super) const BATCH: usize = 64;

/// What is decided under a lock, and must be done after it is released (invariant 4).
#[derive(Default)]
pub(super) struct Effects {
    wakers: SmallVec<[Waker; BATCH]>,
    pub(super) tokens: SmallVec<[Tokens; 1]>,
    /// Failures for which there is no room, and which must be logged instead (rule 6).
    pub(super) omitted: Vec<Reason>,
    /// Their errors' destructors are user code.
    pub(super) discarded: Vec<Cause>,
}

impl Effects {
    #[inline]
    pub(super) fn wake(&mut self, waker: Option<Waker>) {
        if let Some(waker) = waker {
            self.wakers.push(waker);
        }
    }

    #[inline]
    pub(super) fn run(&mut self) {
        self.omitted.iter().for_each(Reason::log_omitted);
        self.tokens.clear();
        self.wakers.drain(..).for_each(Waker::wake);
    }
}

/// Resolves once the node has a flag. It only observes.
pub(crate) struct Wait {
    pub(crate) node: Arc<Node>,
    flag: u32,
    slot: Option<usize>,
}

impl Wait {
    pub(crate) fn new(node: Arc<Node>, flag: u32) -> Self {
        Self { node, flag, slot: None }
    }
}

impl Future for Wait {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { node, flag, slot } = self.get_mut();
        if node.has(*flag) {
            return Poll::Ready(());
        }
        let waker = cx.waker().clone();
        let mut state = node.lock();
        if node.has(*flag) {
            return Poll::Ready(());
        }
        let waiters = &mut state.extra_mut().waiters;
        let slot = *slot.get_or_insert_with(|| waiters.reserve());
        let _replaced = waiters.slots[slot].replace(waker);
        drop(state);
        Poll::Pending
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            let mut state = self.node.lock();
            let waiters = &mut state.extra_mut().waiters;
            let _waker = waiters.slots[slot].take();
            waiters.free.push(slot);
            drop(state);
        }
    }
}
