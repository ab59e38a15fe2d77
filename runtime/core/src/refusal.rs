//! A refusal yields before it returns, so that no loop can spin on a closing scope.

use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::{Cause, Scope};

/// Goes to the back of the queue once, on any executor.
pub(crate) struct YieldOnce {
    has_yielded: bool,
}

impl YieldOnce {
    pub(crate) fn new() -> Self {
        Self { has_yielded: false }
    }
}

impl Future for YieldOnce {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if std::mem::replace(&mut self.has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Scope {
    pub(crate) async fn refuse<T>(&self, at: &'static Location<'static>) -> Result<T, Cause> {
        YieldOnce::new().await;
        Err(self.node.refusal(at))
    }
}
