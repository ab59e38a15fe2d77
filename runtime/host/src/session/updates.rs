//! Telling a session about a job before its end.

use std::time::Duration;

use scopetree::Scope;

use super::Session;
use crate::data::{JobUpdate, UpdateReason};
use crate::driver::trace::outside_any_span;
use crate::driver::{Receipt, Watch};
use crate::job::Job;
use crate::state::State;

/// How long a follower may hold a notice back after the job's end.
const LAST_LOOK: Duration = Duration::from_secs(1);

impl Session {
    /// Tells the agent something about one of its jobs, marked as data.
    ///
    /// While the job runs, this starts a turn, or reaches a running one at its next step. Updates
    /// that wait are merged, but the sender should limit how often it wakes the agent. One that
    /// comes after the job's notice, or is about another session's job, is dropped.
    pub fn send_update(&self, job: &Job, reason: UpdateReason, text: &str) {
        let update = JobUpdate::new(job.session(), job.id().clone(), reason, text);
        self.state().update(|state| state.add_update(job, update));
    }

    /// Runs `follower` alongside `job`, so that it can [send updates](Self::send_update) about it.
    /// A plugin rebuild does not stop it.
    ///
    /// The job's notice waits for the follower, so a last update arrives before the notice. The
    /// follower is dropped one second after the job ends.
    pub fn follow_job(&self, job: &Job, follower: impl Future<Output = ()> + Send + 'static) {
        let watch = Watch::new(self.core(), job, false);
        let follow = async move |scope: Scope| {
            let overdue = async {
                watch.job.ended().await;
                tokio::time::sleep(LAST_LOOK).await;
            };
            let following = scope.scoped("follower", async |_| {
                tokio::select! {
                    biased;
                    () = follower => Ok(()),
                    () = overdue => Ok(()),
                }
            });
            if let Err(cause) = following.await
                && !scope.is_closing()
            {
                tracing::warn!(job = %watch.job.id(), "its follower failed: {}", cause.summary());
            }
            drop(watch);
            Ok(())
        };
        outside_any_span(|| drop(self.work_scope().fork(format!("follows {}", job.id()), follow)));
    }

    /// Takes up to 16 waiting job updates, for an external agent such as an MCP client.
    pub fn take_updates(&self) -> (Vec<JobUpdate>, Receipt) {
        let batch = self.state().update(State::reserve_updates);
        (batch.iter().cloned().collect(), Receipt::new(self.core(), Vec::new()).with_updates(batch))
    }
}
