//! Storing a session's wakes, and keeping their time.

use std::sync::Arc;

use super::SessionCore;
use crate::base::Error;
use crate::data::Wake;
use crate::state::State;
use crate::store::Write;

impl SessionCore {
    /// Stores the difference that `edit` makes. The session's lane keeps a firing out.
    pub(crate) async fn edit_wakes<T: Send + 'static>(
        self: &Arc<Self>,
        edit: impl FnOnce(&mut Vec<Wake>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let core = self.clone();
        let edited = async move {
            let front = core.env.front_of(&core.lane).await?;
            let old = core.state.read(State::wakes);
            let mut new = old.clone();
            let result = edit(&mut new)?;
            if new.len() > core.env.limits.wakes {
                return Err(Error::limit("wakes", core.env.limits.wakes, "cancel one first"));
            }
            let writes = difference(&old, &new);
            if !writes.is_empty() {
                core.env.commit_or_refuse(front.clone(), writes, difference(&new, &old)).await?;
            }
            core.state.update(|state| state.wakes_stored(new));
            core.wakes_edited.notify_one();
            Ok(result)
        };
        // A refusal that nobody waits for is no failure of the session.
        self.work_scope.uninterruptible(async move { Ok(edited.await) }).await?
    }

    /// Marks each wake as due when its time comes.
    pub(crate) async fn run_wake_timer(&self) -> anyhow::Result<()> {
        loop {
            // Most sessions have none, and this need not look at each change of their state.
            while self.state.read(State::wakes).is_empty() {
                self.wakes_edited.notified().await;
            }
            let due_ms = self.state.find(State::next_wake_ms).await;
            tokio::select! {
                biased;
                () = self.state.until(|state| state.next_wake_ms() != Some(due_ms)) => {}
                () = self.env.clock.sleep_until(due_ms) => {
                    self.state.update(|state| state.mark_wakes_due(due_ms));
                }
            }
        }
    }
}

/// The writes that turn the wakes `from` into the wakes `to`.
fn difference(from: &[Wake], to: &[Wake]) -> Vec<Write> {
    let removed = from.iter().filter(|wake| !to.contains(wake));
    let added = to.iter().filter(|wake| !from.contains(wake)).cloned();
    removed
        .map(|wake| Write::RemoveWake(wake.id.clone()))
        .chain(added.map(Write::PutWake))
        .collect()
}
