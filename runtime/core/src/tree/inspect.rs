//! Reading a subtree, one lock at a time.

use std::panic::Location;
use std::sync::Arc;

use tokio::time::Instant;

use super::{Kind, Node, flag};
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
        let mut pending = vec![(self.clone(), 0)];
        while let Some((node, depth)) = pending.pop() {
            let state = node.lock();
            let flags = node.flags();
            let finalizing = state.extra().and_then(|extra| extra.finalizing);
            pending.extend(state.children().rev().map(|child| (child.clone(), depth + 1)));
            drop(state);
            if depth > 0 && flags & flag::CLOSED != 0 {
                continue;
            }
            visit(Seen {
                node: node.clone(),
                is_inline_finalizer: false,
                depth,
                kind: match node.kind {
                    Kind::Plain | Kind::Inline => NodeKind::Scope,
                    Kind::Fiber => NodeKind::Fiber,
                    Kind::Region => NodeKind::Uninterruptible,
                    Kind::Finalizer => NodeKind::Finalizer,
                },
                state: state_of(flags),
                is_running_code: flags & flag::BODY != 0,
                since: node.born.instant(),
                location: node.location,
            });
            if let Some((location, since)) = finalizing {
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

    pub(crate) fn state(&self) -> NodeState {
        state_of(self.flags())
    }
}

fn state_of(flags: u16) -> NodeState {
    if flags & flag::CLOSED != 0 {
        NodeState::Closed
    } else if flags & flag::CLOSING != 0 {
        NodeState::Closing
    } else {
        NodeState::Open
    }
}
