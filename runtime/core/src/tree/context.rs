//! Which scopes the running code is inside.

use std::any::Any;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::moment::Moment;
use super::{Node, flag, role};

#[cfg(not(scopetree_loom))]
thread_local! {
    static ENTERED: RefCell<Entered> = const { RefCell::new(Entered::NONE) };
}

#[cfg(scopetree_loom)]
loom::thread_local! {
    static ENTERED: RefCell<Entered> = RefCell::new(Entered::NONE);
}

struct Entered {
    /// The nodes whose bodies or finalizers are being polled on this thread, outermost first.
    nodes: Vec<Arc<Node>>,
    /// How many of them the running code is [apart] from.
    hidden: usize,
}

impl Entered {
    const NONE: Self = Self { nodes: Vec::new(), hidden: 0 };
}

/// Runs `code`, which must not panic, as if it were on a task of its own.
#[inline]
pub(crate) fn apart<R>(code: impl FnOnce() -> R) -> R {
    let hide = |entered: &RefCell<Entered>| {
        let entered = &mut *entered.borrow_mut();
        std::mem::replace(&mut entered.hidden, entered.nodes.len())
    };
    let before = ENTERED.try_with(hide).unwrap_or(0);
    let result = code();
    let _ = ENTERED.try_with(|entered| entered.borrow_mut().hidden = before);
    result
}

/// Runs user code inside the node, and catches a panic.
///
/// The handle is lent to the thread-local stack and then put back, which saves two atomic
/// operations on each poll.
#[inline]
pub(crate) fn enter<R>(
    node: &mut Option<Arc<Node>>,
    code: impl FnOnce() -> R,
) -> Result<R, Box<dyn Any + Send>> {
    // This fails only while the thread is exiting, and then the handle stays where it is.
    let lend = |entered: &RefCell<Entered>| {
        let entered = &mut entered.borrow_mut().nodes;
        if entered.is_empty() {
            Moment::begin_poll();
        }
        node.take().map(|node| entered.push(node))
    };
    let lent = matches!(ENTERED.try_with(lend), Ok(Some(())));
    let result = catch_unwind(AssertUnwindSafe(code));
    if lent {
        *node = ENTERED.try_with(|entered| entered.borrow_mut().nodes.pop()).ok().flatten();
    }
    result
}

#[inline]
fn with_entered<R: Default>(read: impl FnOnce(&[Arc<Node>]) -> R) -> R {
    let visible = |entered: &RefCell<Entered>| {
        let entered = entered.borrow();
        read(&entered.nodes[entered.hidden..])
    };
    ENTERED.try_with(visible).unwrap_or_default()
}

/// The innermost node whose body or finalizer is running the caller.
pub(crate) fn current() -> Option<Arc<Node>> {
    with_entered(|entered| entered.last().cloned())
}

#[inline]
pub(super) fn is_current(node: &Node) -> bool {
    with_entered(|entered| entered.last().is_some_and(|current| std::ptr::eq(&**current, node)))
}

/// Whether any of the nodes that are running the caller passes the test.
#[inline]
pub(super) fn any(test: impl Fn(&Node) -> bool) -> bool {
    with_entered(|entered| entered.iter().any(|node| test(node)))
}

/// Whether the caller is part of a finalizer or a region.
pub(crate) fn is_protected() -> bool {
    any(|node| node.has_role(role::PROTECTED) || !node.has(flag::BODY))
}

/// Whether the caller is run by `scope` or by something below it.
#[inline]
pub(crate) fn is_inside(scope: &Node) -> bool {
    any(|node| is_at_or_below(node, scope))
}

/// Puts the caller's own node into the tree, if it is not there yet (invariant 7).
#[inline]
pub(super) fn link_current() {
    let unlinked = with_entered(|all| all.last().filter(|node| node.has(flag::UNLINKED)).cloned());
    if let Some(node) = unlinked {
        node.link(None);
    }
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
