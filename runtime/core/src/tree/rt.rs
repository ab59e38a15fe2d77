//! What the tree needs from its surroundings: locks, atomics and a way to start a task.

pub(crate) use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32};
pub(crate) use std::sync::{Mutex, MutexGuard};

use tokio::runtime::Handle;
pub(crate) use tokio::task::JoinHandle;

use super::Node;

/// Starts a task on the current runtime, or else on the one in which the tree of `node` was made.
///
/// With neither, the future is dropped, just as by a runtime that has shut down.
#[inline]
#[expect(clippy::disallowed_methods, reason = "the one place where tasks start")]
pub(crate) fn spawn<F>(node: &Node, future: F) -> Option<JoinHandle<F::Output>>
where
    F: Future<Output: Send> + Send + 'static,
{
    let runtime = Handle::try_current().ok().or_else(|| node.home_runtime())?;
    Some(runtime.spawn(future))
}
