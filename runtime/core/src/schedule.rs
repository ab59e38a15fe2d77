use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::Cause;

/// When to try again and when to give up, for [`retry`](crate::Scope::retry),
/// [`repeat`](crate::Scope::repeat) and [`supervise`](crate::Scope::supervise).
///
/// A schedule has no state, so one can serve many calls. A new schedule never stops until you bound
/// it, for example with [`times`](Self::times). Its clock starts when the first attempt ends.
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
pub struct Schedule {
    start: Arc<dyn Fn() -> Rule + Send + Sync>,
    pub(crate) reset_after: Option<Duration>,
}

/// One run through a schedule. It gives the step to the next attempt, or `None` to stop.
pub(crate) type Rule = Box<dyn FnMut(&Progress<'_>) -> Option<Step> + Send + Sync>;

type Hook = Arc<dyn Fn(&Cause, Duration) + Send + Sync>;

pub(crate) struct Step {
    pub(crate) delay: Duration,
    /// They run only if the step is taken, and with its final delay.
    pub(crate) hooks: Vec<Hook>,
}

impl Step {
    fn join(mut self, other: Self, choose: fn(Duration, Duration) -> Duration) -> Self {
        self.hooks.extend(other.hooks);
        Self { delay: choose(self.delay, other.delay), ..self }
    }
}

/// What a schedule decides from. Times count from the end of the first attempt.
#[derive(Clone, Copy)]
pub(crate) struct Progress<'a> {
    pub(crate) repeats: u32,
    pub(crate) elapsed: Duration,
    pub(crate) last_start: Duration,
    pub(crate) cause: Option<&'a Cause>,
}

impl Schedule {
    fn new(delay: impl Fn(&Progress<'_>) -> Option<Duration> + Send + Sync + 'static) -> Self {
        let delay = Arc::new(delay);
        let start = move || -> Rule {
            let delay = delay.clone();
            Box::new(move |progress| Some(Step { delay: delay(progress)?, hooks: Vec::new() }))
        };
        Self { start: Arc::new(start), reset_after: None }
    }

    pub(crate) fn start(&self) -> Rule {
        (self.start)()
    }

    /// A schedule that decides with the help of this one.
    fn wrap(
        self,
        decide: impl Fn(&mut Rule, &Progress<'_>) -> Option<Step> + Send + Sync + 'static,
    ) -> Self {
        let (decide, reset_after) = (Arc::new(decide), self.reset_after);
        let start = move || -> Rule {
            let (mut inner, decide) = (self.start(), decide.clone());
            Box::new(move |progress| decide(&mut inner, progress))
        };
        Self { start: Arc::new(start), reset_after }
    }

    fn combine(self, other: Self, combine: fn(Rule, Rule) -> Rule) -> Self {
        let reset_after = self.reset_after.or(other.reset_after);
        Self { start: Arc::new(move || combine(self.start(), other.start())), reset_after }
    }

    fn map_delay(
        self,
        change: impl Fn(Duration, &Progress<'_>) -> Duration + Send + Sync + 'static,
    ) -> Self {
        self.wrap(move |inner, progress| {
            inner(progress).map(|step| Step { delay: change(step.delay, progress), ..step })
        })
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
        self.map_delay(move |delay, _| delay.min(limit))
    }

    /// Multiplies each delay by a random factor from 0.8 to 1.2, so that clients drift apart.
    ///
    /// The factor comes from the thread's `fastrand` generator, which a test can seed.
    pub fn jittered(self) -> Self {
        self.map_delay(|delay, _| scale(delay, 0.8 + 0.4 * fastrand::f64()))
    }

    /// Waits as long as the error asks for, such as in a `Retry-After` header. If `delay` gives
    /// `None`, this schedule's own delay holds. The schedule still decides when to stop.
    ///
    /// ```
    /// use scopetree::Schedule;
    /// use std::time::Duration;
    ///
    /// #[derive(Debug, thiserror::Error)]
    /// #[error("too many requests")]
    /// struct Throttled(Duration);
    ///
    /// let polite = Schedule::exponential(Duration::from_millis(100))
    ///     .delay_from_error(|cause| Some(cause.find::<Throttled>()?.0))
    ///     .max_delay(Duration::from_secs(60))
    ///     .times(5);
    /// ```
    pub fn delay_from_error(
        self,
        delay: impl Fn(&Cause) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        self.map_delay(move |own, progress| progress.cause.and_then(&delay).unwrap_or(own))
    }

    /// Calls `hook` with the failure and the delay, each time that this schedule leads to a retry.
    ///
    /// ```
    /// let noisy = scopetree::Schedule::immediate()
    ///     .on_retry(|cause, delay| eprintln!("{}; again in {delay:?}", cause.summary()))
    ///     .times(3);
    /// ```
    pub fn on_retry(self, hook: impl Fn(&Cause, Duration) + Send + Sync + 'static) -> Self {
        let hook: Hook = Arc::new(hook);
        self.wrap(move |inner, progress| {
            let mut step = inner(progress)?;
            step.hooks.push(hook.clone());
            Some(step)
        })
    }

    /// Starts the whole schedule afresh after an attempt that ran for at least `period`, so that a
    /// worker which was healthy for a day does not inherit an old backoff.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let restarts = scopetree::Schedule::exponential(Duration::from_secs(1))
    ///     .times(5)
    ///     .reset_after(Duration::from_secs(600));
    /// ```
    pub fn reset_after(self, period: Duration) -> Self {
        Self { reset_after: Some(period), ..self }
    }

    /// Goes on while both schedules do, with the longer of their delays.
    pub fn and(self, other: Self) -> Self {
        self.combine(other, |mut left, mut right| {
            Box::new(move |progress| Some(left(progress)?.join(right(progress)?, Duration::max)))
        })
    }

    /// Goes on while either schedule does, with the shorter of their delays.
    pub fn or(self, other: Self) -> Self {
        self.combine(other, |mut left, mut right| {
            Box::new(move |progress| {
                let steps = left(progress).into_iter().chain(right(progress));
                steps.reduce(|left, right| left.join(right, Duration::min))
            })
        })
    }

    /// Follows this schedule until it stops, and then `next` from its beginning.
    ///
    /// ```
    /// use scopetree::Schedule;
    /// use std::time::Duration;
    ///
    /// let eager_at_first = Schedule::immediate().times(2).then(Schedule::spaced(Duration::from_secs(5)));
    /// ```
    pub fn then(self, next: Self) -> Self {
        self.combine(next, |mut first, mut next| {
            let mut switch = None;
            Box::new(move |progress| {
                if switch.is_none()
                    && let Some(step) = first(progress)
                {
                    return Some(step);
                }
                let (repeats, elapsed) =
                    *switch.get_or_insert((progress.repeats, progress.elapsed));
                next(&Progress {
                    repeats: progress.repeats - repeats,
                    elapsed: progress.elapsed.saturating_sub(elapsed),
                    last_start: progress.last_start.saturating_sub(elapsed),
                    ..*progress
                })
            })
        })
    }

    fn only_if(self, test: impl Fn(&Progress<'_>) -> bool + Send + Sync + 'static) -> Self {
        self.wrap(move |inner, progress| test(progress).then(|| inner(progress)).flatten())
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
