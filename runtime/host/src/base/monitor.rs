use parking_lot::Mutex;
use tokio::sync::Notify;

/// State behind a lock, with a way to wait for a condition on it.
#[derive(Debug, Default)]
pub(crate) struct Monitor<T> {
    state: Mutex<T>,
    changed: Notify,
}

impl<T> Monitor<T> {
    pub(crate) fn new(state: T) -> Self {
        Self { state: Mutex::new(state), changed: Notify::new() }
    }

    pub(crate) fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        read(&self.state.lock())
    }

    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.state.lock());
        self.changed.notify_waiters();
        result
    }

    /// Waits until `look` finds something. Cancel safe.
    pub(crate) async fn find<R>(&self, mut look: impl FnMut(&T) -> Option<R>) -> R {
        self.wait(|state| look(state)).await
    }

    pub(crate) async fn until(&self, mut holds: impl FnMut(&T) -> bool) {
        self.find(|state| holds(state).then_some(())).await;
    }

    /// Waits until `attempt` succeeds. It may change the state only when it does. Cancel safe.
    pub(crate) async fn update_when<R>(&self, attempt: impl FnMut(&mut T) -> Option<R>) -> R {
        let result = self.wait(attempt).await;
        self.changed.notify_waiters();
        result
    }

    async fn wait<R>(&self, mut attempt: impl FnMut(&mut T) -> Option<R>) -> R {
        // A caller whose condition always holds must still let timers and other tasks run.
        tokio::task::coop::consume_budget().await;
        loop {
            let changed = self.changed.notified();
            if let Some(found) = attempt(&mut self.state.lock()) {
                return found;
            }
            changed.await;
        }
    }
}
