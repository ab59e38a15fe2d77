use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use crate::tree::{Body, Kind, Node, Origin, open_awaited, role};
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
    Scoped::new(None, Origin::here(name, Kind::Inline).with_role(role::NAMED), body)
}

pin_project! {
    /// The future of [`scoped`] and [`Scope::scoped`]: a body, and the scope that it runs in.
    ///
    /// The scope opens on the first poll, and is closed by the time the future resolves. The result
    /// is the body's value only if nothing failed: not the body, nor a finalizer, nor a fiber that
    /// nobody joined. The scope has a `tracing` span under the caller's. Closing it or an ancestor
    /// interrupts the body.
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
        Refused { node: Arc<Node> },
        Done,
    }
}

impl<F, Fut, T> Scoped<F, Fut, T> {
    fn new(parent: Option<Arc<Node>>, origin: Origin, start: F) -> Self {
        Self { phase: Phase::Unopened { parent, origin, start } }
    }

    /// Whether the result will be a success, once the body has ended and its cleanup has not.
    pub(crate) fn verdict(&self) -> Option<bool> {
        let Phase::Open { body } = &self.phase else { return None };
        body.verdict()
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
            origin.role = options.role | role::NAMED;
        }
        self
    }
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
                phase.as_mut().project_replace(Phase::Done)
        {
            match open_awaited(parent, origin) {
                Ok(node) => phase.set(Phase::Open { body: Body::new(node, start) }),
                Err(node) => {
                    // Rule 1: a loop of refusals must not keep its thread.
                    phase.set(Phase::Refused { node });
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
            }
        }
        match phase.project() {
            PhaseRef::Open { mut body } => {
                let value = ready!(body.as_mut().poll(cx));
                Poll::Ready(body.node().deliver(value))
            }
            PhaseRef::Refused { node } => Poll::Ready(Err(node.refusal(node.location))),
            _ => panic!("a scope's future was polled after it finished"),
        }
    }
}

impl<F, Fut, T> fmt::Debug for Scoped<F, Fut, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scoped").finish_non_exhaustive()
    }
}

impl Scope {
    /// Runs `body` in a new child scope, on the calling task, and closes that scope before returning.
    ///
    /// A closing scope refuses, and the body is dropped unrun, unless the caller is part of a
    /// finalizer or an uninterruptible region that the scope is waiting for. The same goes for
    /// [`timeout`](Self::timeout) and the other combinators. See [`Scoped`] for the result and for what dropping does.
    #[track_caller]
    pub fn scoped<F, Fut, T>(&self, name: impl Into<Name>, body: F) -> Scoped<F, Fut, T>
    where
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        self.scoped_from(Origin::here(name, Kind::Inline).with_role(role::NAMED), body)
    }

    pub(crate) fn scoped_from<F, Fut, T>(&self, origin: Origin, body: F) -> Scoped<F, Fut, T>
    where
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        Scoped::new(Some(self.node.clone()), origin, body)
    }
}
