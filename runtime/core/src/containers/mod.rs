//! Things that own a changing set of fibers or resources, in a child scope of their own.

mod fiber_map;
mod fiber_set;
mod replaceable;
mod shared_map;

use std::sync::PoisonError;

pub use fiber_map::FiberMap;
pub use fiber_set::FiberSet;
pub use replaceable::Replaceable;
pub use shared_map::{AtCapacity, SharedMap, SharedMapOptions};

use crate::tree::rt::{Mutex, MutexGuard};

/// A key's `Hash` or `Eq` may panic under the lock, but never halfway through a change.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
