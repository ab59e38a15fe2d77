use std::panic::Location;
use std::sync::Arc;

use crate::tree::{Finalizer, Kind, Origin};
use crate::{Cause, Exit, Fiber, Scope, scoped};

impl Scope {
    /// Registers async cleanup, to run once when the scope closes, before anything registered earlier.
    ///
    /// A finalizer is never interrupted, and runs although others fail or panic. It can call
    /// [`timeout`](Self::timeout) and the other combinators on this scope, and can fork inside a nested
    /// [`scoped`](crate::scoped()).
    ///
    /// On a scope that is already closing the finalizer still runs, and the error tells the caller that
    /// what it guards is going away. If the scope is fully closed, it runs at once in the background,
    /// owned by the nearest ancestor that is not.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let (report, outcome) = tokio::sync::oneshot::channel();
    /// let transfer = scopetree::scoped("transfer", async |scope| {
    ///     scope.defer(async |exit| {
    ///         report.send(if exit.is_success() { "commit" } else { "roll back" }).ok();
    ///         Ok(())
    ///     })?;
    ///     Err::<(), _>(anyhow::anyhow!("insufficient funds"))
    /// });
    /// assert!(transfer.await.is_err());
    /// assert_eq!(outcome.await, Ok("roll back"));
    /// # }
    /// ```
    #[inline]
    #[track_caller]
    pub fn defer<F, Fut>(&self, finalizer: F) -> Result<(), Cause>
    where
        F: FnOnce(Exit) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        self.node.defer(Finalizer::new(Location::caller(), finalizer))
    }

    /// Acquires a resource, and registers `release` as a [finalizer](Self::defer) for it.
    ///
    /// A closing scope drops `acquisition` unrun. If the scope starts closing meanwhile, the resource
    /// is released and the result is [closed](Cause::is_closed), never a released resource.
    ///
    /// Acquire the parts of a resource first, one after another. One acquired inside `acquisition` is
    /// newer than that acquisition, so a close would release it without waiting.
    ///
    /// # Cancel safety
    ///
    /// Once this has been polled, the acquisition is [uninterruptible](Self::uninterruptible): if the
    /// caller is dropped, the scope finishes it, and releases the resource when it closes.
    #[track_caller]
    pub fn acquire<A, R, F, Fut>(
        &self,
        acquisition: A,
        release: F,
    ) -> impl Future<Output = Result<Arc<R>, Cause>> + Send + use<A, R, F, Fut>
    where
        A: Future<Output = anyhow::Result<R>> + Send + 'static,
        R: Send + Sync + 'static,
        F: FnOnce(Arc<R>, Exit) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        self.clone().acquire_at(Location::caller(), acquisition, release)
    }

    async fn acquire_at<A, R, F, Fut>(
        self,
        location: &'static Location<'static>,
        acquisition: A,
        release: F,
    ) -> Result<Arc<R>, Cause>
    where
        A: Future<Output = anyhow::Result<R>> + Send + 'static,
        R: Send + Sync + 'static,
        F: FnOnce(Arc<R>, Exit) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let owner = self.node.clone();
        let region =
            self.fork_from(Origin::at("acquire", Kind::Region, location), move |_| async move {
                let resource = Arc::new(acquisition.await?);
                let held = resource.clone();
                owner.defer(Finalizer::new(location, move |exit| release(held, exit)))?;
                Ok(resource)
            });
        let resource = region.join().await?;
        if self.is_closing() { Err(self.node.refusal(location)) } else { Ok(resource) }
    }

    /// Acquires a resource, runs `body` with it in a child scope, and releases it before returning.
    ///
    /// If both the body and the release fail, the cause holds both. Dropping the future is as safe as
    /// dropping [`acquire`](Self::acquire) and a [`Scoped`](crate::Scoped).
    #[track_caller]
    pub fn bracket<A, R, U, UFut, T, F, Fut>(
        &self,
        acquisition: A,
        body: U,
        release: F,
    ) -> impl Future<Output = Result<T, Cause>> + use<A, R, U, UFut, T, F, Fut>
    where
        A: Future<Output = anyhow::Result<R>> + Send + 'static,
        R: Send + Sync + 'static,
        U: FnOnce(Scope, Arc<R>) -> UFut,
        UFut: Future<Output = anyhow::Result<T>>,
        F: FnOnce(Arc<R>, Exit) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let location = Location::caller();
        self.scoped("bracket", move |scope: Scope| async move {
            let resource = scope.clone().acquire_at(location, acquisition, release).await?;
            body(scope, resource).await
        })
    }

    /// Runs `work` to its end, whatever happens to the caller.
    ///
    /// A closing scope drops it unrun, unless the caller is one of that scope's own finalizers or
    /// uninterruptible regions.
    ///
    /// # Cancel safety
    ///
    /// The first poll moves `work` to a task that this scope owns. If the caller is then interrupted
    /// or dropped, the scope waits for the work in its turn and keeps a failure; a value is dropped.
    /// So put everything that must happen inside `work`, and nothing of it after the `.await`.
    #[track_caller]
    pub fn uninterruptible<Fut, T>(
        &self,
        work: Fut,
    ) -> impl Future<Output = Result<T, Cause>> + Send + use<Fut, T>
    where
        Fut: Future<Output = anyhow::Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        let (parent, origin) = (self.node.clone(), Origin::here("uninterruptible", Kind::Region));
        async move {
            let node = scoped::open(Some(parent.clone()), origin)?;
            Fiber::start(&parent, node, |_| work).join().await
        }
    }
}
