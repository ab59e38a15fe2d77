//! A point in time, in half the room of an `Instant`.

use std::cell::Cell;
use std::num::NonZeroI64;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

use super::context;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

thread_local! {
    static READ_IN_THIS_POLL: Cell<Option<Moment>> = const { Cell::new(None) };
}

/// Nanoseconds from `EPOCH`, which reach for 292 years. Each paused runtime has a clock of its own,
/// so they can be negative. They skip zero, so that an `Option` takes no more room.
#[derive(Clone, Copy)]
pub(crate) struct Moment(NonZeroI64);

impl Moment {
    /// The nodes that one poll of a task makes share one reading of the clock.
    #[inline]
    pub(super) fn now() -> Self {
        let now = READ_IN_THIS_POLL.get().filter(|_| context::any(|_| true));
        let now = now.unwrap_or_else(|| Self::at(Instant::now()));
        READ_IN_THIS_POLL.set(Some(now));
        now
    }

    #[inline]
    pub(super) fn begin_poll() {
        READ_IN_THIS_POLL.set(None);
    }

    #[inline]
    pub(crate) fn at(instant: Instant) -> Self {
        let nanos = |span: Duration| i64::try_from(span.as_nanos()).unwrap_or(i64::MAX);
        let offset = match instant.checked_duration_since(*EPOCH) {
            Some(since) => nanos(since).saturating_add(1),
            None => -nanos(*EPOCH - instant),
        };
        Self(NonZeroI64::new(offset).unwrap_or(NonZeroI64::MAX))
    }

    /// `None` is further away than a moment can count.
    #[inline]
    pub(crate) fn after(self, span: Duration) -> Option<Self> {
        let sum = self.0.get().checked_add(i64::try_from(span.as_nanos()).ok()?)?;
        let passes_zero = self.0.is_negative() && sum >= 0;
        NonZeroI64::new(sum + i64::from(passes_zero)).map(Self)
    }

    pub(crate) fn instant(self) -> Instant {
        let nanos = self.0.get().unsigned_abs();
        if self.0.is_negative() {
            *EPOCH - Duration::from_nanos(nanos)
        } else {
            *EPOCH + Duration::from_nanos(nanos - 1)
        }
    }
}

/// A moment that is set before its node is shared, and so needs no lock or ordering.
#[derive(Default)]
pub(super) struct OnceMoment(AtomicI64);

impl OnceMoment {
    #[inline]
    pub(super) fn set(&self, moment: Moment) {
        self.0.store(moment.0.get(), Relaxed);
    }

    pub(super) fn get(&self) -> Option<Moment> {
        NonZeroI64::new(self.0.load(Relaxed)).map(Moment)
    }
}

#[cfg(all(test, not(scopetree_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_sum_is_exact_on_both_sides_of_the_epoch() {
        let nanos = Duration::from_nanos;
        for start in (0..6).map(|step| *EPOCH - nanos(3) + nanos(step)) {
            for span in (0..6).map(nanos) {
                assert_eq!(Moment::at(start).after(span).map(Moment::instant), Some(start + span));
            }
            assert!(Moment::at(start).after(Duration::MAX).is_none());
        }
    }
}
