use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use crate::refusal::YieldOnce;
use crate::tree::rt::JoinHandle;
use crate::tree::{Admission, Kind, Node, Observer, Origin, Standing, Task, context};
use crate::{Cause, Exit, Name, Scope};

/// A handle on work that runs on a task of its own, from [`Scope::fork`].
///
/// The fiber belongs to its scope, so dropping the handle does not stop it. Unless it is
/// [joined](Self::join), its failure is logged and returned to whoever closes that scope.
pub struct Fiber<T> {
    scope: Scope,
    task: TaskState<T>,
}

enum TaskState<T> {
    Started(JoinHandle<Option<T>>),
    Refused(YieldOnce),
    /// There was no runtime, or the result has been taken.
    Gone,
}

impl Scope {
    /// Starts `body` on a new task, in a scope of its own under this one.
    ///
    /// This never runs the body inline, so it can be called from `Drop` or under a lock. A closing
    /// scope drops the body unrun and gives a fiber that fails as [closed](Cause::is_closed).
    ///
    /// The task runs in the caller's `tracing` span, on the current tokio runtime or, from a thread
    /// outside any, on this scope's. With neither, the fiber ends as interrupted.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let app = scopetree::Scope::root("app");
    /// let answer = app.fork("answer", async |_scope| Ok(6 * 7));
    /// assert_eq!(answer.join().await?, 42);
    ///
    /// app.close().await?;
    /// let late = app.fork("late", async |_scope| Ok(()));
    /// assert!(late.join().await.unwrap_err().is_closed());
    /// # Ok(())
    /// # }
    /// ```
    #[inline]
    #[track_caller]
    pub fn fork<F, Fut, T>(&self, name: impl Into<Name>, body: F) -> Fiber<T>
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        self.fork_from(Origin::here(name, Kind::Fiber), body)
    }

    #[inline]
    pub(crate) fn fork_from<F, Fut, T>(&self, origin: Origin, body: F) -> Fiber<T>
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        Fiber::start(self.node.open(origin, Admission::WhileOpen), body)
    }
}

impl<T> Fiber<T> {
    /// Runs `body` in a node that has just been opened, or refused.
    #[inline]
    pub(crate) fn start<F, Fut>(opened: Result<Arc<Node>, Arc<Node>>, body: F) -> Self
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        match opened {
            Ok(node) => Self::spawn(node.clone(), Task::new(node, body)),
            Err(node) => {
                node.mark_refused();
                Self { scope: Scope { node }, task: TaskState::Refused(YieldOnce::new()) }
            }
        }
    }

    #[inline]
    pub(crate) fn spawn(
        node: Arc<Node>,
        task: impl Future<Output = Option<T>> + Send + 'static,
    ) -> Self
    where
        T: Send + 'static,
    {
        let task = node.spawn(task).map_or(TaskState::Gone, TaskState::Started);
        Self { scope: Scope { node }, task }
    }

    /// Waits until the fiber and its cleanup have ended, and gives its result.
    ///
    /// A failure that is returned here is the caller's to handle, and no longer the scope's.
    pub fn join(self) -> Join<T> {
        self.scope.node.set_observer(Observer::Waiting);
        Join { fiber: self }
    }

    /// Stops the fiber at its next `.await`, waits for its cleanup, and tells how it ended.
    ///
    /// A fiber that had already finished keeps its result. Since the exit is easy to ignore, a
    /// failure in it still goes to [`join`](Self::join) or else to the scope. From inside the fiber
    /// this only requests the interruption.
    ///
    /// It is cancel safe: once polled, the fiber stops whether or not anybody waits.
    pub fn interrupt(&self) -> impl Future<Output = Exit> + Send + use<T> {
        let (scope, is_refused) = (self.scope.clone(), matches!(self.task, TaskState::Refused(_)));
        async move {
            if is_refused {
                YieldOnce::new().await;
            }
            scope.request_close();
            if scope.is_inside() {
                return Exit(Some(scope.node.interruption()));
            }
            scope.closed().await;
            Exit(scope.node.outcome())
        }
    }

    /// Asks the fiber to stop at its next `.await`, and does not wait.
    pub fn request_interrupt(&self) {
        self.scope.request_close();
    }

    /// Whether the fiber and its cleanup have ended.
    pub fn is_finished(&self) -> bool {
        self.scope.is_closed()
    }

    /// Drops the handle, for a fiber that need not run if its scope is closing.
    pub(crate) fn into_scope(mut self) -> Scope {
        if matches!(self.task, TaskState::Refused(_)) {
            self.task = TaskState::Gone;
        }
        self.scope.clone()
    }

    /// The fiber's own scope, which its body was given.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }
}

impl<T> Drop for Fiber<T> {
    #[inline]
    fn drop(&mut self) {
        match self.task {
            TaskState::Started(_) => self.scope.node.stop_observing(),
            TaskState::Refused(_) => report_unseen_refusal(&self.scope.node),
            TaskState::Gone => {}
        }
        self.scope.node.release_handle();
    }
}

/// Nobody joined a fiber that was refused, so its work would be skipped in silence.
#[cold]
fn report_unseen_refusal(fiber: &Node) {
    let (Some(caller), Some(refusal)) = (context::current(), fiber.outcome()) else { return };
    match caller.standing() {
        Standing::BeingClosed => {}
        Standing::InFinalizer => caller.record(&refusal.as_failed_cleanup()),
        Standing::Open => tracing::warn!(target: "scopetree", "a fiber never ran: {refusal}"),
    }
}

impl<T> fmt::Debug for Fiber<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fiber").field(&self.scope).finish()
    }
}

/// The future of [`Fiber::join`].
///
/// # Cancel safety
///
/// It is `Unpin`, so `select!` can take `&mut join` without losing the result. Dropping it is like
/// dropping the [`Fiber`]: the work goes on, and a failure goes to the scope.
#[must_use = "futures do nothing unless they are awaited"]
pub struct Join<T> {
    pub(crate) fiber: Fiber<T>,
}

impl<T> Future for Join<T> {
    type Output = Result<T, Cause>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let fiber = &mut self.get_mut().fiber;
        let value = match &mut fiber.task {
            // The task catches panics, so it fails only when its runtime shuts down.
            TaskState::Started(task) => ready!(Pin::new(task).poll(cx)).ok().flatten(),
            TaskState::Refused(pause) => ready!(Pin::new(pause).poll(cx).map(|()| None)),
            TaskState::Gone => None,
        };
        fiber.task = TaskState::Gone;
        Poll::Ready(fiber.scope.node.deliver(value))
    }
}

impl<T> fmt::Debug for Join<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Join").field(&self.fiber.scope).finish()
    }
}
