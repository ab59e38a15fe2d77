//! Reading a subtree, one lock at a time.

use std::panic::Location;
use std::sync::Arc;

use tokio::time::Instant;

use super::moment::Moment;
use super::{Kind, Node, context, flag, role};
use crate::{NodeKind, NodeState};

/// A node, or the finalizer that it is running.
pub(crate) struct Seen {
    pub(crate) node: Arc<Node>,
    pub(crate) is_inline_finalizer: bool,
    pub(crate) depth: usize,
    pub(crate) kind: NodeKind,
    pub(crate) state: NodeState,
    pub(crate) is_running_code: bool,
    pub(crate) since: Instant,
    pub(crate) location: &'static Location<'static>,
}

impl Node {
    /// Visits the subtree, parents first and older siblings first.
    pub(crate) fn walk(self: &Arc<Self>, mut visit: impl FnMut(Seen)) {
        context::link_current();
        let mut pending = vec![(self.clone(), 0)];
        while let Some((node, depth)) = pending.pop() {
            let state = node.lock();
            let flags = node.flags();
            let is_finalizer = node.kind == Kind::Finalizer;
            let finalizing = state.extra().and_then(|extra| extra.finalizing);
            let since = state.born.map_or_else(Instant::now, Moment::instant);
            pending.extend(state.children().rev().map(|child| (child.clone(), depth + 1)));
            drop(state);
            if depth > 0 && flags & flag::CLOSED != 0 {
                continue;
            }
            visit(Seen {
                node: node.clone(),
                is_inline_finalizer: false,
                depth,
                kind: node.kind.into(),
                state: if is_finalizer { NodeState::Open } else { state_of(flags) },
                is_running_code: flags & flag::BODY != 0 || is_finalizer,
                since,
                location: node.location,
            });
            if let Some((location, since)) = finalizing.filter(|_| !is_finalizer) {
                visit(Seen {
                    node,
                    is_inline_finalizer: true,
                    depth: depth + 1,
                    kind: NodeKind::Finalizer,
                    state: NodeState::Open,
                    is_running_code: true,
                    since,
                    location,
                });
            }
        }
    }

    /// The children that are doing work which can end by itself, other than the caller's own.
    pub(crate) fn working_children(&self) -> Vec<Arc<Self>> {
        let is_working = |child: &&Arc<Self>| {
            child.kind != Kind::Plain
                && !child.has(flag::CLOSED)
                && !child.has_role(role::WATCHER)
                && !context::is_inside(child)
        };
        self.lock().children().filter(is_working).cloned().collect()
    }

    pub(crate) fn state(&self) -> NodeState {
        state_of(self.flags())
    }
}

impl From<Kind> for NodeKind {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Plain | Kind::Inline => Self::Scope,
            Kind::Fiber => Self::Fiber,
            Kind::Region => Self::Uninterruptible,
            Kind::Finalizer => Self::Finalizer,
        }
    }
}

fn state_of(flags: u32) -> NodeState {
    if flags & flag::CLOSED != 0 {
        NodeState::Closed
    } else if flags & flag::CLOSING != 0 {
        NodeState::Closing
    } else {
        NodeState::Open
    }
}
