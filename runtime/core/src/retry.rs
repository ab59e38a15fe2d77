use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::TryFutureExt;
use tokio::time::Instant;

use crate::schedule::{Progress, Rule};
use crate::tree::{Kind, Origin, role};
use crate::{Cause, Fiber, Name, Schedule, Scope};

/// A supervised body that ran for this long was healthy, unless its schedule says otherwise.
const HEALTHY_AFTER: Duration = Duration::from_secs(60);

/// One run through a schedule.
struct Pacer {
    schedule: Schedule,
    rule: Rule,
    repeats: u32,
    first_end: Option<Instant>,
    last_start: Duration,
}

impl Pacer {
    fn new(schedule: Schedule) -> Self {
        let rule = schedule.start();
        Self { schedule, rule, repeats: 0, first_end: None, last_start: Duration::ZERO }
    }

    /// Called when an attempt has ended.
    fn next_delay(&mut self, cause: Option<&Cause>) -> Option<Duration> {
        let ran_for = self.first_end.map(|first| first.elapsed().saturating_sub(self.last_start));
        if ran_for.zip(self.schedule.reset_after).is_some_and(|(ran, period)| ran >= period) {
            *self = Self::new(self.schedule.clone());
        }
        let elapsed = self.first_end.get_or_insert_with(Instant::now).elapsed();
        let Self { repeats, last_start, .. } = *self;
        let step = (self.rule)(&Progress { repeats, elapsed, last_start, cause })?;
        self.repeats = repeats.saturating_add(1);
        self.last_start = elapsed.saturating_add(step.delay);
        cause.inspect(|cause| step.hooks.iter().for_each(|hook| hook(cause, step.delay)));
        Some(step.delay)
    }
}

/// Yields even for no delay, so that a body which never waits can still be interrupted.
async fn pause(delay: Duration) {
    if delay.is_zero() { tokio::task::yield_now().await } else { tokio::time::sleep(delay).await }
}

impl Scope {
    /// Runs `body` until it succeeds or `schedule` stops, and gives the last attempt's result.
    ///
    /// Each attempt has a scope of its own, closed before the next begins. Only errors are retried:
    /// never a panic, an interruption, a refusal or a failed finalizer, and never a body that
    /// succeeded. Retried errors are logged at debug level, and become [notes](Cause::notes) if the
    /// retry is stopped. Dropping it is as safe as dropping a [`Scoped`](crate::Scoped).
    ///
    /// ```
    /// use scopetree::{Schedule, Scope};
    /// use std::{cell::Cell, time::Duration};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> anyhow::Result<()> {
    /// let app = Scope::root("app");
    /// let calls = &Cell::new(0);
    /// let backoff = Schedule::exponential(Duration::from_millis(100)).times(5);
    /// let reply = app.retry(backoff, async |_scope| {
    ///     calls.set(calls.get() + 1);
    ///     anyhow::ensure!(calls.get() == 3, "connection refused");
    ///     Ok("hello")
    /// });
    /// assert_eq!(reply.await?, "hello");
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn retry<F, Fut, T>(
        &self,
        schedule: Schedule,
        body: F,
    ) -> impl Future<Output = Result<T, Cause>> + use<F, Fut, T>
    where
        F: FnOnce(Scope) -> Fut + Clone,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        self.scoped_from(Origin::here("retry", Kind::Inline), |scope| {
            scope.run_attempts(schedule, body, |cause| {
                tracing::debug!(target: "scopetree", "an attempt failed: {cause}");
                cause.is_recoverable()
            })
        })
    }

    /// Forks a fiber that runs `body` again after each error or panic, until it succeeds or `schedule`
    /// stops.
    ///
    /// Each run has a scope of its own, closed before the next begins, and each failure is logged as
    /// a warning. After a run that lasted a minute the schedule [starts afresh](Schedule::reset_after).
    /// The fiber fails with the last run's failure if the schedule stops, or if that run was refused
    /// by a closed scope. A failed finalizer does not prevent a restart, but is kept for the result.
    ///
    /// ```
    /// use scopetree::{Schedule, Scope};
    /// use std::sync::{Arc, atomic::{AtomicU32, Ordering::Relaxed}};
    /// use std::time::Duration;
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> anyhow::Result<()> {
    /// let (app, runs) = (Scope::root("app"), Arc::new(AtomicU32::new(0)));
    /// let backoff = Schedule::exponential(Duration::from_millis(100)).times(10);
    /// let worker = app.supervise("worker", backoff, async move |_scope| {
    ///     anyhow::ensure!(runs.fetch_add(1, Relaxed) == 2, "connection lost");
    ///     Ok("done")
    /// });
    /// assert_eq!(worker.join().await?, "done");
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn supervise<F, Fut, T>(
        &self,
        name: impl Into<Name>,
        schedule: Schedule,
        body: F,
    ) -> Fiber<T>
    where
        F: FnOnce(Scope) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = anyhow::Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        let period = schedule.reset_after.unwrap_or(HEALTHY_AFTER);
        self.fork(name, move |scope: Scope| {
            scope.clone().run_attempts(schedule.reset_after(period), body, move |cause| {
                if cause.is_interrupted() || cause.is_only_refusals() {
                    return false;
                }
                tracing::warn!(target: "scopetree", "a supervised run failed: {cause}");
                cause.failed_finalizers().inspect(|cleanup| scope.node.record(cleanup));
                true
            })
        })
    }

    async fn run_attempts<F, Fut, T>(
        self,
        schedule: Schedule,
        body: F,
        may_retry: impl Fn(&Cause) -> bool,
    ) -> anyhow::Result<T>
    where
        F: FnOnce(Scope) -> Fut + Clone,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        let (mut pacer, has_succeeded) = (Pacer::new(schedule), &AtomicBool::new(false));
        loop {
            let body = body.clone();
            let watched = |scope| body(scope).inspect_ok(|_| has_succeeded.store(true, Relaxed));
            let attempt = self.scoped_from(self.attempt().with_role(role::TOLERATED), watched);
            let cause = match attempt.await {
                Ok(value) => return Ok(value),
                Err(cause) => cause,
            };
            let may_retry = !has_succeeded.load(Relaxed) && may_retry(&cause);
            let Some(delay) = may_retry.then(|| pacer.next_delay(Some(&cause))).flatten() else {
                self.node.forget_notes();
                return Err(cause.into());
            };
            pause(delay).await;
        }
    }

    /// Runs `body` until it fails or `schedule` stops, and gives the last attempt's result.
    ///
    /// Each attempt has a scope of its own, closed before the next begins. Dropping it is as safe as
    /// dropping a [`Scoped`](crate::Scoped).
    #[track_caller]
    pub fn repeat<F, Fut, T>(
        &self,
        schedule: Schedule,
        body: F,
    ) -> impl Future<Output = Result<T, Cause>> + use<F, Fut, T>
    where
        F: FnOnce(Scope) -> Fut + Clone,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        self.scoped_from(Origin::here("repeat", Kind::Inline), |scope: Scope| async move {
            let mut pacer = Pacer::new(schedule);
            loop {
                let attempt = scope.scoped_from(scope.attempt(), body.clone());
                let value = attempt.await?;
                let Some(delay) = pacer.next_delay(None) else { return Ok(value) };
                drop(value);
                pause(delay).await;
            }
        })
    }

    fn attempt(&self) -> Origin {
        Origin::at("attempt", Kind::Inline, self.node.location)
    }
}
