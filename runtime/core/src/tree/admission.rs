//! How a node joins the tree, and when it is refused.

use std::sync::Arc;
use std::task::Waker;

use super::moment::Moment;
use super::{Kind, Node, Origin, context, flag, role};
use crate::Cause;

/// Until when a parent takes a new child.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admission {
    WhileOpen,
    UntilClosed,
}

/// What a refusal means to the code that gets it (rule 4).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    /// The code is being closed itself, so refusals are normal.
    BeingClosed,
    /// A finalizer runs it, and has not done its work.
    InFinalizer,
    Open,
}

/// Opens the node for a body that the caller awaits, under `parent` or else under whatever runs
/// the caller. If it is refused, the error is a node that was born closed.
#[inline]
pub(crate) fn open_awaited(
    parent: Option<Arc<Node>>,
    origin: Origin,
) -> Result<Arc<Node>, Arc<Node>> {
    let may_wait = origin.kind == Kind::Inline && origin.role & role::NAMED == 0;
    match parent {
        Some(parent) if may_wait && parent.is_running_caller() => {
            Ok(Node::new(Some(parent), origin.with_flags(flag::UNLINKED)))
        }
        parent => open_linked(parent, origin),
    }
}

fn open_linked(parent: Option<Arc<Node>>, origin: Origin) -> Result<Arc<Node>, Arc<Node>> {
    match parent {
        Some(parent) if !context::any(|node| node.is_protected_from(&parent)) => {
            parent.open(origin, Admission::WhileOpen)
        }
        _ => {
            let Some(current) = context::current() else { return Ok(Node::root(origin)) };
            let role = if current.has(flag::BODY) { 0 } else { role::CLEANUP };
            current.open(origin.with_role(role), Admission::UntilClosed)
        }
    }
}

impl Node {
    /// Whether this node is open, and its own body is the innermost one being polled here.
    #[inline]
    fn is_running_caller(&self) -> bool {
        self.flags() & (flag::BODY | flag::CLOSING) == flag::BODY && context::is_current(self)
    }

    /// Whether what this node is running now is part of a finalizer, a region or a graceful fiber that
    /// `scope` waits for. The close of `scope` must neither refuse nor interrupt such code (rule 3).
    fn is_protected_from(&self, scope: &Node) -> bool {
        let mut is_protected = !self.has(flag::BODY);
        for node in self.lineage() {
            if std::ptr::eq(node, scope) {
                return is_protected;
            }
            if !is_protected && !node.has_role(role::PROTECTED) {
                break;
            }
            is_protected |= node.is_shield() || node.has(flag::GRACEFUL);
        }
        false
    }

    /// Whether the close of its ancestors waits for this node, and does not stop it.
    pub(super) fn is_shield(&self) -> bool {
        self.kind.is_shielded() || self.has_role(role::CLEANUP)
    }

    /// The standing of the code that this node is running now.
    pub(crate) fn standing(&self) -> Standing {
        if !self.has(flag::BODY) {
            return Standing::InFinalizer;
        }
        let decide = |node: &Node| {
            if node.has(flag::CLOSING | flag::DRAINING | flag::STOPPING) {
                return Some(Standing::BeingClosed);
            }
            node.has_role(role::CLEANUP).then_some(Standing::InFinalizer)
        };
        self.lineage().find_map(decide).unwrap_or(Standing::Open)
    }

    /// Adds a child. If it is refused, the error is a node that was born closed.
    #[inline]
    pub(crate) fn open(
        self: &Arc<Self>,
        origin: Origin,
        admission: Admission,
    ) -> Result<Arc<Self>, Arc<Self>> {
        let child = Self::new(Some(self.clone()), origin);
        if self.adopt(&child, admission) { Ok(child) } else { Err(child) }
    }

    fn adopt(self: &Arc<Self>, child: &Arc<Self>, admission: Admission) -> bool {
        self.prepare_to_own();
        let mut state = self.lock();
        let is_refused = match admission {
            Admission::UntilClosed => self.has(flag::CLOSED),
            Admission::WhileOpen if self.has(flag::CLOSING) => true,
            Admission::WhileOpen => self.has(flag::DRAINING) && !self.is_part_of_old_work(child),
        };
        if is_refused {
            drop(state);
            child.close_at_birth(self.exit().0);
            return false;
        }
        self.set(&mut state, flag::USED, 0);
        state.entries().push_child(child.clone());
        true
    }

    /// What a draining scope is waiting for may still make calls on it, and await them.
    fn is_part_of_old_work(&self, child: &Node) -> bool {
        let is_call = matches!(child.kind, Kind::Inline | Kind::Region) || child.has(flag::RETURNS);
        is_call && context::is_inside(self)
    }

    #[cold]
    fn close_at_birth(&self, exit: Option<Cause>) {
        let mut state = self.lock();
        let ended = flag::BODY | flag::HELD | flag::GRACEFUL;
        self.set(&mut state, flag::CLOSING | flag::CLOSED | flag::DRIVEN, ended);
        state.extra_mut().exit = exit;
        let _span = state.span.take();
        drop(state);
    }

    /// Must be called, with no lock held, before an entry is added.
    #[inline]
    pub(super) fn prepare_to_own(self: &Arc<Self>) {
        // The caller's own node began earlier than the new entry, and must close after it.
        context::link_current();
        if self.has(flag::UNLINKED) {
            self.link(None);
        }
        if self.has(flag::HOMELESS) {
            self.find_home();
        }
    }

    /// Puts the node into its parent's entries (invariant 7), and stores the waker of its body.
    pub(super) fn link(self: &Arc<Self>, driver: Option<&Waker>) {
        self.link_at(Moment::now(), driver);
    }

    /// The recursion is no deeper than the polls that are under way.
    fn link_at(self: &Arc<Self>, now: Moment, driver: Option<&Waker>) {
        let Some(parent) = &self.parent else { return };
        if parent.has(flag::UNLINKED) {
            parent.link_at(now, None);
        }
        let mut parent_state = parent.lock();
        let mut state = self.lock();
        if let Some(driver) = driver {
            state.set_driver(driver);
        }
        if self.has(flag::UNLINKED) {
            self.set(&mut state, 0, flag::UNLINKED);
            state.born = Some(now);
            parent.set(&mut parent_state, flag::USED, 0);
            parent_state.entries().push_child(self.clone());
        }
    }
}
