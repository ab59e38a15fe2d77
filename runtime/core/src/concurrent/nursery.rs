use std::fmt;
use std::future::poll_fn;
use std::panic::Location;
use std::pin::pin;
use std::task::{Poll, ready};

use futures::future::{BoxFuture, Either, MapOk};
use futures::{FutureExt, TryFutureExt};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::coop;

use super::DecidedBy;
use super::branches::Branches;
use crate::tree::{Kind, Origin};
use crate::{Cause, Name, Scope};

type Child<'env> = BoxFuture<'env, anyhow::Result<()>>;
type Body<'env> = Box<dyn FnOnce(Scope) -> Child<'env> + Send + 'env>;
type Branch<'env, Fut, T> =
    Either<MapOk<Fut, fn(T) -> Option<T>>, MapOk<Child<'env>, fn(()) -> Option<T>>>;

/// Starts children that may borrow whatever outlives the call of [`Scope::nursery`].
///
/// A clone can be moved into a child, so that it starts further ones.
#[derive(Clone)]
pub struct Nursery<'env> {
    scope: Scope,
    waiting: UnboundedSender<(Origin, Body<'env>)>,
}

impl<'env> Nursery<'env> {
    /// Adds a child, in a scope of its own. It starts when the caller next waits.
    ///
    /// It fails as [closed](Cause::is_closed) once the nursery has ended or is being stopped.
    #[track_caller]
    pub fn spawn<F, Fut>(&self, name: impl Into<Name>, body: F) -> Result<(), Cause>
    where
        F: FnOnce(Scope) -> Fut + Send + 'env,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'env,
    {
        let (origin, location) = (Origin::here(name, Kind::Inline), Location::caller());
        let sent = self.waiting.send((origin, Box::new(|scope| body(scope).boxed())));
        sent.map_err(|_| self.scope.node.refusal(location))
    }
}

impl fmt::Debug for Nursery<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Nursery").field(&self.scope).finish()
    }
}

impl Scope {
    /// Runs `body` and the children that it [spawns](Nursery::spawn) concurrently, on the calling
    /// task, and gives the body's value when all have ended.
    ///
    /// Unlike fibers, the children may borrow, and are waited for. The first failure of any of them
    /// interrupts the rest. Dropping it is as safe as dropping a [`Scoped`](crate::Scoped).
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let app = scopetree::Scope::root("app");
    /// let mut pages = [1, 2, 3];
    /// let slots = pages.iter_mut();
    /// app.nursery("double", async |nursery| {
    ///     for page in slots {
    ///         nursery.spawn("page", async move |_scope| Ok(*page *= 2))?;
    ///     }
    ///     Ok(())
    /// })
    /// .await?;
    /// assert_eq!(pages, [2, 4, 6]);
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn nursery<'env, N, F, Fut, T>(
        &self,
        name: N,
        body: F,
    ) -> impl Future<Output = Result<T, Cause>> + use<'env, N, F, Fut, T>
    where
        N: Into<Name>,
        F: FnOnce(Nursery<'env>) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        self.group(name, Location::caller(), |group| async move {
            let (sender, mut waiting) = unbounded_channel();
            let nursery = Nursery { scope: group.clone(), waiting: sender };
            let mut running = Branches::new(DecidedBy::Failure);
            let origin = Origin::at("body", Kind::Inline, group.node.location);
            running.push(group.scoped_from(origin, start(Either::Left(|_| body(nursery)))));
            let mut value = None;
            let outcome = poll_fn(|cx| {
                loop {
                    // Unconstrained, so that no child waits unseen when the last one ends.
                    while !running.is_decided()
                        && let Poll::Ready(Some((origin, child))) =
                            pin!(coop::unconstrained(waiting.recv())).poll(cx)
                    {
                        running.push(group.scoped_from(origin, start(Either::Right(child))));
                    }
                    // Children that spawn others and never wait must not keep the thread.
                    let unit = ready!(coop::poll_proceed(cx));
                    match ready!(running.poll_next(cx)) {
                        Some((_, result)) => value = result?.or(value.take()),
                        None if waiting.is_closed() && waiting.is_empty() => {
                            return Poll::Ready(Ok(()));
                        }
                        None => waiting.close(),
                    }
                    unit.made_progress();
                }
            });
            let outcome = outcome.await;
            let (value, _) = group.keep_if(outcome, (value, waiting))?;
            value.ok_or_else(|| group.node.interruption().into())
        })
    }
}

/// The body and the children as branches of one type. Only the body has a value.
fn start<'env, F, Fut, T>(
    branch: Either<F, Body<'env>>,
) -> impl FnOnce(Scope) -> Branch<'env, Fut, T>
where
    F: FnOnce(Scope) -> Fut,
    Fut: Future<Output = anyhow::Result<T>>,
{
    |scope| match branch {
        Either::Left(body) => Either::Left(body(scope).map_ok(Some as _)),
        Either::Right(child) => Either::Right(child(scope).map_ok((|()| None) as _)),
    }
}
