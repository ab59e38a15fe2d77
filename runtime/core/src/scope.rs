use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::tree::{Admission, Kind, Node, Origin, Wait, context, flag};
use crate::{CancellationToken, Name};

/// A handle on a node of the tree, which owns fibers, child scopes and finalizers.
///
/// Handles are cheap to clone, and dropping one does nothing. A scope ends when its body does, when
/// it is [closed](Self::close), or when its turn comes in its parent's close.
///
/// # Order of a close
///
/// The body, if there is one, is dropped first. Then what the scope owns is stopped last in, first
/// out, each thing completely before the next; fibers that were forked one after another are stopped
/// together. So a child does not start closing, and can still take new work, until its turn.
///
/// ```
/// use scopetree::Scope;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> anyhow::Result<()> {
/// let app = Scope::root("app");
/// let database = app.child("database");
/// let server = app.child("server");
/// server.defer(async move |_| {
///     assert!(!database.is_closing(), "opened first, so closed last");
///     Ok(())
/// })?;
/// app.close().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Scope {
    pub(crate) node: Arc<Node>,
}

/// The owner of a tree, from [`Scope::root`]. It dereferences to its [`Scope`].
///
/// Dropping it [requests the close](Scope::request_close), which then runs in the background for as
/// long as the runtime does. Await [`close`](Scope::close) before `main` returns.
#[derive(Debug)]
#[must_use = "dropping a root closes it"]
pub struct RootScope(Scope);

impl Deref for RootScope {
    type Target = Scope;

    fn deref(&self) -> &Scope {
        &self.0
    }
}

impl Drop for RootScope {
    fn drop(&mut self) {
        self.0.request_close();
    }
}

/// How a scope reacts to failures and how it closes. Children do not inherit these.
#[derive(Clone, Copy, Default)]
#[must_use]
pub struct ScopeOptions {
    pub(crate) flags: u16,
}

impl ScopeOptions {
    /// The defaults: failures wait for the closer, and the close goes last in, first out.
    pub const fn new() -> Self {
        Self { flags: 0 }
    }

    /// Closes the scope as soon as one of its fibers fails or panics, joined or not, or a child scope
    /// ends with a failure that no caller is waiting for. That failure is the scope's exit.
    pub const fn fail_fast(self) -> Self {
        Self { flags: self.flags | flag::FAIL_FAST }
    }

    /// Stops everything that the scope owns at the same time, and waits for all of it.
    pub const fn parallel(self) -> Self {
        Self { flags: self.flags | flag::PARALLEL }
    }
}

impl fmt::Debug for ScopeOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScopeOptions")
            .field("fail_fast", &(self.flags & flag::FAIL_FAST != 0))
            .field("parallel", &(self.flags & flag::PARALLEL != 0))
            .finish()
    }
}

impl Scope {
    /// Starts a new tree, which belongs to the returned value and to no other scope.
    #[track_caller]
    pub fn root(name: impl Into<Name>) -> RootScope {
        Self::root_with(name, ScopeOptions::new())
    }

    /// [`root`](Self::root) with options.
    #[track_caller]
    pub fn root_with(name: impl Into<Name>, options: ScopeOptions) -> RootScope {
        RootScope(Self { node: Node::root(Origin::here(name, Kind::Plain).with(options)) })
    }

    /// Opens a scope that lives until it or this one is closed; dropping the handle does not close it.
    ///
    /// The child of a closing scope is born closed.
    #[inline]
    #[track_caller]
    pub fn child(&self, name: impl Into<Name>) -> Scope {
        self.child_with(name, ScopeOptions::new())
    }

    /// [`child`](Self::child) with options.
    #[inline]
    #[track_caller]
    pub fn child_with(&self, name: impl Into<Name>, options: ScopeOptions) -> Scope {
        self.child_from(Origin::here(name, Kind::Plain).with(options))
    }

    #[inline(always)]
    pub(crate) fn child_from(&self, origin: Origin) -> Scope {
        let (Ok(node) | Err(node)) = self.node.open(origin, Admission::WhileOpen);
        Self { node }
    }

    /// The name that the scope was given.
    pub fn name(&self) -> &str {
        self.node.name.as_str()
    }

    /// The names from the root down to this scope, joined by `/`.
    pub fn path(&self) -> String {
        self.node.path(usize::MAX)
    }

    /// Whether the scope has started closing, and so refuses new work. It stays true once closed.
    pub fn is_closing(&self) -> bool {
        self.node.has(flag::CLOSING)
    }

    /// Whether the scope and everything under it have ended.
    pub fn is_closed(&self) -> bool {
        self.node.has(flag::CLOSED)
    }

    /// Whether the calling code is run by a body or finalizer of this scope or of one below it.
    ///
    /// A task started with `tokio::spawn` or `spawn_blocking` is inside no scope.
    pub fn is_inside(&self) -> bool {
        context::is_inside(&self.node)
    }

    /// Resolves once the scope has started closing. It only observes, and is cancel safe.
    pub fn closing(&self) -> impl Future<Output = ()> + Send + Sync + Unpin + use<> {
        Wait::new(self.node.clone(), flag::CLOSING)
    }

    /// Resolves once the scope is fully closed. It only observes, and is cancel safe.
    ///
    /// A finalizer of this scope, or of one below it, would wait for itself for ever.
    pub fn closed(&self) -> impl Future<Output = ()> + Send + Sync + Unpin + use<> {
        Wait::new(self.node.clone(), flag::CLOSED)
    }

    /// A token that is cancelled when this scope starts closing.
    ///
    /// Cancelling it by hand affects neither the scope nor its other tokens; for that direction, see
    /// [`close_on`](Self::close_on).
    pub fn token(&self) -> CancellationToken {
        self.node.token()
    }

    /// Requests the close when `token` is cancelled. The watcher is a fiber of this scope.
    #[track_caller]
    pub fn close_on(&self, token: CancellationToken) {
        let scope = self.clone();
        self.fork("close_on", async move |_| {
            token.cancelled().await;
            scope.request_close();
            Ok(())
        });
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope")
            .field("path", &self.node.short_path())
            .field("state", &self.node.state())
            .finish()
    }
}
