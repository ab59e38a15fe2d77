//! Which scopes the running code is inside.

use std::any::Any;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::{Node, flag};

#[cfg(not(scopetree_loom))]
thread_local! {
    /// The nodes whose bodies or finalizers are being polled on this thread, outermost first.
    static ENTERED: RefCell<Vec<Arc<Node>>> = const { RefCell::new(Vec::new()) };
}

#[cfg(scopetree_loom)]
loom::thread_local! {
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
    let lend = |entered: &RefCell<Vec<_>>| node.take().map(|node| entered.borrow_mut().push(node));
    let lent = matches!(ENTERED.try_with(lend), Ok(Some(())));
    let result = catch_unwind(AssertUnwindSafe(code));
    if lent {
        *node = ENTERED.try_with(|entered| entered.borrow_mut().pop()).ok().flatten();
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
#[inline]
pub(crate) fn is_inside(scope: &Node) -> bool {
    let is_in = |entered: &RefCell<Vec<Arc<Node>>>| {
        entered.borrow().iter().any(|node| is_at_or_below(node, scope))
    };
    ENTERED.try_with(is_in).unwrap_or(false)
}

/// Climbs from both nodes, so that the answer is quick for near relatives at any depth.
fn is_at_or_below(node: &Node, scope: &Node) -> bool {
    let mut above_scope = scope.lineage().skip(1);
    node.lineage()
        .find_map(|above_node| {
            if std::ptr::eq(above_node, scope) {
                return Some(true);
            }
            let other = above_scope.next()?;
            (std::ptr::eq(other, node) || std::ptr::eq(other, above_node)).then_some(false)
        })
        .unwrap_or(false)
}
