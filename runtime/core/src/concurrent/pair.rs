//! Two branches of different types, polled fairly and with no allocation.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures::future::Either;
use pin_project_lite::pin_project;
use tokio::task::coop::has_budget_remaining;

use super::DecidedBy;
use crate::{Cause, Scope, Scoped};

pin_project! {
    pub(super) struct Pair<A, AFut, T, B, BFut, U> {
        #[pin]
        left: Option<Scoped<A, AFut, T>>,
        #[pin]
        right: Option<Scoped<B, BFut, U>>,
        decided_by: DecidedBy,
        is_right_first: bool,
    }
}

/// The result of one side.
pub(super) type Side<T, U> = Either<Result<T, Cause>, Result<U, Cause>>;

impl<A, AFut, T, B, BFut, U> Pair<A, AFut, T, B, BFut, U>
where
    A: FnOnce(Scope) -> AFut,
    AFut: Future<Output = anyhow::Result<T>>,
    B: FnOnce(Scope) -> BFut,
    BFut: Future<Output = anyhow::Result<U>>,
{
    pub(super) fn new(
        decided_by: DecidedBy,
        left: Scoped<A, AFut, T>,
        right: Scoped<B, BFut, U>,
    ) -> Self {
        Self { left: Some(left), right: Some(right), decided_by, is_right_first: false }
    }

    /// The next side to end, or `None` if both have ended or been stopped.
    pub(super) async fn next(mut self: Pin<&mut Self>) -> Option<Side<T, U>> {
        std::future::poll_fn(move |cx| self.as_mut().poll_next(cx)).await
    }

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Side<T, U>>> {
        let mut this = self.project();
        if this.left.is_none() && this.right.is_none() {
            return Poll::Ready(None);
        }
        let had_budget = has_budget_remaining();
        for is_right in [*this.is_right_first, !*this.is_right_first] {
            let (left, right) = (this.left.as_mut(), this.right.as_mut());
            let side = if is_right {
                poll_side(right, left, *this.decided_by, cx).map(Either::Right)
            } else {
                poll_side(left, right, *this.decided_by, cx).map(Either::Left)
            };
            if side.is_some() {
                return Poll::Ready(side);
            }
            if had_budget && !has_budget_remaining() {
                // Rule 5: this side has spent the task's budget, so the other gets the next one.
                *this.is_right_first = !is_right;
                cx.waker().wake_by_ref();
                break;
            }
        }
        Poll::Pending
    }
}

fn poll_side<F, Fut, T, Other>(
    mut side: Pin<&mut Option<Scoped<F, Fut, T>>>,
    mut other: Pin<&mut Option<Other>>,
    decided_by: DecidedBy,
    cx: &mut Context<'_>,
) -> Option<Result<T, Cause>>
where
    F: FnOnce(Scope) -> Fut,
    Fut: Future<Output = anyhow::Result<T>>,
{
    let mut branch = side.as_mut().as_pin_mut()?;
    if let Poll::Ready(result) = branch.as_mut().poll(cx) {
        side.set(None);
        return Some(result);
    }
    if decided_by.is_met_by(&branch) {
        other.set(None);
    }
    None
}
