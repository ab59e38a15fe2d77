//! Bringing back the sessions that are closed when a wake of theirs is due.

use std::time::Duration;

use scopetree::{Cause, Schedule};

use super::Location;
use crate::base::{Error, ErrorCode, SessionId};
use crate::session::{Session, SessionOptions};

impl Location {
    /// From now on, resumes with `options` each of this location's sessions whose wake is due and
    /// that no host has open. It looks once a second. Call it once, after activating the plugins.
    ///
    /// Each keeps its own agent, budget and metadata, whatever `options` says.
    pub fn resume_for_wakes(&self, options: SessionOptions) {
        let location = self.clone();
        self.0.sessions_scope.fork("resume for wakes", async move |_| -> anyhow::Result<()> {
            loop {
                let env = location.env();
                let due = || env.store.due_wakes(location.cwd(), env.clock.now_ms());
                let due = env.retry_briefly(due).await.unwrap_or_else(|error| {
                    tracing::warn!("the wakes of closed sessions cannot fire: {error}");
                    Vec::new()
                });
                for wake in due.iter().filter(|wake| location.session(&wake.session).is_none()) {
                    location.resume_for_wake(&wake.session, &options).await;
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
    }

    /// Brings a reaped session back for its next wake, unless someone else has by then.
    pub(crate) fn resume_at(&self, due_ms: u64, reaped: &Session) {
        let (location, id, options) = (self.clone(), reaped.id().clone(), reaped.options().clone());
        // Locked first, so that a fiber whose wake is already due finds itself listed.
        let mut alarms = self.0.alarms.lock();
        let fiber = self.0.sessions_scope.fork(format!("wake {id}"), async move |_| {
            location.env().clock.sleep_until(due_ms).await;
            // Taken out first, or resuming would interrupt this very fiber.
            location.0.alarms.lock().remove(&id);
            location.resume_for_wake(&id, &options).await;
            Ok(())
        });
        alarms.insert(reaped.id().clone(), fiber);
    }

    /// An open session keeps its own time.
    pub(crate) fn cancel_alarm(&self, id: &SessionId) {
        if let Some(alarm) = self.0.alarms.lock().remove(id) {
            alarm.request_interrupt();
        }
    }

    async fn resume_for_wake(&self, id: &SessionId, options: &SessionOptions) {
        let options = options.for_any_session();
        // Nothing else may come back to this wake, so a store that fails is waited out.
        let store_failed = |cause: &Cause| cause.find().map(Error::code) == Some(ErrorCode::Store);
        let schedule = Schedule::spaced(Duration::from_secs(1)).while_error(store_failed);
        let resume = move |_| async move { Ok(self.resume(id, options).await?) };
        if let Err(error) = self.0.sessions_scope.retry(schedule, resume).await.map_err(Error::from)
            && !matches!(error.code(), ErrorCode::Busy | ErrorCode::Closed)
        {
            tracing::warn!(session = %id, "cannot resume the session for its wake: {error}");
        }
    }
}
