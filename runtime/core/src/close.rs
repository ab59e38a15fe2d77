use std::fmt;
use std::panic::Location;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::tree::{Closer, Kind, Node, Observer, Seen, Wait, context, flag};
use crate::{Cause, NodeKind, NodeState, Scope};

/// How many stragglers a [`CloseError`] prints.
const STRAGGLERS_SHOWN: usize = 10;

impl Scope {
    /// Closes the scope, and waits until every fiber, finalizer and child scope under it has ended.
    ///
    /// The error holds the failures and panics of finalizers and of fibers that nobody joined; being
    /// interrupted by the close is not a failure. Any number of callers may close a scope, at any
    /// time: each waits, and each gets the same result.
    ///
    /// From [inside](Self::is_inside) the scope, waiting could never end, so this only requests the
    /// close and returns `Ok`. See [`Close`] for what dropping the future does.
    #[inline]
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
                Err(_) => match scope.overdue(limit) {
                    Some(error) => return Err(error),
                    None => close.await,
                },
            };
            result.map_err(|cause| CloseError { limit, stragglers: Vec::new(), cause: Some(cause) })
        }
    }

    /// What is left of the scope, unless it has closed after all.
    fn overdue(&self, limit: Duration) -> Option<CloseError> {
        let mut stragglers = Vec::new();
        let mut deepest_closing = None;
        let mut failures = Vec::new();
        self.node.walk(|seen| {
            if !seen.is_inline_finalizer {
                failures.extend(seen.node.failures_so_far());
            }
            if seen.is_running_code {
                stragglers.push(Straggler::new(&seen));
            } else if seen.state == NodeState::Closing {
                deepest_closing = Some(seen);
            }
        });
        if !stragglers.iter().any(Straggler::is_blocking) {
            stragglers.extend(deepest_closing.as_ref().map(Straggler::new));
        }
        stragglers.sort_by_key(|straggler| !straggler.is_blocking);
        let cause = failures.into_iter().reduce(|all, next| all.and(&next));
        (!self.is_closed()).then_some(CloseError { limit, stragglers, cause })
    }
}

/// The future of [`Scope::close`].
///
/// # Cancel safety
///
/// The close starts on the first poll. From then on it finishes even if this future is dropped: a
/// task takes over where it left off, and failures go to the parent or to a later `close`.
#[must_use = "futures do nothing unless they are awaited; see `request_close`"]
pub struct Close {
    unstarted: Option<Arc<Node>>,
    exit: Option<Cause>,
    /// Set only if the first poll could not finish.
    progress: Option<Progress>,
}

enum Progress {
    Driving(Closer),
    Watching(Wait),
}

impl Close {
    fn watching(node: Arc<Node>) -> Self {
        observe(&node);
        let progress = Some(Progress::Watching(Wait::new(node, flag::CLOSED)));
        Self { unstarted: None, exit: None, progress }
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Cause>> {
        let result = match self.progress.as_mut().expect("a close was polled after it finished") {
            Progress::Driving(closer) => ready!(Pin::new(closer).poll(cx)).deliver_close(),
            Progress::Watching(wait) => {
                ready!(Pin::new(&mut *wait).poll(cx));
                wait.node.deliver_close()
            }
        };
        self.progress = None;
        Poll::Ready(result)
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
        let Some(node) = this.unstarted.take() else { return this.resume(cx) };
        if context::is_inside(&node) {
            node.request_close(this.exit.as_ref());
            return Poll::Ready(Ok(()));
        }
        observe(&node);
        let mut lone = None;
        if !node.start_close_taking(this.exit.as_ref(), &mut lone) {
            this.progress = Some(Progress::Watching(Wait::new(node, flag::CLOSED)));
            return this.resume(cx);
        }
        let mut closer = Closer::new(node);
        let polled = closer.poll_first(lone, cx);
        if polled.is_pending() {
            this.progress = Some(Progress::Driving(closer));
        }
        polled.map(|node| node.deliver_close())
    }
}

impl Drop for Close {
    #[inline]
    fn drop(&mut self) {
        let node = match &self.progress {
            Some(Progress::Driving(closer)) => closer.target(),
            Some(Progress::Watching(wait)) => Some(&*wait.node),
            None => None,
        };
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

/// Why [`Scope::close_within`] did not end cleanly: it ran out of time, something failed, or both.
#[derive(Clone, Debug)]
pub struct CloseError {
    limit: Duration,
    stragglers: Vec<Straggler>,
    cause: Option<Cause>,
}

impl CloseError {
    /// What was still running at the deadline, with what held up the close first. It is empty if the
    /// close finished.
    pub fn stragglers(&self) -> &[Straggler] {
        &self.stragglers
    }

    /// What failed. After a missed deadline these are the failures so far, which the scope also keeps.
    pub fn cause(&self) -> Option<&Cause> {
        self.cause.as_ref()
    }
}

impl fmt::Display for CloseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.stragglers.is_empty() {
            write!(f, "still running {:?} after the close began:", self.limit)?;
            for straggler in self.stragglers.iter().take(STRAGGLERS_SHOWN) {
                write!(f, "\n  - {straggler}")?;
            }
            if self.stragglers.len() > STRAGGLERS_SHOWN {
                write!(f, "\n  - {} more not shown", self.stragglers.len() - STRAGGLERS_SHOWN)?;
            }
            if self.cause.is_some() {
                f.write_str("\n")?;
            }
        }
        self.cause.as_ref().map_or(Ok(()), |cause| cause.fmt(f))
    }
}

impl std::error::Error for CloseError {}

/// A body or finalizer that was still running at the deadline of a close.
#[derive(Clone, Debug)]
pub struct Straggler {
    path: String,
    location: &'static Location<'static>,
    kind: NodeKind,
    is_blocking: bool,
}

impl Straggler {
    fn new(seen: &Seen) -> Self {
        let is_blocking = seen.state == NodeState::Closing || seen.node.has(flag::AWAITED);
        Self {
            path: seen.node.short_path(),
            location: seen.location,
            kind: seen.kind,
            is_blocking: is_blocking || seen.is_inline_finalizer,
        }
    }

    /// Its path; for a finalizer, that of the scope which it cleans up. Only the last 32 names of a
    /// longer path are kept.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Where it was forked, opened or registered.
    pub fn location(&self) -> &'static Location<'static> {
        self.location
    }

    /// What sort of thing it is.
    pub fn kind(&self) -> NodeKind {
        self.kind
    }

    /// Whether the close was waiting for it. If not, its turn to stop had not come.
    pub fn is_blocking(&self) -> bool {
        self.is_blocking
    }
}

impl fmt::Display for Straggler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, location, kind, is_blocking } = self;
        let note = if *is_blocking { "" } else { ", not yet asked to stop" };
        write!(f, "{path} ({kind} at {}:{}{note})", location.file(), location.line())
    }
}
