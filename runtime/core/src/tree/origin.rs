//! What a node is made from.

use std::panic::Location;

use super::{Observer, flag};
use crate::Name;

/// What is true of a node for its whole life.
pub(crate) mod role {
    pub(crate) const PARALLEL: u16 = 1 << 0;
    pub(crate) const FAIL_FAST: u16 = 1 << 1;
    /// Its descendants fail fast too.
    pub(crate) const DEEP: u16 = 1 << 2;
    /// Its children's failures are logged, and not kept.
    pub(crate) const LOG_ONLY: u16 = 1 << 3;
    /// Its ordinary errors are only notes to its parent (rule 2).
    pub(crate) const TOLERATED: u16 = 1 << 4;
    /// It is a finalizer, or was opened by one.
    pub(crate) const CLEANUP: u16 = 1 << 5;
    /// It is at or below a region, a graceful fiber or a `CLEANUP` node (rule 3).
    pub(crate) const PROTECTED: u16 = 1 << 6;
    /// It waits for a reason to close its parent, and so never ends by itself.
    pub(crate) const WATCHER: u16 = 1 << 7;
    /// A block that its user named. It gets a span, and is linked at once.
    pub(crate) const NAMED: u16 = 1 << 8;
    /// A branch of its parent, a combinator. It is linked only if it owns something (invariant 7).
    pub(crate) const BRANCH: u16 = 1 << 9;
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
    /// No body: it holds one finalizer, which runs outside its own scope's closer.
    Finalizer,
}

impl Kind {
    pub(crate) fn is_shielded(self) -> bool {
        matches!(self, Self::Region | Self::Finalizer)
    }
}

#[derive(Debug)]
pub(crate) struct Origin {
    pub(crate) name: Name,
    pub(crate) kind: Kind,
    pub(crate) role: u16,
    flags: u32,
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
        Self { name: name.into(), kind, role: 0, flags: 0, location }
    }

    #[inline]
    pub(crate) fn with_role(self, role: u16) -> Self {
        Self { role: self.role | role, ..self }
    }

    #[inline]
    pub(crate) fn with_flags(self, flags: u32) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    /// The flags and the observer that the node starts with.
    #[inline]
    pub(super) fn start(&self) -> (u32, Observer) {
        let with_body = flag::BODY | flag::DRIVEN;
        let (flags, observer) = match self.kind {
            Kind::Plain | Kind::Finalizer => (0, Observer::Nobody),
            Kind::Inline => (with_body, Observer::Waiting),
            Kind::Fiber if self.flags & flag::RETURNS != 0 => {
                (with_body | flag::HELD, Observer::Waiting)
            }
            Kind::Fiber => (with_body | flag::HELD, Observer::Holding),
            Kind::Region => (with_body | flag::HELD, Observer::Waiting),
        };
        (flags | self.flags, observer)
    }

    /// Its own role, with what it inherits from a parent that has `parent_role`.
    #[inline]
    pub(super) fn role_under(&self, parent_role: u16) -> u16 {
        let mut role = self.role | (parent_role & role::PROTECTED);
        if self.kind.is_shielded() || role & role::CLEANUP != 0 || self.flags & flag::GRACEFUL != 0
        {
            role |= role::PROTECTED;
        }
        if parent_role & role::DEEP != 0 && role & role::LOG_ONLY == 0 {
            role |= role::DEEP | role::FAIL_FAST;
        }
        role
    }
}
