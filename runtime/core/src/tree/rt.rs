//! What the tree needs from its surroundings: locks, atomics and a runtime.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
pub(crate) use std::sync::{Mutex, MutexGuard};

use tokio::runtime::{Builder, Handle};
pub(crate) use tokio::task::JoinHandle;

#[derive(Clone)]
pub(crate) struct Runtime(Handle);

impl Runtime {
    #[inline]
    pub(crate) fn current() -> Option<Self> {
        Handle::try_current().ok().map(Self)
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.0.id() == other.0.id()
    }

    /// A runtime that has shut down drops the future.
    #[inline]
    #[expect(clippy::disallowed_methods, reason = "the one place where tasks start")]
    pub(crate) fn spawn<F>(&self, future: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.0.spawn(future)
    }

    /// Runs the future on a thread and a runtime of its own, or drops it if they cannot be had.
    pub(crate) fn spawn_alone(future: impl Future<Output = ()> + Send + 'static) {
        let run =
            || Builder::new_current_thread().enable_all().build().map(|rt| rt.block_on(future));
        drop(std::thread::Builder::new().name("scopetree close".into()).spawn(run));
    }
}
