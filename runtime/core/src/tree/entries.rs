//! What a node owns, in the order in which it was added.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::{Finalizer, Node, flag};

/// Most nodes that own anything own no more than this.
const INLINE: usize = 3;

/// Below this many slots, gaps and spare capacity are not worth reclaiming.
const SMALL: usize = 32;

pub(super) enum Entry {
    Finalizer(Finalizer),
    /// `None` is the gap that a finished child leaves, so that the others keep their slots.
    Child(Option<Arc<Node>>),
}

impl Entry {
    #[inline]
    pub(super) fn child(&self) -> Option<&Arc<Node>> {
        match self {
            Self::Child(child) => child.as_ref(),
            Self::Finalizer(_) => None,
        }
    }

    #[inline]
    fn is_gap(&self) -> bool {
        matches!(self, Self::Child(None))
    }

    fn is_live(&self) -> bool {
        match self {
            Self::Finalizer(_) => true,
            Self::Child(child) => child.as_ref().is_some_and(|child| !child.has(flag::CLOSED)),
        }
    }
}

/// A stack from which children can also leave in the middle. The top is never a gap.
#[derive(Default)]
pub(super) struct Entries {
    slots: SmallVec<[Entry; INLINE]>,
    gaps: u32,
    /// How many of the children the closer is waiting for.
    pub(super) awaited: u32,
    /// While a run of fibers is being stopped, how many slots lie below the last batch.
    pub(super) unvisited: u32,
}

impl Entries {
    pub(super) fn as_slice(&self) -> &[Entry] {
        &self.slots
    }

    #[inline]
    pub(super) fn push_child(&mut self, child: Arc<Node>) {
        child.slot.store(self.slots.len() as u32, Relaxed);
        self.slots.push(Entry::Child(Some(child)));
    }

    #[inline]
    pub(super) fn push_finalizer(&mut self, finalizer: Finalizer) {
        self.slots.push(Entry::Finalizer(finalizer));
    }

    pub(super) fn take_all(&mut self) -> Vec<Entry> {
        mem::take(self).slots.into_vec()
    }

    /// Takes the top entry if it is a finalizer.
    #[inline]
    pub(super) fn pop_finalizer(&mut self) -> Option<Finalizer> {
        let top = self.pop_if(|entry| matches!(entry, Entry::Finalizer(_)))?;
        match top {
            Entry::Finalizer(finalizer) => Some(finalizer),
            Entry::Child(_) => None,
        }
    }

    /// Removes from the top the children that have closed and not yet left (invariant 1).
    pub(super) fn pop_closed(&mut self) {
        while self.pop_if(|entry| !entry.is_live()).is_some() {}
    }

    #[inline]
    fn pop_if(&mut self, is_wanted: impl FnOnce(&Entry) -> bool) -> Option<Entry> {
        self.slots.last().filter(|top| is_wanted(top))?;
        let top = self.slots.pop();
        self.trim();
        top
    }

    /// Takes every finalizer, and a second handle on every child, oldest first.
    pub(super) fn take_round(&mut self) -> Vec<Entry> {
        let mut round = Vec::new();
        for entry in &mut self.slots {
            match entry {
                Entry::Child(None) => {}
                Entry::Child(child) => round.push(Entry::Child(child.clone())),
                Entry::Finalizer(_) => {
                    round.push(mem::replace(entry, Entry::Child(None)));
                    self.gaps += 1;
                }
            }
        }
        self.trim();
        round
    }

    /// Returns `None` if the child is not here any more.
    #[inline]
    pub(super) fn remove(&mut self, child: &Node) -> Option<Arc<Node>> {
        let index = child.slot.load(Relaxed) as usize;
        let is_top = index + 1 == self.slots.len();
        let Entry::Child(slot) = self.slots.get_mut(index)? else { return None };
        let removed = slot.take_if(|held| std::ptr::eq(&**held, child))?;
        if is_top {
            self.slots.pop();
        } else {
            self.gaps += 1;
        }
        self.trim();
        let live = self.slots.len() - self.gaps as usize;
        // While a close stops children, the others are about to leave too, so moving them is wasted.
        let is_stopping = child.has(flag::AWAITED) || self.unvisited > 0;
        if self.slots.capacity() > SMALL.max(live * 8) && !is_stopping {
            self.compact();
        }
        Some(removed)
    }

    #[inline]
    fn trim(&mut self) {
        while self.slots.last().is_some_and(Entry::is_gap) {
            self.slots.pop();
            self.gaps -= 1;
        }
        self.unvisited = self.unvisited.min(self.slots.len() as u32);
    }

    #[cold]
    fn compact(&mut self) {
        self.slots.retain(|entry| !entry.is_gap());
        self.slots.grow(SMALL.max(self.slots.len() * 2));
        self.gaps = 0;
        for (slot, entry) in self.slots.iter().enumerate() {
            if let Entry::Child(Some(child)) = entry {
                child.slot.store(slot as u32, Relaxed);
            }
        }
    }
}
