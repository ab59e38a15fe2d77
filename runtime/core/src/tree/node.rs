//! A node's data, and how it joins the tree.

use std::panic::Location;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::birth::Birth;
use super::rt::{AtomicU8, AtomicU16, AtomicU32, Mutex, MutexGuard};
use super::state::State;
use crate::{Cause, Name, ScopeOptions};

pub(crate) mod flag {
    pub(crate) const CLOSING: u16 = 1 << 0;
    pub(crate) const CLOSED: u16 = 1 << 1;
    /// Somebody runs the close, or will when the body ends (invariant 5).
    pub(crate) const DRIVEN: u16 = 1 << 2;
    /// The body has not been dropped yet.
    pub(crate) const BODY: u16 = 1 << 3;
    /// The body was dropped before it finished.
    pub(crate) const INTERRUPTED: u16 = 1 << 4;
    /// The parent's closer is waiting for this node to leave.
    pub(crate) const AWAITED: u16 = 1 << 5;
    /// The waker of the body's own task is stored. It never changes, so once is enough.
    pub(crate) const PARKED: u16 = 1 << 6;
    /// The node has had entries. While this is clear, finishing is worth trying at once.
    pub(crate) const USED: u16 = 1 << 7;
    /// The node closed with something in `Extra::outcome`.
    pub(crate) const FAILED: u16 = 1 << 8;
    /// The parent holds this node's failures until a joiner or closer takes them back.
    pub(crate) const CLAIMABLE: u16 = 1 << 9;
    /// A failure below this node is why it is closing.
    pub(crate) const TRIPPED: u16 = 1 << 10;
    pub(crate) const TRACED: u16 = 1 << 11;
    pub(crate) const PARALLEL: u16 = 1 << 12;
    pub(crate) const FAIL_FAST: u16 = 1 << 13;
    /// A handle exists, and will remove the node from its parent if need be (invariant 1).
    pub(crate) const HELD: u16 = 1 << 14;
    /// The node keeps a closed child for reuse (invariant 7).
    pub(crate) const SPARE: u16 = 1 << 15;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// No body: it lives until it is closed.
    Plain,
    /// A body that its caller polls.
    Inline,
    /// A body on a task of its own.
    Fiber,
    /// A fiber that is waited for and never interrupted.
    Region,
    /// A region that runs a finalizer outside a closer.
    Finalizer,
}

impl Kind {
    pub(crate) fn is_shielded(self) -> bool {
        matches!(self, Self::Region | Self::Finalizer)
    }

    /// The other kinds end on a task of their own, and their handles usually outlast them.
    #[inline]
    fn is_reused(self) -> bool {
        matches!(self, Self::Plain | Self::Inline)
    }
}

/// Who is placed to hear of a node's failure. It decides logging, never whether a failure is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Observer {
    Nobody,
    /// A `Fiber` handle exists, but is not being joined.
    Holding,
    Waiting,
}

/// Whether a parent that is closing, but not yet closed, takes a new child.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admission {
    WhileOpen,
    UntilClosed,
}

/// What a node is made from.
#[derive(Debug)]
pub(crate) struct Origin {
    pub(crate) name: Name,
    pub(crate) kind: Kind,
    pub(crate) options: ScopeOptions,
    pub(crate) location: &'static Location<'static>,
}

impl Origin {
    #[inline]
    #[track_caller]
    pub(crate) fn here(name: impl Into<Name>, kind: Kind) -> Self {
        Self::at(name, kind, Location::caller())
    }

    #[inline]
    pub(crate) fn at(
        name: impl Into<Name>,
        kind: Kind,
        location: &'static Location<'static>,
    ) -> Self {
        Self { name: name.into(), kind, options: ScopeOptions::new(), location }
    }

    #[inline]
    pub(crate) fn with(self, options: ScopeOptions) -> Self {
        Self { options, ..self }
    }

    /// The flags and the observer that the node starts with.
    #[inline]
    fn start(&self) -> (u16, Observer) {
        let with_body = flag::BODY | flag::DRIVEN;
        let (flags, observer) = match self.kind {
            Kind::Plain => (0, Observer::Nobody),
            Kind::Inline => (with_body, Observer::Waiting),
            Kind::Fiber => (with_body | flag::HELD, Observer::Holding),
            Kind::Region => (with_body | flag::HELD, Observer::Waiting),
            Kind::Finalizer => (with_body, Observer::Nobody),
        };
        (flags | self.options.flags, observer)
    }
}

pub(crate) struct Node {
    pub(crate) name: Name,
    pub(crate) kind: Kind,
    pub(crate) parent: Option<Arc<Node>>,
    pub(crate) location: &'static Location<'static>,
    pub(super) born: Birth,
    /// The index in the parent's entries; guarded by the parent's lock.
    pub(super) slot: AtomicU32,
    flags: AtomicU16,
    observer: AtomicU8,
    state: Mutex<State>,
}

#[inline]
fn may_trace() -> bool {
    tracing::level_enabled!(tracing::Level::INFO)
}

impl Node {
    #[inline(always)]
    fn new(parent: Option<&Arc<Node>>, origin: Origin) -> Arc<Self> {
        let (flags, observer) = origin.start();
        let Origin { name, kind, location, .. } = origin;
        let (parent, born) = (parent.cloned(), Birth::now());
        let node = Arc::new(Self {
            name,
            kind,
            parent,
            location,
            born,
            slot: AtomicU32::new(0),
            flags: AtomicU16::new(flags),
            observer: AtomicU8::new(observer as u8),
            state: Mutex::new(State::new()),
        });
        if may_trace() {
            node.start_span();
        }
        node
    }

