//! Running a node's body, then its close.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tracing::Span;

use super::{Closer, Kind, Node, Observer, context, flag};
use crate::{Cause, Scope};

pin_project! {
    #[project = StageRef]
    #[project_replace = StageOwned]
    enum Stage<F, Fut, T> {
        Unstarted { start: F },
        Running { #[pin] future: Fut },
        // Boxed, as most fibers own nothing and should not pay for the room.
        Closing { rest: Box<(Closer, Option<T>)> },
        Done,
    }
}

pin_project! {
    /// The driver of a node that has a body (invariant 5).
    pub(crate) struct Body<F, Fut, T> {
        // `None` only while it is lent to `context::enter`.
        node: Option<Arc<Node>>,
        #[pin]
        stage: Stage<F, Fut, T>,
    }

    impl<F, Fut, T> PinnedDrop for Body<F, Fut, T> {
        fn drop(this: Pin<&mut Self>) {
            if !matches!(this.stage, Stage::Done) {
                this.drop_early();
            }
        }
    }
}

#[inline]
fn held(node: &Option<Arc<Node>>) -> &Arc<Node> {
    node.as_ref().expect("the node is put back after each poll")
}

#[inline]
fn run_destructors(node: &mut Option<Arc<Node>>, code: impl FnOnce()) {
    if let Err(payload) = context::enter(node, code) {
        let node = held(node);
        node.record(&node.panic(payload, node.location));
    }
}

impl<F, Fut, T> Body<F, Fut, T> {
    #[inline]
    pub(crate) fn new(node: Arc<Node>, start: F) -> Self {
        Self { node: Some(node), stage: Stage::Unstarted { start } }
    }

    #[inline]
    pub(crate) fn node(&self) -> &Arc<Node> {
        held(&self.node)
    }

    /// Drops the closure or future inside its scope, keeping a panic from its destructors.
    #[inline]
    fn drop_user_code(self: Pin<&mut Self>) {
        let mut this = self.project();
        if std::mem::needs_drop::<(F, Fut)>() {
            run_destructors(this.node, || this.stage.set(Stage::Done));
        } else {
            this.stage.set(Stage::Done);
        }
    }

    #[inline]
    fn is_unseen(self: Pin<&mut Self>) -> bool {
        self.project().node.as_mut().is_some_and(Node::is_unseen)
    }

    /// Whether the result will be a success so far, once the body has ended and its cleanup has not.
    pub(crate) fn verdict(&self) -> Option<bool> {
        let Stage::Closing { rest } = &self.stage else { return None };
        Some(rest.1.is_some() && !self.node().has(flag::FAILED))
    }

    fn drop_early(mut self: Pin<&mut Self>) {
        let span = self.node().span();
        let _entered = span.as_deref().map(Span::enter);
        if self.as_mut().is_unseen() {
            self.node().set_observer(Observer::Nobody);
        } else {
            self.node().stop_observing();
            if let StageRef::Closing { rest } = self.as_mut().project().stage.project() {
                // The closer hands itself to a task.
                let value = rest.1.take();
                return self.node().dispose(value);
            }
            self.node().start_own_close();
        }
        self.as_mut().drop_user_code();
        if self.as_mut().is_unseen() {
            return;
        }
        let node = self.node();
        if node.end_body(flag::INTERRUPTED, None) {
            return;
        }
        // A task is dropped only with its runtime, which then cannot run the close either.
        if node.kind == Kind::Inline { node.hand_over() } else { node.abandon() }
    }
}

impl<F, Fut, T> Body<F, Fut, T>
where
    F: FnOnce(Scope) -> Fut,
    Fut: Future<Output = anyhow::Result<T>>,
{
    /// Resolves once the node is closed, with the body's value if it gave one.
    #[inline]
    pub(crate) fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        let span = self.node().span();
        let _entered = span.as_deref().map(Span::enter);
        if matches!(self.stage, Stage::Unstarted { .. } | Stage::Running { .. }) {
            let ending = ready!(self.as_mut().poll_user_code(cx));
            if matches!(ending, Some(Err(_))) {
                // Closing before the work is dropped keeps what it has opened in order.
                self.node().start_own_close();
            }
            self.as_mut().drop_user_code();
            let is_unseen = self.as_mut().is_unseen();
            let (value, is_closed) = match ending {
                Some(Ok(value)) if is_unseen => (Some(value), true),
                Some(Ok(value)) => (self.as_mut().keep(value), self.node().end_body(0, None)),
                Some(Err(cause)) => (None, self.node().end_body(0, Some(cause))),
                None => (None, self.node().end_body(flag::INTERRUPTED, None)),
            };
            if is_closed {
                return Poll::Ready(value);
            }
            let mut closer = Closer::new(self.node().clone());
            if Pin::new(&mut closer).poll(cx).is_ready() {
                return Poll::Ready(value);
            }
            self.project().stage.set(Stage::Closing { rest: Box::new((closer, value)) });
            return Poll::Pending;
        }
        let mut stage = self.project().stage;
        let StageRef::Closing { rest } = stage.as_mut().project() else {
            panic!("a scope's future was polled after it finished");
        };
        ready!(Pin::new(&mut rest.0).poll(cx));
        let value = rest.1.take();
        stage.set(Stage::Done);
        Poll::Ready(value)
    }

    /// Resolves to `None` if the body is to be interrupted.
    #[inline]
    fn poll_user_code(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<T, Cause>>> {
        let mut this = self.project();
        let flags = held(this.node).flags();
        if flags & flag::CLOSING != 0 {
            return Poll::Ready(None);
        }
        let is_unstarted = matches!(*this.stage, Stage::Unstarted { .. });
        let scope = is_unstarted.then(|| Scope { node: held(this.node).clone() });
        let polled = context::enter(this.node, || {
            if let Some(scope) = scope
                && let StageOwned::Unstarted { start } =
                    this.stage.as_mut().project_replace(Stage::Done)
            {
                this.stage.set(Stage::Running { future: start(scope) });
            }
            match this.stage.as_mut().project() {
                StageRef::Running { future } => future.poll(cx),
                _ => unreachable!("the body was started above"),
            }
        });
        let node = held(this.node);
        Poll::Ready(match polled {
            Ok(Poll::Pending) if flags & flag::PARKED != 0 || node.park(cx.waker()) => {
                return Poll::Pending;
            }
            Ok(Poll::Pending) => None,
            Ok(Poll::Ready(result)) => Some(result.map_err(|e| node.returned(e, node.location))),
            Err(payload) => Some(Err(node.panic(payload, node.location))),
        })
    }

    /// Drops a value that nobody can ask for now, so that its destructor runs before the close ends.
    #[inline]
    fn keep(self: Pin<&mut Self>, value: T) -> Option<T> {
        if !std::mem::needs_drop::<T>() || !self.node().is_observed_by(Observer::Nobody) {
            return Some(value);
        }
        run_destructors(self.project().node, || drop(value));
        None
    }
}

pin_project! {
    /// A body as the future of a task of its own.
    pub(crate) struct Task<F, Fut, T> {
        #[pin]
        body: Body<F, Fut, T>,
    }
}

impl<F, Fut, T> Task<F, Fut, T> {
    #[inline]
    pub(crate) fn new(node: Arc<Node>, start: F) -> Self {
        Self { body: Body::new(node, start) }
    }
}

impl<F, Fut, T> Future for Task<F, Fut, T>
where
    F: FnOnce(Scope) -> Fut,
    Fut: Future<Output = anyhow::Result<T>>,
{
    type Output = Option<T>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        self.project().body.poll(cx)
    }
}
