//! Keeping a long close on one worker. Nothing but speed depends on this.
//!
//! A closer takes turns with one fiber after another, so a second worker cannot help. Yet tokio
//! rouses one at the fourth turn on one cooperative budget, and those system calls double the time.
//! A spent budget ends the run first, and the next run starts on the same worker.

use std::cell::Cell;
use std::task::{Context, Waker};

use tokio::runtime::Handle;
use tokio::task::coop;

/// A third of the 128 units that tokio gives a task and those that it hands the worker on to.
const TURN_COST: usize = 43;

thread_local! {
    static LAST_CLOSER: Cell<usize> = const { Cell::new(0) };
}

/// A closer may share its task, and so its budget, with many others. It is charged only while it
/// takes every turn on this thread.
pub(super) fn pass_from_closer(closer: usize) {
    if LAST_CLOSER.replace(closer) == closer {
        charge();
    }
}

/// The fiber's task is ending, so nothing of the user's needs its budget.
pub(super) fn pass_from_fiber() {
    charge();
}

fn charge() {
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
