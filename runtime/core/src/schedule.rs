use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::Cause;

/// When to go again, and when to give up, for [`retry`](crate::Scope::retry) and
/// [`repeat`](crate::Scope::repeat).
///
/// A schedule is a description with no state, so one can serve many calls. Each constructor goes on
/// for ever until it is bounded. Its clock starts when the first attempt ends.
///
/// ```
/// use scopetree::Schedule;
/// use std::time::Duration;
///
/// let backoff = Schedule::exponential(Duration::from_millis(100))
///     .max_delay(Duration::from_secs(10))
///     .jittered()
///     .times(8)
///     .while_error(|cause| cause.is_timeout());
/// ```
#[derive(Clone)]
#[must_use]
pub struct Schedule(Arc<Rule>);

/// Gives the delay before the next attempt, or `None` to stop.
type Rule = dyn Fn(&Progress<'_>) -> Option<Duration> + Send + Sync;

/// What a schedule decides from. Times count from the end of the first attempt.
pub(crate) struct Progress<'a> {
    pub(crate) repeats: u32,
    pub(crate) elapsed: Duration,
    pub(crate) last_start: Duration,
    pub(crate) cause: Option<&'a Cause>,
}

impl Schedule {
    fn new(rule: impl Fn(&Progress<'_>) -> Option<Duration> + Send + Sync + 'static) -> Self {
        Self(Arc::new(rule))
    }

    pub(crate) fn next_delay(&self, progress: &Progress<'_>) -> Option<Duration> {
        (self.0)(progress)
    }

    /// Goes again without waiting.
    pub fn immediate() -> Self {
        Self::spaced(Duration::ZERO)
    }

    /// Waits `delay` after each attempt ends.
    pub fn spaced(delay: Duration) -> Self {
        Self::new(move |_| Some(delay))
    }

    /// Starts an attempt once in each `period`. After an overrun the next attempt starts at once, and
    /// missed periods are not made up.
    pub fn fixed(period: Duration) -> Self {
        Self::new(move |progress| {
            let into_period = progress.last_start.as_nanos().checked_rem(period.as_nanos());
            let tick = progress.last_start - Duration::from_nanos_u128(into_period.unwrap_or(0));
            Some(tick.saturating_add(period).saturating_sub(progress.elapsed))
        })
    }

    /// Waits `first`, then twice as long each time.
    pub fn exponential(first: Duration) -> Self {
        Self::exponential_by(first, 2.0)
    }

    /// Waits `first`, then `factor` times as long each time. A factor that is negative or not a number
    /// counts as zero.
    pub fn exponential_by(first: Duration, factor: f64) -> Self {
        let factor = factor.max(0.0);
        Self::new(move |progress| Some(scale(first, factor.powf(progress.repeats.into()))))
    }

    /// Waits `first` twice, then the sum of the last two delays.
    pub fn fibonacci(first: Duration) -> Self {
        Self::new(move |progress| {
            // Even one nanosecond has saturated after this many steps.
            let steps = 0..progress.repeats.min(200);
            Some(steps.fold((first, first), |(a, b), _| (b, a.saturating_add(b))).0)
        })
    }

    /// Asks `delay`, which is given the number of repeats so far. `None` stops.
    pub fn from_fn(delay: impl Fn(u32) -> Option<Duration> + Send + Sync + 'static) -> Self {
        Self::new(move |progress| delay(progress.repeats))
    }

    /// Stops after `count` repeats, which makes `count + 1` attempts.
    pub fn times(self, count: u32) -> Self {
        self.only_if(move |progress| progress.repeats < count)
    }

    /// Stops once an attempt ends more than `limit` after the first one did. It interrupts nothing.
    pub fn within(self, limit: Duration) -> Self {
        self.only_if(move |progress| progress.elapsed <= limit)
    }

    /// Stops at a failure for which `should_retry` is false. It has no effect on `repeat`.
    pub fn while_error(
        self,
        should_retry: impl Fn(&Cause) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.only_if(move |progress| progress.cause.is_none_or(&should_retry))
    }

    /// Never waits longer than `limit`.
    pub fn max_delay(self, limit: Duration) -> Self {
        Self::new(move |progress| Some(self.next_delay(progress)?.min(limit)))
    }

    /// Multiplies each delay by a random factor from 0.8 to 1.2, so that clients drift apart.
    pub fn jittered(self) -> Self {
        Self::new(move |progress| {
            Some(scale(self.next_delay(progress)?, 0.8 + 0.4 * fastrand::f64()))
        })
    }

    /// Goes on while both schedules do, with the longer of their delays.
    pub fn and(self, other: Self) -> Self {
        Self::new(move |progress| Some(self.next_delay(progress)?.max(other.next_delay(progress)?)))
    }

    /// Goes on while either schedule does, with the shorter of their delays.
    pub fn or(self, other: Self) -> Self {
        Self::new(move |progress| {
            self.next_delay(progress).into_iter().chain(other.next_delay(progress)).min()
        })
    }

    fn only_if(self, test: impl Fn(&Progress<'_>) -> bool + Send + Sync + 'static) -> Self {
        Self::new(move |progress| test(progress).then(|| self.next_delay(progress)).flatten())
    }
}

fn scale(delay: Duration, factor: f64) -> Duration {
    if delay.is_zero() {
        return delay;
    }
    Duration::try_from_secs_f64(delay.as_secs_f64() * factor).unwrap_or(Duration::MAX)
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Schedule").finish_non_exhaustive()
    }
}
