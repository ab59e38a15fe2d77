//! Which scopes the running code is inside.

use std::any::Any;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::rt::thread_local;
use super::{Node, flag};

thread_local! {
    /// The nodes whose bodies or finalizers are being polled on this thread, outermost first.
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro has no const form")]
    static ENTERED: RefCell<Vec<Arc<Node>>> = RefCell::new(Vec::new());
}

/// Runs user code inside the node and its span, and catches a panic.
///
/// The handle is lent to the thread-local stack and then put back, which saves two atomic
/// operations on each poll.
#[inline]
pub(super) fn enter<R>(
    node: &mut Option<Arc<Node>>,
    code: impl FnOnce() -> R,
) -> Result<R, Box<dyn Any + Send>> {
    let traced = node.as_ref().filter(|node| node.has(flag::TRACED));
    let _span = traced.and_then(|node| enter_span(node));
    // This fails only while the thread is exiting, and then the handle stays where it is.
    let lent = ENTERED.try_with(|entered| entered.borrow_mut().extend(node.take())).is_ok();
    let result = catch_unwind(AssertUnwindSafe(code));
    if lent {
        *node = ENTERED.with(|entered| entered.borrow_mut().pop());
    }
    result
}

#[cold]
fn enter_span(node: &Node) -> Option<Box<tracing::span::EnteredSpan>> {
    Some(Box::new(node.span()?.entered()))
}

/// The innermost node whose body or finalizer is running the caller.
pub(crate) fn current() -> Option<Arc<Node>> {
    ENTERED.try_with(|entered| entered.borrow().last().cloned()).ok().flatten()
}

/// Whether the caller is run by `scope` or by something below it.
pub(crate) fn is_inside(scope: &Node) -> bool {
    let is_below = |node: &Arc<Node>| {
        let levels = node.depth.checked_sub(scope.depth);
        let peer = levels.and_then(|levels| node.lineage().nth(levels as usize));
        peer.is_some_and(|peer| std::ptr::eq(peer, scope))
    };
    ENTERED.try_with(|entered| entered.borrow().iter().any(is_below)).unwrap_or(false)
}
