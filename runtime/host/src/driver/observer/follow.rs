//! Waiting for a job's verdict, and carrying out a stop.

use std::pin::pin;
use std::time::Duration;

use futures::future::{FusedFuture, FutureExt};

use super::{Conclusion, Observer};
use crate::base::{deadline_in, expiry};
use crate::data::JobState;
use crate::job::{Ending, GuardedWork, Stop, Verdict};

/// A failing store must not delay a stop for longer.
const STORING_AN_INTENT: Duration = Duration::from_secs(1);

impl Observer {
    /// Waits for the verdict and carries it out. `None` means that the job is left running.
    pub(super) async fn follow(&self, work: &GuardedWork) -> Option<Conclusion> {
        let mut wait = pin!(work.wait().fuse());
        let mut natural = None;
        tokio::select! {
            biased;
            ending = &mut wait => {
                natural = Some(ending);
                self.job.decide(Verdict::Natural);
            }
            () = self.verdict_or_timeout() => {}
        }
        match self.job.verdict().await {
            Verdict::Stop(stop) => Some(Box::pin(self.stop(work, stop, wait, natural)).await),
            _ => natural.map(|ending| Conclusion::new(ending, true)),
        }
    }

    /// Waits until the job's state is decided, which its timeout does if nothing else has (rule 3).
    pub(super) async fn verdict_or_timeout(&self) {
        tokio::select! {
            biased;
            _ = self.job.verdict() => {}
            () = expiry(self.job.deadline()) => {
                let stop = Stop::new(self.env().deadlines.grace, None);
                self.job.request_stop(Stop { state: JobState::TimedOut, ..stop });
            }
        }
    }

    async fn stop(
        &self,
        work: &GuardedWork,
        stop: Stop,
        mut wait: impl FusedFuture<Output = Ending> + Unpin,
        mut natural: Option<Ending>,
    ) -> Conclusion {
        if self.job.record().recoverable {
            // So that the next host finishes the stop if this one dies.
            self.job.store_running(self.env(), STORING_AN_INTENT).await;
        }
        let limit = stop.grace.saturating_add(self.env().deadlines.stop);
        let mut overdue = pin!(expiry(deadline_in(limit)));
        let mut stopping = pin!(self.stop_work(work, stop.grace));
        let mut survivors: Option<Vec<String>> = None;
        while survivors.as_ref().is_none_or(|left| left.is_empty() && natural.is_none()) {
            tokio::select! {
                biased;
                ending = &mut wait, if natural.is_none() => natural = Some(ending),
                left = &mut stopping, if survivors.is_none() => survivors = Some(left),
                () = &mut overdue => {
                    let path = self.scope.path();
                    survivors.get_or_insert_with(|| vec![format!("{path} (no end in {limit:?})")]);
                    break;
                }
            }
        }
        let mut ending = natural.unwrap_or(Ending::new(stop.state));
        let survivors = survivors.unwrap_or_default();
        if survivors.is_empty() {
            ending.state = stop.state;
            ending.reason = stop.reason.map(str::to_owned).or(ending.reason);
        } else {
            ending.state = JobState::Failed;
            ending.reason = Some(format!("it could not be stopped: {}", survivors.join(", ")));
        }
        ending.survivors.extend(survivors);
        Conclusion::new(ending, stop.starts_turn)
    }

    /// Asks again whenever a later stop has a shorter grace.
    async fn stop_work(&self, work: &GuardedWork, mut grace: Duration) -> Vec<String> {
        loop {
            let hurried = self.job.grace_below(grace);
            grace = tokio::select! {
                biased;
                survivors = work.stop(grace) => return survivors,
                shorter = hurried => shorter,
            };
        }
    }
}
