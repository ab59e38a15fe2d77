use std::fmt;

use futures::future::{Either, select};
use tokio::sync::oneshot;

use crate::tree::{Kind, Origin, flag};
use crate::{Cause, Fiber, Name, Scope};

/// Lets the body of a [`Scope::start`] say that it is ready.
pub struct Ready<R> {
    starter: oneshot::Sender<R>,
    scope: Scope,
}

impl<R> Ready<R> {
    /// Makes [`Scope::start`] return `value`. From then on the fiber is like any other.
    pub fn send(self, value: R) {
        self.scope.node.stop_returning();
        // A starter that has gone has also interrupted the fiber.
        self.starter.send(value).ok();
    }
}

impl<R> fmt::Debug for Ready<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ready").field(&self.scope).finish()
    }
}

impl Scope {
    /// Forks `body`, and waits until it reports that it is [ready](Ready::send). Returns the value
    /// that it sent, and the fiber.
    ///
    /// If the body fails before that, the error is returned here after the fiber's cleanup, and
    /// goes nowhere else: it does not close a [fail-fast](crate::ScopeOptions::fail_fast) scope. It
    /// is also an error if the body ends without being ready. Dropping the future interrupts the
    /// fiber.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let app = scopetree::Scope::root("app");
    /// let server = app.start("server", async |_scope, ready| {
    ///     ready.send(8080);
    ///     std::future::pending::<anyhow::Result<()>>().await
    /// });
    /// let (port, server) = server.await?;
    /// assert!(port == 8080 && !server.is_finished());
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn start<N, F, Fut, R, T>(
        &self,
        name: N,
        body: F,
    ) -> impl Future<Output = Result<(R, Fiber<T>), Cause>> + Send + use<N, F, Fut, R, T>
    where
        N: Into<Name>,
        F: FnOnce(Scope, Ready<R>) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<T>> + Send + 'static,
        R: Send + 'static,
        T: Send + 'static,
    {
        let origin = Origin::here(name, Kind::Fiber).with_flags(flag::RETURNS);
        let parent = self.clone();
        async move {
            let (starter, mut is_ready) = oneshot::channel();
            let fiber =
                parent.fork_from(origin, |scope| body(scope.clone(), Ready { starter, scope }));
            let scope = fiber.scope().close_on_drop();
            let sent = match select(&mut is_ready, scope.closed()).await {
                Either::Left((sent, _)) => sent.ok(),
                Either::Right(_) => is_ready.try_recv().ok(),
            };
            if let Some(value) = sent {
                scope.disarm();
                return Ok((value, fiber));
            }
            fiber.join().await?;
            let error = anyhow::anyhow!("the fiber ended without saying that it was ready");
            Err(scope.node.failure(error, scope.node.location))
        }
    }
}