    #[inline(never)]
    fn start_span(&self) {
        let name = self.name.as_str();
        let span = match self.parent.as_ref().and_then(|parent| parent.span()) {
            Some(parent) => {
                tracing::info_span!(target: "scopetree", parent: &parent, "scope", name)
            }
            None => tracing::info_span!(target: "scopetree", "scope", name),
        };
        if !span.is_disabled() {
            let mut state = self.lock();
            state.extra_mut().span = Some(span);
            self.set(&mut state, flag::TRACED, 0);
        }
    }

    pub(crate) fn root(origin: Origin) -> Arc<Self> {
        let node = Self::new(None, origin);
        node.lock().extra_mut().runtime = Handle::try_current().ok();
        node
    }

    /// Adds a child. If it is refused, the error is a node that was born closed.
    #[inline(always)]
    pub(crate) fn open(
        self: &Arc<Self>,
        origin: Origin,
        admission: Admission,
    ) -> Result<Arc<Self>, Arc<Self>> {
        if origin.kind.is_reused()
            && self.has(flag::SPARE)
            && !may_trace()
            && let Some(child) = self.reuse_spare(&origin)
        {
            return Ok(child);
        }
        self.adopt(Self::new(Some(self), origin), admission)
    }

    /// Makes the spare into a new child, unless somebody can still see it (invariant 7).
    #[inline]
    fn reuse_spare(&self, origin: &Origin) -> Option<Arc<Self>> {
        let born = Birth::now();
        // Declared first, so that a spare which is no use is dropped after the lock (invariant 4).
        let mut child;
        let mut state = self.lock();
        child = self.take_spare(&mut state)?;
        let node = Arc::get_mut(&mut child)?;
        if self.has(flag::CLOSING) || !node.state.get_mut().is_ok_and(|state| state.is_blank()) {
            return None;
        }
        let (flags, observer) = origin.start();
        node.name = origin.name.clone();
        node.kind = origin.kind;
        node.location = origin.location;
        node.born = born;
        node.flags = AtomicU16::new(flags);
        node.observer = AtomicU8::new(observer as u8);
        state.entries().push_child(child.clone());
        Some(child)
    }

    /// Keeps a child that has just left, if it is worth reusing (invariant 7).
    #[inline]
    pub(super) fn keep_spare(&self, state: &mut State, child: Arc<Self>) {
        if child.kind.is_reused() && !self.has(flag::SPARE | flag::CLOSING) {
            self.set(state, flag::SPARE, 0);
            *state.spare() = Some(child);
        }
    }

    #[inline]
    pub(super) fn take_spare(&self, state: &mut State) -> Option<Arc<Self>> {
        if !self.has(flag::SPARE) {
            return None;
        }
        self.set(state, 0, flag::SPARE);
        state.spare().take()
    }

    fn adopt(&self, child: Arc<Self>, admission: Admission) -> Result<Arc<Self>, Arc<Self>> {
        let refusing = match admission {
            Admission::WhileOpen => flag::CLOSING,
            Admission::UntilClosed => flag::CLOSED,
        };
        let mut state = self.lock();
        if self.has(refusing) {
            drop(state);
            child.close_at_birth(self.exit().0);
            return Err(child);
        }
        self.set(&mut state, flag::USED, 0);
        state.entries().push_child(child.clone());
        Ok(child)
    }

    #[cold]
    fn close_at_birth(&self, exit: Option<Cause>) {
        let mut state = self.lock();
        self.set(&mut state, flag::CLOSING | flag::CLOSED | flag::DRIVEN, flag::BODY | flag::HELD);
        let extra = state.extra_mut();
        extra.exit = exit;
        let span = extra.span.take();
        drop(state);
        drop(span);
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        // Invariant 4: nothing that can panic halfway through a change runs under the lock.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Pairs with the release in `set`, so whoever sees `CLOSED` also sees what the cleanup did.
    #[inline]
    pub(crate) fn flags(&self) -> u16 {
        self.flags.load(Acquire)
    }

    #[inline]
    pub(crate) fn has(&self, any_of: u16) -> bool {
        self.flags() & any_of != 0
    }

    /// Takes the state as proof that the lock is held (invariant 3).
    #[inline]
    pub(super) fn set(&self, _locked: &mut State, set: u16, clear: u16) {
        self.flags.store((self.flags.load(Relaxed) | set) & !clear, Release);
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

    #[cfg(not(scopetree_loom))]
    pub(super) fn home_runtime(&self) -> Option<Handle> {
        self.lineage().last()?.lock().extra()?.runtime.clone()
    }

    pub(crate) fn span(&self) -> Option<Span> {
        self.has(flag::TRACED).then(|| self.lock().extra()?.span.clone()).flatten()
    }

    pub(crate) fn token(&self) -> CancellationToken {
        let mut state = self.lock();
        if self.has(flag::CLOSING) {
            let fired = CancellationToken::new();
            fired.cancel();
            return fired;
        }
        // A child token, so that one holder cannot fire the tokens of the others.
        state.extra_mut().token.get_or_insert_default().child_token()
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
    /// tokio aligns tasks to 128 bytes, and glibc leaves room for 104 between two. A larger node
    /// takes half as much memory again for each small fiber.
    #[test]
    fn a_node_fits_between_two_tasks() {
        let reference_counts = 2 * size_of::<usize>();
        assert!(reference_counts + size_of::<super::Node>() <= 104);
    }
}
