//! A finalizer: a closure that becomes its future in place, so that it takes one allocation.

use std::panic::Location;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::{Admission, Closer, Kind, Node, Origin, flag};
use crate::{Cause, Exit};

pub(crate) struct Finalizer(Pin<Box<dyn Finalize>>);

trait Finalize: Send {
    fn location(&self) -> &'static Location<'static>;

    /// The first call takes `exit` and starts the future. The last drops it, after setting `error`,
    /// so that a panic in a destructor cannot lose that.
    fn poll(
        self: Pin<&mut Self>,
        exit: &mut Option<Exit>,
        error: &mut Option<anyhow::Error>,
        cx: &mut Context<'_>,
    ) -> Poll<()>;

    /// Drops the closure or future, leaving nothing whose `Drop` could panic.
    fn clear(self: Pin<&mut Self>);
}

pin_project! {
    struct Staged<F, Fut> {
        location: &'static Location<'static>,
        start: Option<F>,
        #[pin]
        future: Option<Fut>,
    }
}

impl<F, Fut> Finalize for Staged<F, Fut>
where
    F: FnOnce(Exit) -> Fut + Send,
    Fut: Future<Output = anyhow::Result<()>> + Send,
{
    fn location(&self) -> &'static Location<'static> {
        self.location
    }

    fn poll(
        self: Pin<&mut Self>,
        exit: &mut Option<Exit>,
        error: &mut Option<anyhow::Error>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let mut this = self.project();
        if let Some((start, exit)) = this.start.take().zip(exit.take()) {
            this.future.set(Some(start(exit)));
        }
        if let Some(future) = this.future.as_mut().as_pin_mut() {
            *error = ready!(future.poll(cx)).err();
        }
        this.future.set(None);
        Poll::Ready(())
    }

    fn clear(self: Pin<&mut Self>) {
        let mut this = self.project();
        *this.start = None;
        this.future.set(None);
    }
}

impl Finalizer {
    pub(crate) fn new<F, Fut>(location: &'static Location<'static>, start: F) -> Self
    where
        F: FnOnce(Exit) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        Self(Box::pin(Staged { location, start: Some(start), future: None }))
    }

    pub(super) fn location(&self) -> &'static Location<'static> {
        self.0.location()
    }

    pub(super) fn poll(
        &mut self,
        exit: &mut Option<Exit>,
        error: &mut Option<anyhow::Error>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        self.0.as_mut().poll(exit, error, cx)
    }

    pub(super) fn clear(&mut self) {
        self.0.as_mut().clear();
    }

    /// Runs on a task, owned by `scope` or else by its nearest ancestor that is not closed.
    pub(super) fn spawn(self, scope: &Arc<Node>, exit: &Exit) {
        let origin = || Origin::at("finalizer", Kind::Finalizer, self.location());
        let owner = std::iter::successors(Some(scope), |node| node.parent.as_ref())
            .filter(|node| !node.has(flag::CLOSED))
            .find_map(|node| {
                node.open(origin().with_flags(flag::DRIVEN), Admission::UntilClosed).ok()
            });
        let node = owner.unwrap_or_else(|| Node::root(origin()));
        let home = scope.home();
        let mut state = node.lock();
        state.owned_mut().home = home;
        state.entries().push_finalizer(self);
        drop(state);
        let _already_the_driver = node.start_close(exit.cause());
        Closer::new(node).spawn();
    }
}

impl Node {
    /// Adds a finalizer. It runs in any case; the error says that the node was already closing.
    pub(crate) fn defer(self: &Arc<Self>, finalizer: Finalizer) -> Result<(), Cause> {
        self.prepare_to_own();
        let location = finalizer.location();
        let mut state = self.lock();
        let flags = self.flags();
        if flags & flag::CLOSED == 0 {
            self.set(&mut state, flag::USED, 0);
            state.entries().push_finalizer(finalizer);
            drop(state);
        } else {
            drop(state);
            finalizer.spawn(self, &self.exit());
        }
        if flags & flag::CLOSING == 0 { Ok(()) } else { Err(self.refusal(location)) }
    }
}
