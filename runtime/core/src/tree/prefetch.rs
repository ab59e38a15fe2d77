//! Reading ahead of a close. A large tree is mostly out of the cache, and plain reads wait for
//! memory side by side, where the locks of the close would wait one at a time.

use std::sync::Arc;

use super::entries::Entry;
use super::state::State;
use super::waiters::BATCH;
use super::{Kind, Node};

/// About as many reads as a processor keeps in flight.
const SIBLINGS: usize = 16;

/// The batch of fibers at the top of `entries`.
#[inline]
pub(super) fn fibers(entries: &[Entry]) {
    let fibers = (entries.iter().rev().take(BATCH))
        .map_while(|entry| entry.child().filter(|child| child.kind == Kind::Fiber));
    fibers.for_each(touch);
}

/// The newest children of a node that has several, and the newest child of each.
#[inline]
pub(super) fn children(state: &State) {
    if state.entries_so_far().len() < 3 {
        return;
    }
    newest_children(state, SIBLINGS).for_each(touch);
    for child in newest_children(state, SIBLINGS) {
        newest_children(&child.lock(), 1).for_each(touch);
    }
}

#[inline]
fn newest_children(state: &State, slots: usize) -> impl Iterator<Item = &Arc<Node>> {
    state.entries_so_far().iter().rev().take(slots).filter_map(Entry::child)
}

/// The count lies at one end of a node's allocation, and the kind at the other.
#[inline]
fn touch(node: &Arc<Node>) {
    std::hint::black_box((Arc::strong_count(node), node.kind));
}
