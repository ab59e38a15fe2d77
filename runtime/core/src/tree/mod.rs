//! The mechanism behind [`Scope`](crate::Scope): a tree of nodes, each with a lock of its own.
//!
//! Comments cite these invariants by number.
//!
//! 1. A node that is not closed is in its parent's entries. It leaves them, hands over its failures
//!    and becomes closed in one step, under both locks. The exception is a fiber that has a handle
//!    and nothing to hand over: it closes under its own lock, and the handle or the parent's closer
//!    removes it. That keeps the threads that run fibers off the lock of the one that forks them.
//! 2. A parent is locked before its child, and never after.
//! 3. A node's flags change only under its lock, so they can be stored without a read-modify-write
//!    and read without the lock.
//! 4. No user code runs under a lock: no future is polled or dropped, and no waker is woken.
//! 5. A node has at most one driver, which alone runs its close: the owner of its body, or else
//!    whoever sets `DRIVEN`. A closing node always has one, or a parent that is about to become it.
//!    A driver that is dropped hands its work to a task.
//! 6. A node becomes closed only when it has no entries, and gains none afterwards.
//! 7. A node may keep one closed child that holds nothing, so that scopes opened one after another
//!    share an allocation. It is reused only if no other handle on it is left, and is let go when
//!    the node closes, since the two refer to each other.

mod birth;
mod body;
mod closer;
pub(crate) mod context;
mod entries;
mod failures;
mod finalizer;
mod inspect;
mod lifecycle;
mod node;
mod prefetch;
#[cfg_attr(scopetree_loom, path = "rt_loom.rs")]
pub(crate) mod rt;
mod state;
mod turns;
mod waiters;

pub(crate) use body::{Body, Task};

pub(crate) use closer::Closer;
pub(crate) use finalizer::Finalizer;
pub(crate) use inspect::Seen;
pub(crate) use node::{Admission, Kind, Node, Observer, Origin, flag};
pub(crate) use waiters::Wait;
