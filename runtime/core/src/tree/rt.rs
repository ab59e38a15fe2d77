//! What the tree needs from its surroundings: locks, atomics and a way to start a task.

pub(crate) use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32};
pub(crate) use std::sync::{Mutex, MutexGuard};

use std::task::{Context, Waker};

use tokio::runtime::Handle;
pub(crate) use tokio::task::JoinHandle;
use tokio::task::coop;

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

/// A third of the 128 units that tokio gives a task and those that it hands the worker on to.
const TURN_COST: usize = 43;

/// Charges the cooperative budget for a turn that passes between a closer and a fiber.
///
/// They take turns, so a second worker cannot help. Yet tokio rouses one at the fourth turn on one
/// budget, and those system calls double the time of a long close. A spent budget ends the run
/// first, and the next starts on this worker. Nothing but speed depends on this.
pub(crate) fn charge_for_turn() {
    if !has_idle_worker() {
        return;
    }
    let mut cx = Context::from_waker(Waker::noop());
    for _ in (0..TURN_COST).take_while(|_| coop::has_budget_remaining()) {
        // Dropping the unit would give it back.
        std::mem::forget(coop::poll_proceed(&mut cx));
    }
}

#[cfg(target_has_atomic = "64")]
fn has_idle_worker() -> bool {
    Handle::try_current().is_ok_and(|runtime| {
        let metrics = runtime.metrics();
        // The count is odd while the worker sleeps.
        (0..metrics.num_workers()).any(|worker| metrics.worker_park_unpark_count(worker) % 2 == 1)
    })
}

#[cfg(not(target_has_atomic = "64"))]
fn has_idle_worker() -> bool {
    false
}
