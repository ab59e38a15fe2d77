//! The mechanism behind [`Scope`](crate::Scope): a tree of nodes, each with a lock of its own.
//!
//! Comments in this folder cite these invariants by number, and the rules of `docs/core.md` as
//! "rule".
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
//! 7. A combinator's node may stay out of its parent's entries during its first poll, if the
//!    parent's body is what polls it: the parent cannot close meanwhile. It is linked before it owns
//!    anything, and before that poll returns, unless it has ended and nobody else can see it. A
//!    branch may also stay out while it waits, because its parent's body owns its future.

mod admission;
mod body;
mod closer;
pub(crate) mod context;
mod entries;
mod failures;
mod finalizer;
mod home;
mod inherited;
mod inspect;
mod lifecycle;
mod moment;
mod node;
mod origin;
mod outcome;
mod prefetch;
#[cfg_attr(scopetree_loom, path = "rt_loom.rs")]
pub(crate) mod rt;
mod state;
mod waiters;

pub(crate) use admission::{Admission, Standing, open_awaited};
pub(crate) use body::{Body, Task};
pub(crate) use closer::Closer;
pub(crate) use finalizer::Finalizer;
pub(crate) use inspect::Seen;
pub(crate) use moment::Moment;
pub(crate) use node::{Node, Observer, flag};
pub(crate) use origin::{Kind, Origin, role};
pub(crate) use waiters::Wait;
