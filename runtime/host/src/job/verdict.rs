//! How a job's state is decided, and the steps that only its observer takes (invariant 5).

use std::sync::Arc;
use std::time::Duration;

use scopetree::Scope;

use super::{Changing, Ending, GuardedWork, Job, Output};
use crate::base::Error;
use crate::data::{JobKind, JobState};
use crate::env::Env;
use crate::store::{JobRecord, Write};

/// The one atomic transition: whichever leaves `Open` first decides the job's state.
#[derive(Debug, Clone)]
pub(crate) enum Verdict {
    Open,
    /// It ended by itself.
    Natural,
    Stop(Stop),
    /// The host lets go of a detached job, or at a suspend of any recoverable one.
    Leave,
}

#[derive(Debug, Clone)]
pub(crate) struct Stop {
    pub(crate) state: JobState,
    pub(crate) grace: Duration,
    pub(crate) reason: Option<&'static str>,
    /// Whether the notice starts a turn. Not if the user has just ended the work.
    pub(crate) starts_turn: bool,
}

impl Stop {
    pub(crate) fn new(grace: Duration, reason: Option<&'static str>) -> Self {
        Self { state: JobState::Stopped, grace, reason, starts_turn: true }
    }

    pub(crate) fn without_turn(grace: Duration, reason: &'static str) -> Self {
        Self { starts_turn: false, ..Self::new(grace, Some(reason)) }
    }
}

impl Job {
    /// Records the intent, and says whether that decided the job's state.
    pub(crate) fn request_stop(&self, stop: Stop) -> bool {
        // A suspend closes calls, queries and sessions, each of which would stop the job.
        if self.0.suspension.has_begun() && !stop.starts_turn {
            let stop = Verdict::Stop(Stop { reason: Some("its host was suspended"), ..stop });
            return self.decide(if self.is_recoverable() { Verdict::Leave } else { stop });
        }
        self.decide(Verdict::Stop(stop))
    }

    /// Stops the job for its session's sake, which for a detached job means letting go.
    pub(crate) fn stop_or_leave(&self, stop: Stop) {
        if self.is_detached() {
            self.decide(Verdict::Leave);
        } else {
            self.request_stop(stop);
        }
    }

    /// It has outlived a host without killing it. Says whether its record must be stored again.
    pub(crate) fn forget_recoveries(&self) -> bool {
        self.0.state.update(|state| std::mem::take(&mut state.record.recoveries) > 0)
    }

    /// Says whether `verdict` came first. A later stop can only shorten the grace.
    pub(crate) fn decide(&self, verdict: Verdict) -> bool {
        self.0.state.update(|state| {
            let open = matches!(state.verdict, Verdict::Open);
            if open {
                state.verdict = verdict;
            } else if let (Verdict::Stop(first), Verdict::Stop(later)) =
                (&mut state.verdict, verdict)
            {
                first.grace = first.grace.min(later.grace);
            }
            open
        })
    }

    pub(crate) async fn verdict(&self) -> Verdict {
        self.0.state.sleep_until(|state| !matches!(state.verdict, Verdict::Open)).await;
        self.0.state.read(|state| state.verdict.clone())
    }

    /// Waits for a stop whose grace is shorter than `grace`.
    pub(crate) async fn grace_below(&self, grace: Duration) -> Duration {
        let shorter = move |state: &Changing| match &state.verdict {
            Verdict::Stop(stop) if stop.grace < grace => Some(stop.grace),
            _ => None,
        };
        self.0.state.find(shorter).await
    }

    /// Does nothing once the job's state is decided, so that the notice and the list agree.
    pub(crate) fn make_service(&self) {
        self.0.state.update(|state| {
            if matches!(state.verdict, Verdict::Open) {
                state.record.status.kind = JobKind::Service;
            }
        });
    }

    /// The call that waited for it is over. That changes nothing about a job that has ended.
    pub(crate) fn move_to_background(&self) {
        self.0
            .state
            .update(|state| state.record.foreground &= state.record.status.state.has_ended());
    }

    pub(crate) fn set_work(&self, work: Arc<GuardedWork>, scope: Scope) {
        self.0.state.update(|state| {
            state.work = Some(work);
            state.scope = Some(scope);
        });
    }

    pub(crate) fn set_output(&self, output: Option<Arc<dyn Output>>) {
        let output = output.map(|own| Arc::new(super::guarded::GuardedOutput(own)) as _);
        self.0.state.update(|state| state.output = output);
    }

    /// Its own output, as opposed to its text.
    pub(crate) fn kept_output(&self) -> Option<Arc<dyn Output>> {
        self.0.state.read(|state| state.output.clone())
    }

    /// Stores the record of a job that runs: its kind, and the intent to stop it. It is read when
    /// its write's turn comes, so that neither change can erase the other.
    pub(crate) async fn store_running(&self, env: &Arc<Env>, wait: Duration) {
        let (job, writer) = (self.clone(), env.clone());
        let write = async move {
            let _front = job.lane().front().await;
            let (record, observed) = job.0.state.read(|state| {
                let mut record = state.record.clone();
                record.stopping |= matches!(state.verdict, Verdict::Stop(_));
                (record, state.observed)
            });
            if observed && !record.status.state.has_ended() {
                let _ = writer.try_to_commit(&[Write::PutJob(record.into())]).await;
            }
        };
        env.wait_or_hand_off(wait, write).await;
    }

    /// Says whether this is news.
    pub(crate) fn mark_unstored(&self, error: Error) -> bool {
        self.0.state.update(|state| state.store_error.replace(error).is_none())
    }

    /// Shows an ending that is stored (invariant 6).
    pub(crate) fn publish(&self, record: JobRecord) {
        self.0.state.update(|state| {
            state.record = record;
            state.observed = false;
        });
    }

    /// Ends a job that could not be launched, for whoever found it among the live jobs meanwhile.
    pub(crate) fn mark_not_launched(&self, ending: Ending) {
        self.0.state.update(|state| {
            state.record.status.state = ending.state;
            state.record.status.reason = ending.reason;
        });
    }

    /// Nothing observes it any more. Returns its work, to be dropped outside the lock.
    pub(crate) fn let_go(&self) -> Option<Arc<GuardedWork>> {
        self.0.state.update(|state| {
            state.observed = false;
            state.work.take()
        })
    }
}
