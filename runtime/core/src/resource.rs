use std::panic::Location;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use tokio::sync::Mutex;
use tokio::task::coop;

use crate::tree::{Admission, Finalizer, Kind, Node, Origin, Task, context, open_awaited};
use crate::{Cause, Exit, Fiber, Scope};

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
        let origin = Origin::at("acquire", Kind::Region, location);
        let owner = self.clone();
        let opened = self.node.open(origin, Admission::WhileOpen);
        let resource = run_region(opened, move |_| async move {
            Ok(owner.keep_until_close(location, acquisition.await?, release))
        });
        self.unless_closing(location, resource.await?)
    }

    /// On a closing scope the resource is released all the same, and its caller is refused later.
    fn keep_until_close<R, F, Fut>(
        &self,
        location: &'static Location<'static>,
        resource: R,
        release: F,
    ) -> Arc<R>
    where
        R: Send + Sync + 'static,
        F: FnOnce(Arc<R>, Exit) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let resource = Arc::new(resource);
        let held = resource.clone();
        self.node.defer(Finalizer::new(location, move |exit| release(held, exit))).ok();
        resource
    }

    pub(crate) fn unless_closing<T>(
        &self,
        location: &'static Location<'static>,
        value: T,
    ) -> Result<T, Cause> {
        if self.is_closing() { Err(self.node.refusal(location)) } else { Ok(value) }
    }

    /// Like [`acquire`](Self::acquire), but the acquisition runs on the calling task, may borrow, and
    /// is dropped if the caller is or if the scope closes.
    ///
    /// Use it for a long wait that holds nothing until it succeeds, such as for a lock or a pool.
    ///
    /// ```
    /// use std::{sync::Arc, time::Duration};
    /// use tokio::sync::Semaphore;
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() {
    /// let (app, full) = (scopetree::Scope::root("app"), Arc::new(Semaphore::new(0)));
    /// let wait = app.timeout(Duration::from_secs(1), async |scope| {
    ///     let permit = async { Ok(full.acquire_owned().await?) };
    ///     Ok(scope.acquire_interruptible(permit, async |_permit, _exit| Ok(())).await?)
    /// });
    /// assert!(wait.await.unwrap_err().is_timeout());
    /// # }
    /// ```
    #[track_caller]
    pub fn acquire_interruptible<A, R, F, Fut>(
        &self,
        acquisition: A,
        release: F,
    ) -> impl Future<Output = Result<Arc<R>, Cause>> + use<A, R, F, Fut>
    where
        A: Future<Output = anyhow::Result<R>>,
        R: Send + Sync + 'static,
        F: FnOnce(Arc<R>, Exit) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let (owner, location) = (self.clone(), Location::caller());
        async move {
            if owner.is_closing() {
                return owner.refuse(location).await;
            }
            let origin = Origin::at("acquire", Kind::Inline, location);
            let acquired = owner.scoped_from(origin, |_| async {
                Ok(owner.keep_until_close(location, acquisition.await?, release))
            });
            owner.unless_closing(location, acquired.await?)
        }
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
        self.scoped_from(Origin::here("bracket", Kind::Inline), move |scope: Scope| async move {
            let resource = scope.clone().acquire_at(location, acquisition, release).await?;
            body(scope, resource).await
        })
    }

    /// Like [`bracket`](Self::bracket), but lends the resource to `body` as `&mut R` and gives it to
    /// `release` whole. The resource need not be `Sync`.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let (app, (done, flushed)) = (scopetree::Scope::root("app"), tokio::sync::oneshot::channel());
    /// let write = async |_scope, buffer: &mut String| Ok(buffer.push_str("hello"));
    /// let flush = async |buffer, _exit| done.send(buffer).map_err(anyhow::Error::msg);
    /// app.bracket_mut(async { Ok(String::new()) }, write, flush).await?;
    /// assert_eq!(flushed.await?, "hello");
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn bracket_mut<A, R, U, T, F, Fut>(
        &self,
        acquisition: A,
        body: U,
        release: F,
    ) -> impl Future<Output = Result<T, Cause>> + use<A, R, U, T, F, Fut>
    where
        A: Future<Output = anyhow::Result<R>> + Send + 'static,
        R: Send + 'static,
        U: AsyncFnOnce(Scope, &mut R) -> anyhow::Result<T>,
        F: FnOnce(R, Exit) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        // The body is dropped before the release runs, so the lock is never contended.
        const HELD: &str = "only the release takes the resource";
        self.bracket(
            async { Ok(Mutex::new(Some(acquisition.await?))) },
            |scope, slot| async move { body(scope, slot.lock().await.as_mut().expect(HELD)).await },
            |slot, exit| async move {
                let resource = slot.lock().await.take().expect(HELD);
                release(resource, exit).await
            },
        )
    }

    /// Opens a child scope and has `construct` fill it. Unless that succeeds, the child is closed
    /// again: before this returns or, if it is dropped, in the background.
    ///
    /// `construct` is given the child, and a scope that ends with the construction.
    pub(crate) async fn build_child<F, Fut, T>(
        &self,
        origin: Origin,
        construct: F,
    ) -> Result<(Scope, T), Cause>
    where
        F: FnOnce(Scope, Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        let location = origin.location;
        let mut rollback = Rollback(Some(self.child_from(origin)));
        let child = rollback.0.clone().expect("it was set above");
        if child.is_closing() {
            return self.refuse(location).await;
        }
        // Newer than the child, so that a close stops the construction before it releases anything.
        let building = Origin::at("build", Kind::Inline, location);
        let result = self.scoped_from(building, |builder| construct(child.clone(), builder)).await;
        rollback.0 = None;
        let cause = match result.and_then(|value| child.unless_closing(location, value)) {
            Ok(value) => return Ok((child, value)),
            Err(cause) => cause,
        };
        // Left with the scope during the rollback, in case this future is dropped meanwhile.
        if !child.is_closing() {
            child.node.record(&cause);
        }
        Err(match child.close_with(cause.clone()).await {
            Ok(()) => cause,
            Err(cleanup) => cause.and(&cleanup),
        })
    }

    /// Runs `work` to its end, whatever happens to the caller.
    ///
    /// A closing scope drops it unrun, unless the caller is part of a finalizer or a region that
    /// the scope is waiting for.
    ///
    /// # Cancel safety
    ///
    /// Once `work` has to wait, it moves to a task that this scope owns. If the caller is interrupted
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
        async move { run_region(open_awaited(Some(parent), origin), |_| work).await }
    }
}

/// Runs a region here if it needs no wait, as an idle pool's acquisition does. Otherwise it moves to a
/// task, so that it finishes although its caller is dropped or no longer polled.
async fn run_region<F, Fut, T>(opened: Result<Arc<Node>, Arc<Node>>, body: F) -> Result<T, Cause>
where
    F: FnOnce(Scope) -> Fut + Send + 'static,
    Fut: Future<Output = anyhow::Result<T>> + Send + 'static,
    T: Send + 'static,
{
    let Ok(node) = opened else { return Fiber::start(opened, body).join().await };
    let mut task = Box::pin(Task::new(node.clone(), body));
    let first_poll = || task.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    let Poll::Ready(value) = context::apart(first_poll) else {
        return Fiber::spawn(node, task).join().await;
    };
    node.release_handle();
    let result = node.deliver(value);
    if result.is_ok() {
        // A loop of regions must not keep its thread.
        coop::consume_budget().await;
    }
    result
}

/// Closes the scope of a construction that is dropped halfway.
struct Rollback(Option<Scope>);

impl Drop for Rollback {
    fn drop(&mut self) {
        if let Some(Scope { node }) = &self.0 {
            node.request_close(Some(&node.interruption()));
        }
    }
}
