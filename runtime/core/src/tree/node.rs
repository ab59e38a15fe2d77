//! A node's data.

use std::panic::Location;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};

use tokio_util::sync::CancellationToken;

use super::moment::{Moment, OnceMoment};
use super::rt::{AtomicU8, AtomicU32, Mutex, MutexGuard};
use super::state::State;
use super::{Kind, Origin, inherited};
use crate::Name;

/// What is true of a node now.
pub(crate) mod flag {
    pub(crate) const CLOSING: u32 = 1 << 0;
    pub(crate) const CLOSED: u32 = 1 << 1;
    /// Somebody runs the close, or will when the body ends (invariant 5).
    pub(crate) const DRIVEN: u32 = 1 << 2;
    /// The body has not been dropped yet.
    pub(crate) const BODY: u32 = 1 << 3;
    /// The body was dropped before it finished.
    pub(crate) const INTERRUPTED: u32 = 1 << 4;
    /// The parent's closer is waiting for this node to leave.
    pub(crate) const AWAITED: u32 = 1 << 5;
    /// The waker of the body's own task is stored. It never changes, so once is enough.
    pub(crate) const PARKED: u32 = 1 << 6;
    /// The node has had entries. While this is clear, finishing is worth trying at once.
    pub(crate) const USED: u32 = 1 << 7;
    /// The node's result is sure to be a failure, though its cleanup may still be running.
    pub(crate) const FAILED: u32 = 1 << 8;
    /// This node or one below it may hold a failure that no caller is about to receive (rule 8).
    pub(crate) const FAILURE_BELOW: u32 = 1 << 9;
    /// A failure below this node is why it is closing.
    pub(crate) const TRIPPED: u32 = 1 << 10;
    /// A handle exists, and will remove the node from its parent if need be (invariant 1).
    pub(crate) const HELD: u32 = 1 << 11;
    /// The node is not in its parent's entries yet (invariant 7).
    pub(crate) const UNLINKED: u32 = 1 << 12;
    /// The node refuses new work, and will close when the old has ended.
    pub(crate) const DRAINING: u32 = 1 << 13;
    /// A request to close only sets `STOPPING`.
    pub(crate) const GRACEFUL: u32 = 1 << 14;
    pub(crate) const STOPPING: u32 = 1 << 15;
    /// A fiber whose failure is returned to a waiting caller, as an inline body's is.
    pub(crate) const RETURNS: u32 = 1 << 16;
    /// The node has a span.
    pub(crate) const TRACED: u32 = 1 << 17;
    /// The node holds values for its descendants.
    pub(crate) const PROVIDES: u32 = 1 << 18;
    /// The node was made where no runtime was known, and takes the first in which it is used.
    pub(crate) const HOMELESS: u32 = 1 << 19;
    /// The node has a failure that its closer must announce before it waits (rule 6).
    pub(crate) const UNANNOUNCED: u32 = 1 << 20;
}

/// Who is placed to hear of a node's failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Observer {
    Nobody,
    /// A `Fiber` handle exists, but is not being joined.
    Holding,
    Waiting,
}

pub(crate) struct Node {
    pub(crate) name: Name,
    pub(crate) kind: Kind,
    pub(crate) parent: Option<Arc<Node>>,
    pub(crate) location: &'static Location<'static>,
    role: u16,
    /// The index in the parent's entries; guarded by the parent's lock.
    pub(super) slot: AtomicU32,
    flags: AtomicU32,
    observer: AtomicU8,
    /// When a timeout stops the body. It is set before the body starts.
    pub(super) deadline: OnceMoment,
    state: Mutex<State>,
}

impl Node {
    /// Makes a node that is in nobody's entries.
    #[inline]
    pub(super) fn new(parent: Option<Arc<Node>>, origin: Origin) -> Arc<Self> {
        let (mut flags, observer) = origin.start();
        let mut state = State::default();
        if flags & flag::UNLINKED == 0 {
            state.born = Some(Moment::now());
            state.span = inherited::span_for(&origin);
            if state.span.is_some() {
                flags |= flag::TRACED;
            }
            if origin.kind == Kind::Plain || parent.is_none() {
                flags |= state.make_home(parent.as_deref());
            }
        }
        Arc::new(Self {
            role: origin.role_under(parent.as_ref().map_or(0, |parent| parent.role)),
            name: origin.name,
            kind: origin.kind,
            parent,
            location: origin.location,
            slot: AtomicU32::new(0),
            flags: AtomicU32::new(flags),
            observer: AtomicU8::new(observer as u8),
            deadline: OnceMoment::default(),
            state: Mutex::new(state),
        })
    }

    pub(crate) fn root(origin: Origin) -> Arc<Self> {
        Self::new(None, origin)
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        // Invariant 4: nothing that can panic halfway through a change runs under the lock.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the node can be dropped with no close: nobody has seen it, or can (invariant 7).
    #[inline]
    pub(super) fn is_unseen(self: &mut Arc<Self>) -> bool {
        self.has(flag::UNLINKED)
            && Arc::strong_count(self) == 1
            && Arc::get_mut(self).is_some_and(|node| {
                node.has(flag::UNLINKED) && node.state.get_mut().is_ok_and(|state| state.is_bare())
            })
    }

    /// Pairs with the release in `set`, so whoever sees `CLOSED` also sees what the cleanup did.
    #[inline]
    pub(crate) fn flags(&self) -> u32 {
        self.flags.load(Acquire)
    }

    #[inline]
    pub(crate) fn has(&self, any_of: u32) -> bool {
        self.flags() & any_of != 0
    }

    #[inline]
    pub(crate) fn has_role(&self, any_of: u16) -> bool {
        self.role & any_of != 0
    }

    /// Takes the state as proof that the lock is held (invariant 3).
    #[inline]
    pub(super) fn set(&self, _locked: &mut State, set: u32, clear: u32) {
        self.flags.store((self.flags.load(Relaxed) | set) & !clear, Release);
    }

    /// For flags that nobody waits for.
    pub(crate) fn change(&self, set: u32, clear: u32) {
        self.set(&mut self.lock(), set, clear);
    }

    #[inline]
    pub(crate) fn is_observed_by(&self, observer: Observer) -> bool {
        self.observer.load(Relaxed) == observer as u8
    }

    #[inline]
    pub(crate) fn set_observer(&self, observer: Observer) {
        self.observer.store(observer as u8, Relaxed);
    }

    /// This node, then each ancestor up to the root.
    pub(crate) fn lineage(&self) -> impl Iterator<Item = &Node> {
        std::iter::successors(Some(self), |node| node.parent.as_deref())
    }

    pub(crate) fn token(&self) -> CancellationToken {
        let mut state = self.lock();
        if self.has(flag::CLOSING) {
            let fired = CancellationToken::new();
            fired.cancel();
            return fired;
        }
        state.new_token()
    }
}

impl Drop for Node {
    /// Frees a chain of ancestors in a loop, since recursion would overflow on a deep tree.
    #[inline]
    fn drop(&mut self) {
        let mut next = self.parent.take();
        while let Some(node) = next {
            let Some(mut ancestor) = Arc::into_inner(node) else { break };
            next = ancestor.parent.take();
        }
    }
}

#[cfg(all(test, target_os = "linux", not(scopetree_loom)))]
mod tests {
    /// glibc keeps freed blocks up to this size on lists that are much quicker to use.
    #[test]
    fn a_node_is_a_small_allocation() {
        let reference_counts = 2 * size_of::<usize>();
        assert!(reference_counts + size_of::<super::Node>() <= 120);
    }
}
