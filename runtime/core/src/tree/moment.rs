//! A point in time, in half the room of an `Instant`.

use std::cell::Cell;
use std::num::NonZeroI64;
use std::sync::LazyLock;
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
pub(super) struct Moment(NonZeroI64);

impl Moment {
    /// The nodes that one poll of a task makes share one reading of the clock.
    #[inline]
    pub(super) fn now() -> Self {
        let now = READ_IN_THIS_POLL.get().filter(|_| context::any(|_| true));
        let now = now.unwrap_or_else(Self::read);
        READ_IN_THIS_POLL.set(Some(now));
        now
    }

    #[inline]
    pub(super) fn begin_poll() {
        READ_IN_THIS_POLL.set(None);
    }

    fn read() -> Self {
        let instant = Instant::now();
        let nanos = |span: Duration| i64::try_from(span.as_nanos()).unwrap_or(i64::MAX);
        let offset = match instant.checked_duration_since(*EPOCH) {
            Some(since) => nanos(since).saturating_add(1),
            None => -nanos(*EPOCH - instant),
        };
        Self(NonZeroI64::new(offset).unwrap_or(NonZeroI64::MAX))
    }

    pub(super) fn instant(self) -> Instant {
        let nanos = self.0.get().unsigned_abs();
        if self.0.is_negative() {
            *EPOCH - Duration::from_nanos(nanos)
        } else {
            *EPOCH + Duration::from_nanos(nanos - 1)
        }
    }
}
