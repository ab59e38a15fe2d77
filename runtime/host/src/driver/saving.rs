//! Storing a session's own values, where no message takes them along.

use std::sync::Arc;

use tokio::time::Instant;

use super::SessionCore;
use crate::base::Error;
use crate::state::State;

impl SessionCore {
    /// Waits until the store has the session's values as they are now. Past the store deadline this
    /// is an error, and the host goes on trying.
    pub(crate) async fn save(self: &Arc<Self>) -> Result<(), Error> {
        let began = Instant::now();
        let saved = self.env.wait_or_hand_off(self.env.store_wait(), self.clone().flush()).await;
        saved.unwrap_or_else(|| Err(self.env.store_overdue(began)))
    }

    /// Like [`save`](Self::save), without waiting.
    pub(crate) fn save_soon(self: &Arc<Self>) {
        if self.state.update(State::request_save) {
            let core = self.clone();
            self.env.writers.fork("save", async move |_| {
                // It fails only as the host ends, and then so does the session's release.
                let _ = core.flush().await;
                Ok(())
            });
        }
    }

    async fn flush(self: Arc<Self>) -> Result<(), Error> {
        let _front = self.lane.front().await;
        let writes = self.state.update(State::take_unsaved);
        if writes.is_empty() {
            return Ok(());
        }
        self.env.commit_until_stored(&writes).await
    }

    /// Queues a prompt and stores it, or does neither.
    pub(crate) async fn enqueue(self: &Arc<Self>, text: String) -> Result<(), Error> {
        let core = self.clone();
        let enqueued = async move {
            // While this is held, no turn can take the prompt.
            let front = core.env.front_of(&core.lane).await?;
            let (number, put, undo) = core.state.update(|state| state.enqueue(text))?;
            let stored = core.env.commit_or_refuse(front.clone(), vec![put], vec![undo]).await;
            stored.inspect_err(|_| core.state.update(|state| state.enqueue_refused(number)))
        };
        self.work_scope.uninterruptible(async move { Ok(enqueued.await) }).await?
    }
}
