//! What a node keeps under its lock, laid out so that a parked fiber pays only for what it uses.

use std::panic::Location;
use std::sync::Arc;
use std::task::Waker;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::Node;
use super::entries::{Entries, Entry};
use super::failures::{Failures, Ticket};
use super::inherited::Values;
use super::moment::Moment;
use super::rt::Runtime;
use super::waiters::{Effects, Waiters};
use crate::Cause;

#[derive(Default)]
pub(super) struct State {
    /// Wakes the driver: to interrupt the body, or because the awaited children have left.
    pub(super) driver: Option<Waker>,
    /// When the node was linked.
    pub(super) born: Option<Moment>,
    pub(super) span: Option<Arc<Span>>,
    owned: Option<Box<Owned>>,
}

/// What a node needs only if it owns something.
#[derive(Default)]
pub(super) struct Owned {
    entries: Entries,
    /// Where the node's cleanup runs, if it has no body or no parent.
    pub(super) home: Option<Runtime>,
    /// The first token that was asked for, and the parent of all later ones. Each holder has its
    /// own, so that none can fire the others'.
    tokens: [Option<CancellationToken>; 2],
    extra: Option<Box<Extra>>,
}

/// What a node needs only if it fails, is observed or provides values.
#[derive(Default)]
pub(super) struct Extra {
    /// What finalizers see, unless that is success or an interruption that nobody has looked at.
    pub(super) exit: Option<Cause>,
    /// The body's failure; once the node is closed, everything that went wrong.
    pub(super) outcome: Option<Cause>,
    /// Takes this node's failure back from its parent.
    pub(super) ticket: Option<Ticket>,
    pub(super) failures: Failures,
    pub(super) waiters: Waiters,
    pub(super) values: Values,
    /// The finalizer that the closer is waiting on, and since when.
    pub(super) finalizing: Option<(&'static Location<'static>, Instant)>,
}

impl State {
    #[inline]
    pub(super) fn set_driver(&mut self, waker: &Waker) {
        match &mut self.driver {
            Some(stored) => stored.clone_from(waker),
            empty => *empty = Some(waker.clone()),
        }
    }

    #[inline]
    pub(super) fn is_bare(&self) -> bool {
        self.owned.is_none()
    }

    #[inline]
    pub(super) fn owned(&self) -> Option<&Owned> {
        self.owned.as_deref()
    }

    /// Allocates it if need be.
    #[inline]
    pub(super) fn owned_mut(&mut self) -> &mut Owned {
        self.owned.get_or_insert_default()
    }

    #[inline]
    pub(super) fn extra(&self) -> Option<&Extra> {
        self.owned()?.extra.as_deref()
    }

    /// Allocates it if need be.
    pub(super) fn extra_mut(&mut self) -> &mut Extra {
        self.owned_mut().extra.get_or_insert_default()
    }

    /// Allocates them if need be.
    #[inline]
    pub(super) fn entries(&mut self) -> &mut Entries {
        &mut self.owned_mut().entries
    }

    /// Oldest first.
    #[inline]
    pub(super) fn entries_so_far(&self) -> &[Entry] {
        self.owned().map_or(&[], |owned| owned.entries.as_slice())
    }

    #[inline]
    pub(super) fn owns_nothing(&self) -> bool {
        self.entries_so_far().is_empty() && self.extra().is_none_or(|extra| extra.values.is_empty())
    }

    /// Oldest first.
    pub(super) fn children(&self) -> impl DoubleEndedIterator<Item = &Arc<Node>> {
        self.entries_so_far().iter().filter_map(Entry::child)
    }

    pub(super) fn new_token(&mut self) -> CancellationToken {
        match &mut self.owned_mut().tokens {
            [first @ None, _] => first.insert(CancellationToken::new()).clone(),
            [_, parent] => parent.get_or_insert_default().child_token(),
        }
    }

    /// Has everybody who observes the node look at its flags again.
    pub(super) fn wake_waiters(&mut self, effects: &mut Effects) {
        if let Some(extra) = self.owned.as_mut().and_then(|owned| owned.extra.as_mut()) {
            extra.waiters.wake_all(effects);
        }
    }

    #[inline]
    pub(super) fn take_tokens(&mut self) -> Tokens {
        Tokens(
            self.owned.as_mut().map(|owned| std::mem::take(&mut owned.tokens)).unwrap_or_default(),
        )
    }
}

/// Tokens that are fired when this is dropped, which must be after the lock (invariant 4).
#[derive(Default)]
pub(super) struct Tokens([Option<CancellationToken>; 2]);

impl Drop for Tokens {
    #[inline]
    fn drop(&mut self) {
        self.0.iter().flatten().for_each(CancellationToken::cancel);
    }
}
