use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::tree::{Closer, Kind, Node, Observer, Wait, context, flag};
use crate::{Cause, CloseError, Scope};

impl Scope {
    /// Closes the scope, and waits until every fiber, finalizer and child scope under it has ended.
    ///
    /// The error holds the failures and panics of finalizers and of fibers that nobody joined; being
    /// interrupted by the close is not a failure. Any number of callers may close a scope, at any
    /// time: each waits, and each gets the same result.
    ///
    /// From [inside](Self::is_inside) the scope, waiting could never end, so this only requests the
    /// close and returns `Ok`. See [`Close`] for what dropping the future does.
    pub fn close(&self) -> Close {
        Close { unstarted: Some(self.node.clone()), exit: None, progress: None }
    }

    /// Like [`close`](Self::close), but finalizers see `cause` as their [`Exit`](crate::Exit), so that
    /// they can roll back. The cause is not part of the result, and is ignored if the scope is closing
    /// already.
    pub fn close_with(&self, cause: Cause) -> Close {
        Close { unstarted: Some(self.node.clone()), exit: Some(cause), progress: None }
    }

    /// Starts closing the scope, and does not wait. Failures go to the parent, or to a later `close`.
    ///
    /// This never runs a finalizer inline, so it can be called from `Drop` or under a lock.
    pub fn request_close(&self) {
        self.node.request_close(None);
    }

    /// Like [`close`](Self::close), but waits for at most `limit`.
    ///
    /// The limit bounds only the wait. What has not ended by then is named in the error, stays in the
    /// tree, and goes on closing in the same order. It is cancel safe in the same way as [`Close`].
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> anyhow::Result<()> {
    /// let app = scopetree::Scope::root("app");
    /// app.child("cache").defer(async |_| std::future::pending().await)?;
    /// let error = app.close_within(Duration::from_secs(5)).await.unwrap_err();
    /// assert_eq!(error.stragglers()[0].path(), "app/cache");
    /// # Ok(())
    /// # }
    /// ```
    pub fn close_within(
        &self,
        limit: Duration,
    ) -> impl Future<Output = Result<(), CloseError>> + Send + use<> {
        let scope = self.clone();
        async move {
            if scope.is_inside() {
                scope.request_close();
                return Ok(());
            }
            // The close runs on a task, so that a finalizer that blocks cannot hold up the timer.
            let mut close = Close::watching(scope.node.clone());
            scope.request_close();
            let result = match tokio::time::timeout(limit, &mut close).await {
                Ok(result) => result,
                Err(_) => match CloseError::overdue(&scope.node, limit) {
                    Some(error) => return Err(error),
                    None => close.await,
                },
            };
            result.map_err(|cause| CloseError::failed(limit, cause))
        }
    }
}

/// The future of [`Scope::close`].
///
/// # Cancel safety
///
/// The close starts on the first poll. From then on it finishes even if this future is dropped or
/// no longer polled: a task takes over, and failures go to the parent or to a later `close`.
#[must_use = "futures do nothing unless they are awaited; see `request_close`"]
pub struct Close {
    unstarted: Option<Arc<Node>>,
    exit: Option<Cause>,
    /// Set only if the first poll could not finish.
    progress: Option<Progress>,
}

struct Progress {
    closed: Wait,
    /// Kept only by a finalizer or a region, so that what the close runs is protected as they are.
    closer: Option<Closer>,
}

impl Close {
    fn watching(node: Arc<Node>) -> Self {
        observe(&node);
        let progress = Some(Progress { closed: Wait::new(node, flag::CLOSED), closer: None });
        Self { unstarted: None, exit: None, progress }
    }

    /// Takes the close as far as it goes without waiting. Gives the rest if the caller must run it.
    fn drive(node: &Arc<Node>, cx: &mut Context<'_>) -> Option<Closer> {
        if node.is_away_from_home() {
            node.close_in_background();
            return None;
        }
        let mut closer = Closer::new(node.clone());
        // A closer that is dropped unfinished moves to a task.
        (Pin::new(&mut closer).poll(cx).is_pending() && context::is_protected()).then_some(closer)
    }
}

/// A node with a body is observed by the owner of that body instead.
#[inline]
fn observe(node: &Node) {
    if node.kind == Kind::Plain {
        node.set_observer(Observer::Waiting);
    }
}

impl Future for Close {
    type Output = Result<(), Cause>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if let Some(node) = this.unstarted.take() {
            if context::is_inside(&node) {
                node.request_close(this.exit.as_ref());
                return Poll::Ready(Ok(()));
            }
            observe(&node);
            let is_driver = node.start_close(this.exit.as_ref());
            let closer = is_driver.then(|| Self::drive(&node, cx)).flatten();
            this.progress = Some(Progress { closed: Wait::new(node, flag::CLOSED), closer });
        } else if let Some(Progress { closer: Some(closer), .. }) = &mut this.progress {
            ready!(Pin::new(closer).poll(cx));
        }
        let progress = this.progress.as_mut().expect("a close was polled after it finished");
        ready!(Pin::new(&mut progress.closed).poll(cx));
        let result = progress.closed.node.deliver_close();
        this.progress = None;
        Poll::Ready(result)
    }
}

impl Drop for Close {
    fn drop(&mut self) {
        let node = self.progress.as_ref().map(|progress| &progress.closed.node);
        if let Some(node) = node.filter(|node| node.kind == Kind::Plain) {
            node.stop_observing();
        }
    }
}

impl fmt::Debug for Close {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Close").finish_non_exhaustive()
    }
}
