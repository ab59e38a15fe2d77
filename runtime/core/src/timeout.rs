use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use pin_project_lite::pin_project;
use tokio::task::coop;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::tree::{Kind, Moment, Origin};
use crate::{Cause, Scope};

/// The failure of a [`Scope::timeout`] that ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out after {limit:?}")]
pub struct TimedOut {
    limit: Duration,
}

impl TimedOut {
    /// The time that was allowed.
    pub fn limit(&self) -> Duration {
        self.limit
    }
}

impl Scope {
    /// Runs `body` in a child scope, and stops it with [`TimedOut`] if it takes longer than `limit`.
    ///
    /// It returns only after the body's cleanup, which the limit does not cover and which sees the
    /// timeout as its exit. Dropping it is as safe as dropping a [`Scoped`](crate::Scoped).
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() {
    /// let app = scopetree::Scope::root("app");
    /// let slow = app.timeout(Duration::from_secs(1), async |_| {
    ///     tokio::time::sleep(Duration::from_secs(60)).await;
    ///     Ok(())
    /// });
    /// assert!(slow.await.unwrap_err().is_timeout());
    /// # }
    /// ```
    #[track_caller]
    pub fn timeout<F, Fut, T>(
        &self,
        limit: Duration,
        body: F,
    ) -> impl Future<Output = Result<T, Cause>> + use<F, Fut, T>
    where
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        self.scoped_from(Origin::here("timeout", Kind::Inline), move |scope| {
            Timed::start(scope, Instant::now(), limit, body, || ())
        })
    }

    /// Like [`timeout`](Self::timeout), but runs out at `deadline`, so that several steps can share
    /// one limit.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tokio::time::{Instant, sleep};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() {
    /// let (app, deadline) = (scopetree::Scope::root("app"), Instant::now() + Duration::from_secs(3));
    /// let step = async |_| Ok(sleep(Duration::from_secs(2)).await);
    /// assert!(app.timeout_at(deadline, step).await.is_ok());
    /// assert!(app.timeout_at(deadline, step).await.is_err());
    /// # }
    /// ```
    #[track_caller]
    pub fn timeout_at<F, Fut, T>(
        &self,
        deadline: Instant,
        body: F,
    ) -> impl Future<Output = Result<T, Cause>> + use<F, Fut, T>
    where
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        self.scoped_from(Origin::here("timeout", Kind::Inline), move |scope| {
            let now = Instant::now();
            Timed::start(scope, now, deadline.saturating_duration_since(now), body, || ())
        })
    }

    /// Like [`timeout`](Self::timeout), but gives `None` if this very limit ran out and nothing else
    /// went wrong. A timeout inside the body stays an error.
    ///
    /// ```
    /// use std::{future::pending, time::Duration};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> anyhow::Result<()> {
    /// let app = scopetree::Scope::root("app");
    /// let reply: Option<String> = app.timeout_option(Duration::from_secs(1), |_| pending()).await?;
    /// assert_eq!(reply, None);
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn timeout_option<F, Fut, T>(
        &self,
        limit: Duration,
        body: F,
    ) -> impl Future<Output = Result<Option<T>, Cause>> + use<F, Fut, T>
    where
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        let (parent, origin) = (self.clone(), Origin::here("timeout", Kind::Inline));
        async move {
            let has_run_out = AtomicBool::new(false);
            let result = parent.scoped_from(origin, |scope| {
                Timed::start(scope, Instant::now(), limit, body, || {
                    has_run_out.store(true, Relaxed)
                })
            });
            match result.await {
                Err(cause) if has_run_out.load(Relaxed) && cause.count().all == 1 => Ok(None),
                result => result.map(Some),
            }
        }
    }
}

pin_project! {
    /// Fails without dropping its work, so that a panic in a destructor cannot hide the timeout.
    struct Timed<Fut, Hook> {
        #[pin]
        work: Fut,
        // Made only if the work has to wait, and boxed, as it is larger than most work.
        timer: Option<Pin<Box<Sleep>>>,
        // `None` is further away than a clock can count.
        deadline: Option<Moment>,
        limit: Duration,
        on_timeout: Hook,
    }
}

impl<Fut, Hook> Timed<Fut, Hook> {
    #[inline]
    fn start(
        scope: Scope,
        now: Instant,
        limit: Duration,
        body: impl FnOnce(Scope) -> Fut,
        on_timeout: Hook,
    ) -> Self {
        let deadline = Moment::at(now).after(limit);
        deadline.inspect(|&deadline| scope.node.set_deadline(deadline));
        Self { work: body(scope), timer: None, deadline, limit, on_timeout }
    }
}

impl<Fut: Future<Output = anyhow::Result<T>>, T, Hook: Fn()> Future for Timed<Fut, Hook> {
    type Output = anyhow::Result<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        if let Poll::Ready(result) = this.work.poll(cx) {
            return Poll::Ready(result);
        }
        let Some(deadline) = *this.deadline else { return Poll::Pending };
        let timer = this.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline.instant())));
        // Work that spends the task's whole budget must not silence the timer.
        ready!(coop::unconstrained(timer).poll_unpin(cx));
        (this.on_timeout)();
        Poll::Ready(Err(TimedOut { limit: *this.limit }.into()))
    }
}
