use std::time::Duration;

use tokio::time::Instant;

use crate::schedule::Progress;
use crate::tree::{Kind, Origin};
use crate::{Cause, Schedule, Scope};

/// One run through a schedule.
struct Pacer {
    schedule: Schedule,
    repeats: u32,
    first_end: Option<Instant>,
    last_start: Duration,
}

impl Pacer {
    fn new(schedule: Schedule) -> Self {
        Self { schedule, repeats: 0, first_end: None, last_start: Duration::ZERO }
    }

    fn next_delay(&mut self, cause: Option<&Cause>) -> Option<Duration> {
        let elapsed = self.first_end.get_or_insert_with(Instant::now).elapsed();
        let Self { repeats, last_start, .. } = *self;
        let delay = self.schedule.next_delay(&Progress { repeats, elapsed, last_start, cause })?;
        self.repeats = repeats.saturating_add(1);
        self.last_start = elapsed.saturating_add(delay);
        Some(delay)
    }
}

/// Yields even for no delay, so that a body which never waits can still be interrupted.
async fn pause(delay: Duration) {
    if delay.is_zero() { tokio::task::yield_now().await } else { tokio::time::sleep(delay).await }
}

impl Scope {
    /// Runs `body` until it succeeds or `schedule` stops, and gives the last attempt's result.
    ///
    /// Each attempt has a scope of its own, closed before the next begins. Only errors are retried,
    /// never a panic or an interruption; those that are retried are logged at debug level. Dropping it
    /// is as safe as dropping a [`Scoped`](crate::Scoped).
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
        self.scoped("retry", |scope: Scope| async move {
            let mut pacer = Pacer::new(schedule);
            loop {
                let attempt = scope.scoped_from(scope.attempt(), body.clone());
                let cause = match attempt.await {
                    Ok(value) => return Ok(value),
                    Err(cause) => cause,
                };
                let delay = cause.is_recoverable().then(|| pacer.next_delay(Some(&cause)));
                let Some(delay) = delay.flatten() else { return Err(cause.into()) };
                tracing::debug!(target: "scopetree", "retrying in {delay:?} after: {cause}");
                pause(delay).await;
            }
        })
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
        self.scoped("repeat", |scope: Scope| async move {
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
