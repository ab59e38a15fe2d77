//! Work that is told to stop, where an ordinary fiber would be dropped.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, select};
use tokio::task::coop;
use tracing::Span;

use crate::tree::{Kind, Node, Origin, Wait, context, flag, open_awaited};
use crate::{CancellationToken, Cause, Fiber, Name, Scope};

impl Scope {
    /// Like [`fork`](Self::fork), but a close or an interruption first cancels the `stop` token,
    /// and drops the body only if it is still running `grace` later.
    ///
    /// Use it for servers that have their own graceful shutdown, such as axum's and tonic's. During
    /// the grace period, the fiber's own scope accepts work as usual, and the body can await calls
    /// on the closing scopes above it. A body that finishes in time keeps its result. One that is
    /// dropped ends as interrupted, with a warning. `stop` is also cancelled when the body ends.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let app = scopetree::Scope::root("app");
    /// let server = app.fork_graceful("server", Duration::from_secs(30), async |_scope, stop| {
    ///     stop.cancelled().await;
    ///     Ok("said goodbye")
    /// });
    /// app.close().await?;
    /// assert_eq!(server.join().await?, "said goodbye");
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn fork_graceful<F, Fut, T>(
        &self,
        name: impl Into<Name>,
        grace: Duration,
        body: F,
    ) -> Fiber<T>
    where
        F: FnOnce(Scope, CancellationToken) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        let origin = Origin::here(name, Kind::Fiber).with_flags(flag::GRACEFUL);
        self.fork_from(origin, move |scope| with_grace(scope, Some(grace), body))
    }

    /// Runs `work` on tokio's blocking pool, and makes this scope's close wait for it.
    ///
    /// A thread cannot be interrupted, so long work should look at `stop` now and then. It is
    /// cancelled when the scope closes or this future is dropped. A closing scope refuses as it does
    /// for [`uninterruptible`](Self::uninterruptible), and the same cancel safety holds.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let app = scopetree::Scope::root("app");
    /// let sum = app.blocking("sum", |stop| Ok((1..=100).take_while(|_| !stop.is_cancelled()).sum::<u32>()));
    /// assert_eq!(sum.await?, 5050);
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn blocking<N, F, T>(
        &self,
        name: N,
        work: F,
    ) -> impl Future<Output = Result<T, Cause>> + Send + use<N, F, T>
    where
        N: Into<Name>,
        F: FnOnce(CancellationToken) -> anyhow::Result<T> + Send + 'static,
        T: Send + 'static,
    {
        let origin = Origin::here(name, Kind::Fiber).with_flags(flag::GRACEFUL | flag::RETURNS);
        let parent = self.node.clone();
        async move {
            let fiber = Fiber::start(open_awaited(Some(parent), origin), |scope| {
                with_grace(scope, None, |scope, stop| on_thread(scope.node, move || work(stop)))
            });
            let _stop_if_dropped = fiber.scope().close_on_drop();
            fiber.join().await
        }
    }
}

/// The body of a `GRACEFUL` fiber. With no `grace`, it is never dropped.
async fn with_grace<F, Fut, T>(scope: Scope, grace: Option<Duration>, body: F) -> anyhow::Result<T>
where
    F: FnOnce(Scope, CancellationToken) -> Fut,
    Fut: Future<Output = anyhow::Result<T>>,
{
    let (node, stop) = (scope.node.clone(), CancellationToken::new());
    let _stop_at_end = stop.clone().drop_guard();
    let work = pin!(body(scope, stop.child_token()));
    let told = pin!(Wait::new(node.clone(), flag::STOPPING));
    let work = match select(told, work).await {
        Either::Left(((), work)) => work,
        Either::Right((result, _)) => return result,
    };
    stop.cancel();
    let Some(grace) = grace else { return work.await };
    // Work that spends the task's whole budget must not silence the timer.
    let overdue = pin!(coop::unconstrained(tokio::time::sleep(grace)));
    if let Either::Left((result, _)) = select(work, overdue).await {
        return result;
    }
    tracing::warn!(target: "scopetree", "{} did not stop within {grace:?}", node.short_path());
    node.change(0, flag::GRACEFUL);
    node.request_close(None);
    std::future::pending().await
}

async fn on_thread<T: Send + 'static>(
    node: Arc<Node>,
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let (span, mut inside) = (Span::current(), Some(node.clone()));
    let thread =
        tokio::task::spawn_blocking(move || span.in_scope(|| context::enter(&mut inside, work)));
    thread.await?.map_err(|payload| node.panic(payload, node.location))?
}
