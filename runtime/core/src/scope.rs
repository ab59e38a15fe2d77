use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use tokio::time::Instant;

use crate::tree::{Admission, Kind, Node, Origin, Wait, context, flag, role};
use crate::{CancellationToken, Cause, Name, ScopeOptions};

/// A node of the ownership tree. It owns fibers, child scopes and finalizers, and closing it stops
/// them all.
///
/// This is a handle: it is cheap to clone, and dropping it does nothing. A scope ends when its body
/// does, when it is [closed](Self::close), or when its parent's close reaches it.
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

/// Closes a scope when it is dropped, from [`Scope::close_on_drop`]. It dereferences to the scope.
#[derive(Debug)]
#[must_use = "dropping the guard closes its scope"]
pub struct CloseGuard {
    scope: Scope,
    is_armed: bool,
}

impl CloseGuard {
    /// Gives up the guard, and leaves the scope open.
    pub fn disarm(mut self) -> Scope {
        self.is_armed = false;
        self.scope.clone()
    }
}

impl Deref for CloseGuard {
    type Target = Scope;

    fn deref(&self) -> &Scope {
        &self.scope
    }
}

impl Drop for CloseGuard {
    fn drop(&mut self) {
        if self.is_armed {
            self.scope.request_close();
        }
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
        RootScope(Self {
            node: Node::root(Origin::here(name, Kind::Plain).with_role(options.role)),
        })
    }

    /// Opens a scope that lives until it or this one is closed; dropping the handle does not close it.
    ///
    /// The child of a closing scope is born closed.
    #[track_caller]
    pub fn child(&self, name: impl Into<Name>) -> Scope {
        self.child_with(name, ScopeOptions::new())
    }

    /// [`child`](Self::child) with options.
    #[track_caller]
    pub fn child_with(&self, name: impl Into<Name>, options: ScopeOptions) -> Scope {
        self.child_from(Origin::here(name, Kind::Plain).with_role(options.role))
    }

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
        self.fork_from(
            Origin::here("close_on", Kind::Fiber).with_role(role::WATCHER),
            async move |_| {
                token.cancelled().await;
                scope.request_close();
                Ok(())
            },
        );
    }

    /// The innermost scope whose body or finalizer is running the caller.
    ///
    /// It is `None` in a task started with `tokio::spawn` or `spawn_blocking`.
    pub fn current() -> Option<Scope> {
        context::current().map(|node| Self { node })
    }

    /// Makes `value` available to [`get`](Self::get) in this scope and in everything under it.
    ///
    /// It replaces this scope's earlier value of that type, and hides those of its ancestors. The
    /// scope drops it after its last finalizer; a closed scope drops it at once.
    ///
    /// ```
    /// use scopetree::Scope;
    ///
    /// struct RequestId(u32);
    ///
    /// fn request_id() -> Option<u32> {
    ///     Some(Scope::current()?.get::<RequestId>()?.0)
    /// }
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let request = Scope::root("request");
    /// request.provide(RequestId(7));
    /// assert_eq!(request.fork("lookup", async |_| Ok(request_id())).join().await?, Some(7));
    /// # Ok(())
    /// # }
    /// ```
    pub fn provide<T: Send + Sync + 'static>(&self, value: T) {
        self.node.provide(Arc::new(value));
    }

    /// The value of type `T` that this scope, or else its nearest ancestor, now
    /// [provides](Self::provide).
    pub fn get<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        self.node.get()
    }

    /// Calls `report` as soon as a fiber whose handle was dropped fails, in this scope or in a
    /// [child](Self::child) that does not [log failures](ScopeOptions::log_failures).
    ///
    /// The scope stays open, and its closer still gets the failure. `report` must not block, may
    /// be called more than once for a failure, and replaces an earlier one here or further up.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let app = scopetree::Scope::root("app");
    /// let (alarm, mut alarms) = tokio::sync::mpsc::channel(1);
    /// app.on_fiber_failure(move |cause| drop(alarm.try_send(cause.summary())));
    /// app.fork("compactor", async |_| Err::<(), _>(anyhow::anyhow!("disk full")));
    /// assert_eq!(alarms.recv().await.unwrap(), "disk full");
    /// # }
    /// ```
    pub fn on_fiber_failure(&self, report: impl Fn(&Cause) + Send + Sync + 'static) {
        self.node.watch_failures(Box::new(report));
    }

    /// When the earliest [`timeout`](Self::timeout) at or above this scope runs out.
    ///
    /// Timeouts outside a finalizer or an uninterruptible region cannot stop it, and so do not count.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tokio::time::Instant;
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> anyhow::Result<()> {
    /// let app = scopetree::Scope::root("app");
    /// let seen = app.timeout(Duration::from_secs(5), async |outer| {
    ///     Ok(outer.timeout(Duration::from_secs(60), async |inner| Ok(inner.deadline())).await?)
    /// });
    /// assert_eq!(seen.await?, Some(Instant::now() + Duration::from_secs(5)));
    /// # Ok(())
    /// # }
    /// ```
    pub fn deadline(&self) -> Option<Instant> {
        self.node.deadline()
    }

    /// A guard that [requests the close](Self::request_close) when it is dropped, to tie this scope
    /// to the life of a value. The parent waits for that close, and receives its failures.
    ///
    /// ```
    /// let app = scopetree::Scope::root("app");
    /// let cache = app.child("cache");
    /// drop(cache.close_on_drop());
    /// assert!(cache.is_closing());
    /// ```
    pub fn close_on_drop(&self) -> CloseGuard {
        CloseGuard { scope: self.clone(), is_armed: true }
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
