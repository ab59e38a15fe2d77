//! Endings on their way to an agent. Each is held back from other deliveries meanwhile.

use std::sync::Arc;

use tokio::time::Instant;

use super::SessionCore;
use crate::base::{Error, JobId};
use crate::data::Notice;
use crate::job::Job;
use crate::state::UpdateBatch;
use crate::store::Write;

/// Holds a job's notice back. It takes the session's lock when dropped.
#[derive(Debug)]
pub(crate) struct Watch {
    core: Arc<SessionCore>,
    pub(crate) job: Job,
    /// Whether the holder carries the job's ending.
    pub(crate) carried: bool,
}

impl Watch {
    pub(crate) fn new(core: &Arc<SessionCore>, job: &Job, carried: bool) -> Self {
        job.watch();
        Self { core: core.clone(), job: job.clone(), carried }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.core.state.update(|_| self.job.unwatch());
    }
}

/// Stands for the job results that a tool result or a batch of notices reports.
///
/// [Acknowledge](Self::acknowledge) it once the agent has received them. If it is dropped instead,
/// they are delivered again.
#[derive(Debug)]
#[must_use = "without `acknowledge`, these endings are announced again"]
pub struct Receipt {
    core: Arc<SessionCore>,
    watches: Vec<Watch>,
    updates: Option<ReservedUpdates>,
}

/// Gives back the updates that were not delivered. It takes the session's lock when dropped.
#[derive(Debug)]
struct ReservedUpdates(Arc<SessionCore>, UpdateBatch);

impl Drop for ReservedUpdates {
    fn drop(&mut self) {
        self.0.state.update(|state| state.release_updates(&self.1));
    }
}

impl Receipt {
    pub(crate) fn new(core: &Arc<SessionCore>, watches: Vec<Watch>) -> Self {
        Self { core: core.clone(), watches, updates: None }
    }

    /// Takes over updates that the state has reserved.
    pub(crate) fn with_updates(self, batch: UpdateBatch) -> Self {
        let updates = (!batch.is_empty()).then(|| ReservedUpdates(self.core.clone(), batch));
        Self { updates, ..self }
    }

    /// Takes over jobs that the state has reserved, and so already watches.
    pub(crate) fn for_reserved(core: &Arc<SessionCore>, jobs: Vec<Job>) -> Self {
        let watch = |job| Watch { core: core.clone(), job, carried: true };
        Self::new(core, jobs.into_iter().map(watch).collect())
    }

    /// Marks the results as delivered, permanently. It finishes even if this future is dropped.
    ///
    /// If that takes longer than the store deadline, this returns an error and the host keeps
    /// trying.
    pub async fn acknowledge(self) -> Result<(), Error> {
        if let Some(ReservedUpdates(core, batch)) = &self.updates {
            core.state.update(|state| state.updates_delivered(batch));
        }
        if self.watches.is_empty() {
            return Ok(());
        }
        // It closes after the scope of outside calls, whose last replies are acknowledged too.
        let scope = self.core.jobs_scope.clone();
        let (env, began) = (self.core.env.clone(), Instant::now());
        let write = async move {
            let heard = self.unheard();
            if !heard.is_empty() {
                let writes: Vec<_> = heard.iter().cloned().map(Write::Acknowledge).collect();
                // In the lane, so that the session is not released before this is stored.
                let _front = self.core.lane.front().await;
                self.core.env.commit_until_stored(&writes).await?;
                self.core.state.update(|state| state.notices_acknowledged(&heard));
            }
            drop(self);
            Ok(())
        };
        let waited = scope.uninterruptible(async move {
            let written = env.wait_or_hand_off(env.store_wait(), write).await;
            Ok(written.unwrap_or_else(|| Err(env.store_overdue(began))))
        });
        waited.await?
    }

    /// Those of its jobs that nothing has acknowledged yet.
    pub(super) fn unheard(&self) -> Vec<JobId> {
        let ids = self.watches.iter().map(|watch| watch.job.id());
        self.core.state.read(|state| ids.filter(|id| state.is_unread(id)).cloned().collect())
    }

    pub(crate) fn notices(&self) -> Vec<Notice> {
        self.watches.iter().map(|watch| watch.job.notice()).collect()
    }
}
