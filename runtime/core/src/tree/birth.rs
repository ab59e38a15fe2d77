//! When a node was made, in half the room of an `Instant`.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::Instant;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Nanoseconds from `EPOCH`. Each paused runtime has a clock of its own, so it can be negative.
#[derive(Clone, Copy)]
pub(super) struct Birth(i64);

impl Birth {
    #[inline]
    pub(super) fn now() -> Self {
        let (epoch, now) = (*EPOCH, Instant::now());
        let nanos = |span: Duration| i64::try_from(span.as_nanos()).unwrap_or(i64::MAX);
        Self(now.checked_duration_since(epoch).map_or_else(|| -nanos(epoch - now), nanos))
    }

    pub(super) fn instant(self) -> Instant {
        let span = Duration::from_nanos(self.0.unsigned_abs());
        if self.0 < 0 { *EPOCH - span } else { *EPOCH + span }
    }
}
