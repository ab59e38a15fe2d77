//! Any number of branches of one type, polled in the order in which they are woken.
//!
//! `FuturesUnordered` goes on polling when the task's budget is spent, which lets a busy branch
//! starve the rest, and does not show a branch whose body has ended. This also reuses its slots.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Arc, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use tokio::task::coop::has_budget_remaining;

use super::DecidedBy;
use crate::tree::rt::{AtomicBool, Mutex, MutexGuard};
use crate::{Cause, Scope, Scoped};

pub(super) struct Branches<F, Fut, T> {
    slots: Vec<Slot<F, Fut, T>>,
    free: Vec<usize>,
    /// The slots whose turn has come.
    due: VecDeque<usize>,
    woken: Arc<Woken>,
    decided_by: DecidedBy,
    is_decided: bool,
    started: usize,
}

struct Slot<F, Fut, T> {
    branch: Pin<Box<Option<Scoped<F, Fut, T>>>>,
    /// How many branches were started before this one.
    number: usize,
    signal: Arc<Signal>,
    waker: Waker,
}

/// The slots that have been woken since the last look, and the task to tell of the next.
#[derive(Default)]
struct Woken(Mutex<(VecDeque<usize>, Option<Waker>)>);

impl Woken {
    fn lock(&self) -> MutexGuard<'_, (VecDeque<usize>, Option<Waker>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Signal {
    slot: usize,
    is_queued: AtomicBool,
    woken: Arc<Woken>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // Pairs with the swap before each poll, which then sees what the waker has done.
        if self.is_queued.swap(true, AcqRel) {
            return;
        }
        let mut woken = self.woken.lock();
        woken.0.push_back(self.slot);
        let task = woken.1.take();
        drop(woken);
        task.into_iter().for_each(Waker::wake);
    }
}

impl<F, Fut, T> Branches<F, Fut, T>
where
    F: FnOnce(Scope) -> Fut,
    Fut: Future<Output = anyhow::Result<T>>,
{
    pub(super) fn new(decided_by: DecidedBy) -> Self {
        let (slots, free, due, woken) = Default::default();
        Self { slots, free, due, woken, decided_by, is_decided: false, started: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Whether only the cleanup of the deciding branch is left, so that no other may start.
    pub(super) fn is_decided(&self) -> bool {
        self.is_decided
    }

    pub(super) fn push(&mut self, branch: Scoped<F, Fut, T>) {
        let index = self.free.pop().unwrap_or_else(|| self.add_slot());
        let slot = &mut self.slots[index];
        slot.branch.set(Some(branch));
        slot.number = self.started;
        self.started += 1;
        self.due.push_back(index);
    }

    fn add_slot(&mut self) -> usize {
        let (slot, woken) = (self.slots.len(), self.woken.clone());
        let signal = Arc::new(Signal { slot, is_queued: AtomicBool::new(false), woken });
        let waker = Waker::from(signal.clone());
        self.slots.push(Slot { branch: Box::pin(None), number: 0, signal, waker });
        slot
    }

    /// The next branch to end, with its number, or `None` if there is none.
    pub(super) async fn next(&mut self) -> Option<(usize, Result<T, Cause>)> {
        std::future::poll_fn(|cx| self.poll_next(cx)).await
    }

    pub(super) fn poll_next(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<(usize, Result<T, Cause>)>> {
        if self.len() == 0 {
            return Poll::Ready(None);
        }
        let mut is_registered = false;
        let had_budget = has_budget_remaining();
        loop {
            let Some(index) = self.due.pop_front() else {
                if std::mem::replace(&mut is_registered, true) {
                    return Poll::Pending;
                }
                self.take_woken(cx.waker());
                continue;
            };
            if let Some(ended) = self.poll_slot(index) {
                return Poll::Ready(Some(ended));
            }
            if had_budget && !has_budget_remaining() {
                // Rule 5: the branches that are still due get the task's next budget.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
    }

    fn take_woken(&mut self, task: &Waker) {
        let task = task.clone();
        let mut woken = self.woken.lock();
        std::mem::swap(&mut woken.0, &mut self.due);
        let _replaced = woken.1.replace(task);
        drop(woken);
    }

    fn poll_slot(&mut self, index: usize) -> Option<(usize, Result<T, Cause>)> {
        let slot = &mut self.slots[index];
        if slot.signal.is_queued.load(Relaxed) {
            slot.signal.is_queued.swap(false, AcqRel);
        }
        let mut branch = slot.branch.as_mut().as_pin_mut()?;
        if let Poll::Ready(result) = branch.as_mut().poll(&mut Context::from_waker(&slot.waker)) {
            slot.branch.set(None);
            self.free.push(index);
            return Some((slot.number, result));
        }
        if !self.is_decided && self.decided_by.is_met_by(&branch) {
            self.is_decided = true;
            self.free = (0..self.slots.len()).filter(|&other| other != index).collect();
            self.free.iter().rev().for_each(|&other| self.slots[other].branch.set(None));
        }
        None
    }
}
