//! What a node owns, in the order in which it was added.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Finalizer, Node};

/// Below this many slots, gaps and spare capacity are not worth reclaiming.
const SMALL: usize = 32;

pub(super) enum Entry {
    Finalizer(Finalizer),
    /// `None` is the gap that a finished child leaves, so that the others keep their slots.
    Child(Option<Arc<Node>>),
}

impl Entry {
    fn is_gap(&self) -> bool {
        matches!(self, Self::Child(None))
    }
}

/// A stack from which children can also leave in the middle. The top is never a gap.
#[derive(Default)]
pub(super) struct Entries {
    slots: Vec<Entry>,
    gaps: u32,
    /// How many of the children the closer is waiting for.
    pub(super) awaited: u32,
}

impl Entries {
    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub(super) fn as_slice(&self) -> &[Entry] {
        &self.slots
    }

    pub(super) fn push_child(&mut self, child: Arc<Node>) {
        child.slot.store(self.slots.len() as u32, Relaxed);
        self.slots.push(Entry::Child(Some(child)));
    }

    pub(super) fn push_finalizer(&mut self, finalizer: Finalizer) {
        self.slots.push(Entry::Finalizer(finalizer));
    }

    /// Takes the top entry if it is a finalizer.
    pub(super) fn pop_finalizer(&mut self) -> Option<Finalizer> {
        let top = self.slots.pop_if(|entry| matches!(entry, Entry::Finalizer(_)))?;
        self.trim();
        match top {
            Entry::Finalizer(finalizer) => Some(finalizer),
            Entry::Child(_) => None,
        }
    }

    /// Takes every finalizer, and a second handle on every child, oldest first.
    pub(super) fn take_round(&mut self) -> Vec<Entry> {
        let mut round = Vec::new();
        for entry in &mut self.slots {
            match entry {
                Entry::Child(None) => {}
                Entry::Child(child) => round.push(Entry::Child(child.clone())),
                Entry::Finalizer(_) => {
                    round.push(std::mem::replace(entry, Entry::Child(None)));
                    self.gaps += 1;
                }
            }
        }
        self.trim();
        round
    }

    pub(super) fn take_all(&mut self) -> Vec<Entry> {
        std::mem::take(self).slots
    }

    /// Returns `None` only if the owner was abandoned, and so has forgotten its children.
    pub(super) fn remove(&mut self, child: &Node) -> Option<Arc<Node>> {
        let Entry::Child(slot) = self.slots.get_mut(child.slot.load(Relaxed) as usize)? else {
            return None;
        };
        let removed = slot.take_if(|held| std::ptr::eq(&**held, child))?;
        self.gaps += 1;
        self.trim();
        let live = self.slots.len() - self.gaps as usize;
        // Children that are awaited are about to leave as well, so moving them would be wasted.
        if self.slots.capacity() > SMALL.max(live * 8) && self.awaited <= 1 {
            self.compact();
        }
        Some(removed)
    }

    fn trim(&mut self) {
        while self.slots.pop_if(|entry| entry.is_gap()).is_some() {
            self.gaps -= 1;
        }
    }

    #[cold]
    fn compact(&mut self) {
        self.slots.retain(|entry| !entry.is_gap());
        self.slots.shrink_to(SMALL.max(self.slots.len() * 2));
        self.gaps = 0;
        for (slot, entry) in self.slots.iter().enumerate() {
            if let Entry::Child(Some(child)) = entry {
                child.slot.store(slot as u32, Relaxed);
            }
        }
    }
}
