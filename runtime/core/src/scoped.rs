use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;

use crate::tree::{Admission, Body, Kind, Node, Origin, context, flag};
use crate::{Cause, Name, Scope, ScopeOptions};

/// Runs `body` in a new scope, and closes that scope before returning.
///
/// Called from a body, a finalizer or an uninterruptible region, the new scope is a child of the one
/// that runs the caller, even if that is closing: this is how a finalizer forks. Anywhere else it is
/// a root. See [`Scoped`] for the result and for what dropping does.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> anyhow::Result<()> {
/// let words = vec!["may", "borrow"];
/// let count = scopetree::scoped("count", async |scope| {
///     scope.fork("ticker", async |_| std::future::pending::<anyhow::Result<()>>().await);
///     Ok(words.len())
/// })
/// .await?;
/// // The ticker has been stopped by now.
/// assert_eq!(count, 2);
/// # Ok(())
/// # }
/// ```
#[track_caller]
pub fn scoped<F, Fut, T>(name: impl Into<Name>, body: F) -> Scoped<F, Fut, T>
where
    F: FnOnce(Scope) -> Fut,
    Fut: Future<Output = anyhow::Result<T>>,
{
    Scoped::new(None, Origin::here(name, Kind::Inline), body)
}

pin_project! {
    /// A body and the scope around it, from [`scoped`] or [`Scope::scoped`].
    ///
    /// The scope opens on the first poll. When the future resolves, the scope is closed. The result
    /// is the body's value only if nothing went wrong: not in the body, nor in a finalizer, nor in a
    /// fiber that nobody joined. Closing the scope or an ancestor interrupts the body.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the body. Its cleanup still runs, also if it had already begun; the
    /// parent waits for that, and receives any failure. A future that is kept but no longer polled
    /// holds up its parent's close.
    #[must_use = "futures do nothing unless they are awaited"]
    pub struct Scoped<F, Fut, T> {
        #[pin]
        phase: Phase<F, Fut, T>,
    }
}

pin_project! {
    #[project = PhaseRef]
    #[project_replace = PhaseOwned]
    enum Phase<F, Fut, T> {
        Unopened { parent: Option<Arc<Node>>, origin: Origin, start: F },
        Open { #[pin] body: Body<F, Fut, T> },
        Refused,
    }
}

impl<F, Fut, T> Scoped<F, Fut, T> {
    fn new(parent: Option<Arc<Node>>, origin: Origin, start: F) -> Self {
        Self { phase: Phase::Unopened { parent, origin, start } }
    }

    /// Sets the options of the scope. It has no effect once the future has been polled.
    ///
    /// ```
    /// use scopetree::ScopeOptions;
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let nursery = scopetree::scoped("nursery", async |scope| {
    ///     scope.fork("worker", async |_| Err::<(), _>(anyhow::anyhow!("out of disk")));
    ///     std::future::pending::<anyhow::Result<()>>().await
    /// });
    /// let cause = nursery.options(ScopeOptions::new().fail_fast()).await.unwrap_err();
    /// assert_eq!(cause.summary(), "out of disk");
    /// # }
    /// ```
    pub fn options(mut self, options: ScopeOptions) -> Self {
        if let Phase::Unopened { origin, .. } = &mut self.phase {
            origin.options = options;
        }
        self
    }
}

/// Opens the node for a body that the caller awaits, under `parent` or else under whatever runs the caller.
pub(crate) fn open(parent: Option<Arc<Node>>, origin: Origin) -> Result<Arc<Node>, Cause> {
    let location = origin.location;
    let (parent, admission) = match (parent, context::current()) {
        (None, None) => return Ok(Node::root(origin)),
        (Some(parent), Some(current)) if is_protected_by(&current, &parent) => {
            (current, Admission::UntilClosed)
        }
        (Some(parent), _) => (parent, Admission::WhileOpen),
        (None, Some(current)) => (current, Admission::UntilClosed),
    };
    parent.open(origin, admission).map_err(|refused| refused.refusal(location))
}

/// Whether `current` is running a finalizer or an uninterruptible region of `scope`. What such code
/// opens on `scope` must be neither refused nor interrupted by the close that waits for it.
fn is_protected_by(current: &Arc<Node>, scope: &Arc<Node>) -> bool {
    if current.kind.is_shielded() {
        return current.parent.as_ref().is_some_and(|parent| Arc::ptr_eq(parent, scope));
    }
    Arc::ptr_eq(current, scope) && !current.has(flag::BODY)
}

impl<F, Fut, T> Future for Scoped<F, Fut, T>
where
    F: FnOnce(Scope) -> Fut,
    Fut: Future<Output = anyhow::Result<T>>,
{
    type Output = Result<T, Cause>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut phase = self.project().phase;
        if matches!(*phase, Phase::Unopened { .. })
            && let PhaseOwned::Unopened { parent, origin, start } =
                phase.as_mut().project_replace(Phase::Refused)
        {
            phase.set(Phase::Open { body: Body::new(open(parent, origin)?, start) });
        }
        let PhaseRef::Open { mut body } = phase.project() else {
            panic!("a scope's future was polled after it finished");
        };
        let value = ready!(body.as_mut().poll(cx));
        Poll::Ready(body.node().deliver(value))
    }
}

impl<F, Fut, T> fmt::Debug for Scoped<F, Fut, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scoped").finish_non_exhaustive()
    }
}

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
    /// Runs `body` in a new child scope, on the calling task, and closes that scope before returning.
    ///
    /// A closing scope refuses, and the body is dropped unrun, unless the caller is one of that
    /// scope's own finalizers or uninterruptible regions. The same goes for [`timeout`](Self::timeout)
    /// and the other combinators. See [`Scoped`] for the result and for what dropping does.
    #[track_caller]
    pub fn scoped<F, Fut, T>(&self, name: impl Into<Name>, body: F) -> Scoped<F, Fut, T>
    where
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        self.scoped_from(Origin::here(name, Kind::Inline), body)
    }

    pub(crate) fn scoped_from<F, Fut, T>(&self, origin: Origin, body: F) -> Scoped<F, Fut, T>
    where
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        Scoped::new(Some(self.node.clone()), origin, body)
    }

    /// Runs `body` in a child scope, and stops it with [`TimedOut`] if it takes longer than `limit`.
    ///
    /// It returns only after the body's cleanup, which the limit does not cover and which sees the
    /// timeout as its exit. Dropping it is as safe as dropping a [`Scoped`].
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
        self.scoped("timeout", move |scope: Scope| async move {
            let work = pin!(body(scope.clone()));
            tokio::time::timeout(limit, work).await.unwrap_or_else(|_| {
                // Closing before the work is dropped keeps what it has opened in order.
                scope.request_close();
                Err(TimedOut { limit }.into())
            })
        })
    }
}
