use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::time::Instant;

use super::millis;

/// The time of day, in milliseconds since the Unix epoch.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Clock {
    System,
    /// Advances with tokio's clock, so that wakes fire while that is paused.
    #[cfg_attr(not(feature = "testing"), expect(dead_code))]
    Tokio {
        origin_ms: u64,
        origin: Instant,
    },
}

impl Clock {
    pub(crate) fn now_ms(self) -> u64 {
        match self {
            Self::System => unix_ms(SystemTime::now()),
            Self::Tokio { origin_ms, origin } => origin_ms + millis(origin.elapsed()),
        }
    }

    /// Sleeps in slices, since tokio's clock misses a suspend or a change of the system time.
    pub(crate) async fn sleep_until(self, at_ms: u64) {
        while let left @ 1.. = at_ms.saturating_sub(self.now_ms()) {
            tokio::time::sleep(Duration::from_millis(left.min(30_000))).await;
        }
    }
}

pub(crate) fn unix_ms(time: SystemTime) -> u64 {
    millis(time.duration_since(UNIX_EPOCH).unwrap_or_default())
}

/// Never ends without a deadline.
pub(crate) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// A delay too long to represent is no deadline.
pub(crate) fn deadline_in(delay: Duration) -> Option<Instant> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    (delay < CENTURY).then(|| Instant::now() + delay)
}
