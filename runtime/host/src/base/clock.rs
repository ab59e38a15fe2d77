use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::FutureExt;
use futures::future::BoxFuture;
use pin_project_lite::pin_project;
use tokio::time::{Instant, Sleep};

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

/// A delay too long to represent is no deadline.
pub(crate) fn deadline_in(delay: Duration) -> Option<Instant> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    (delay < CENTURY).then(|| Instant::now() + delay)
}

/// Sleeps until `deadline`, and then lets what has already happened show itself (rule 3). So poll
/// it after the work that it limits.
pub(crate) async fn expiry(deadline: Option<Instant>) {
    let Some(deadline) = deadline else { return std::future::pending().await };
    tokio::time::sleep_until(deadline).await;
    catch_up(deadline).await;
}

/// A timer that fires late means that the host was suspended or starved. The news of work that
/// ended meanwhile may still be on its way through other tasks, and gets some time to arrive.
async fn catch_up(deadline: Instant) {
    const ROUNDING: Duration = Duration::from_millis(2);
    const LONGEST_CATCH_UP: Duration = Duration::from_millis(500);
    let late = deadline.elapsed().saturating_sub(ROUNDING);
    if !late.is_zero() {
        // In slices, so that a second suspension cannot use all of it up.
        for _ in 0..5 {
            tokio::time::sleep(late.saturating_mul(10).min(LONGEST_CATCH_UP) / 5).await;
        }
    }
    tokio::task::yield_now().await;
}

/// The result of `work`, unless `limit` [expires](expiry) first.
pub(crate) fn within<F: Future>(limit: Duration, work: F) -> Within<F> {
    Within { work, limit, timer: None, catch_up: None }
}

pin_project! {
    /// An `async fn` would have room for its work three times, at each of the levels where it is used.
    pub(crate) struct Within<F> {
        #[pin]
        work: F,
        limit: Duration,
        // Made only if the work has to wait.
        #[pin]
        timer: Option<Sleep>,
        catch_up: Option<BoxFuture<'static, ()>>,
    }
}

impl<F: Future> Future for Within<F> {
    type Output = Option<F::Output>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Poll::Ready(done) = this.work.poll(context) {
            return Poll::Ready(Some(done));
        }
        if this.timer.is_none() {
            this.timer.set(deadline_in(*this.limit).map(tokio::time::sleep_until));
        }
        let Some(mut timer) = this.timer.as_pin_mut() else { return Poll::Pending };
        ready!(timer.as_mut().poll(context));
        let catch_up = this.catch_up.get_or_insert_with(|| catch_up(timer.deadline()).boxed());
        catch_up.poll_unpin(context).map(|()| None)
    }
}
