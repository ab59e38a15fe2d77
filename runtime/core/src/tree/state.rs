//! What a node keeps under its lock, laid out so that a parked fiber pays only for what it uses.

use std::mem;
use std::panic::Location;
use std::sync::Arc;
use std::task::Waker;

use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::entries::{Entries, Entry};
use super::failures::Failures;
use super::waiters::Waiters;
use super::{Finalizer, Node};
use crate::Cause;

pub(super) struct State {
    /// Wakes the driver: to interrupt the body, or because the awaited children have left.
    pub(super) driver: Option<Waker>,
    rest: Rest,
}

/// Most nodes own nothing or one finalizer, and neither case allocates.
enum Rest {
    Lone(Finalizer),
    Boxed(Option<Box<Boxed>>),
}

#[derive(Default)]
struct Boxed {
    entries: Entries,
    extra: Option<Box<Extra>>,
    spare: Option<Arc<Node>>,
}

/// What a node needs only if it fails, or is observed or traced.
#[derive(Default)]
pub(super) struct Extra {
    /// What finalizers see, unless that is success or an interruption that nobody has looked at.
    pub(super) exit: Option<Cause>,
    /// The body's failure; once the node is closed, everything that went wrong.
    pub(super) outcome: Option<Cause>,
    /// The part of the outcome that the parent was given.
    pub(super) reported: Option<Cause>,
    pub(super) failures: Failures,
    pub(super) waiters: Waiters,
    pub(super) token: Option<CancellationToken>,
    pub(super) span: Option<Span>,
    /// The finalizer that the closer is waiting on, and since when.
    pub(super) finalizing: Option<(&'static Location<'static>, Instant)>,
    /// Set on a root, for work that is started from a thread outside any runtime.
    pub(super) runtime: Option<Handle>,
}

impl State {
    #[inline]
    pub(super) fn new() -> Self {
        Self { driver: None, rest: Rest::Boxed(None) }
    }

    pub(super) fn set_driver(&mut self, waker: &Waker) {
        match &mut self.driver {
            Some(stored) => stored.clone_from(waker),
            empty => *empty = Some(waker.clone()),
        }
    }

    #[inline]
    fn existing(&self) -> Option<&Boxed> {
        match &self.rest {
            Rest::Boxed(boxed) => boxed.as_deref(),
            Rest::Lone(_) => None,
        }
    }

    #[inline]
    fn boxed(&mut self) -> &mut Boxed {
        if self.existing().is_none() {
            self.make_box();
        }
        match &mut self.rest {
            Rest::Boxed(Some(boxed)) => boxed,
            _ => unreachable!("the box was made above"),
        }
    }

    #[inline(never)]
    fn make_box(&mut self) {
        let mut boxed = Box::<Boxed>::default();
        if let Some(lone) = self.take_lone() {
            boxed.entries.push_finalizer(lone);
        }
        self.rest = Rest::Boxed(Some(boxed));
    }

    #[inline]
    pub(super) fn extra(&self) -> Option<&Extra> {
        self.existing()?.extra.as_deref()
    }

    /// Allocates it if need be.
    pub(super) fn extra_mut(&mut self) -> &mut Extra {
        self.boxed().extra.get_or_insert_default()
    }

    #[inline]
    pub(super) fn has_extra(&self) -> bool {
        self.extra().is_some()
    }

    /// Allocates them if need be.
    #[inline]
    pub(super) fn entries(&mut self) -> &mut Entries {
        &mut self.boxed().entries
    }

    /// A closed child that is kept for reuse (invariant 7).
    #[inline]
    pub(super) fn spare(&mut self) -> &mut Option<Arc<Node>> {
        &mut self.boxed().spare
    }

    /// Whether it is just as `new` made it.
    #[inline]
    pub(super) fn is_blank(&self) -> bool {
        self.driver.is_none() && matches!(self.rest, Rest::Boxed(None))
    }

    #[inline]
    pub(super) fn owns_nothing(&self) -> bool {
        !matches!(self.rest, Rest::Lone(_))
            && self.existing().is_none_or(|boxed| boxed.entries.as_slice().is_empty())
    }

    /// Oldest first, and without a lone finalizer.
    #[inline]
    pub(super) fn entries_so_far(&self) -> &[Entry] {
        self.existing().map_or(&[], |boxed| boxed.entries.as_slice())
    }

    /// Oldest first.
    pub(super) fn children(&self) -> impl DoubleEndedIterator<Item = &Arc<Node>> {
        self.existing().into_iter().flat_map(|boxed| boxed.entries.children())
    }

    #[inline]
    pub(super) fn push_finalizer(&mut self, finalizer: Finalizer) {
        match self.rest {
            Rest::Boxed(None) => self.rest = Rest::Lone(finalizer),
            _ => self.entries().push_finalizer(finalizer),
        }
    }

    /// Takes the finalizer of a node that has had nothing else.
    #[inline]
    pub(super) fn take_lone(&mut self) -> Option<Finalizer> {
        if matches!(self.rest, Rest::Lone(_))
            && let Rest::Lone(finalizer) = mem::replace(&mut self.rest, Rest::Boxed(None))
        {
            return Some(finalizer);
        }
        None
    }
}
