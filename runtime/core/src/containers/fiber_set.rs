use std::fmt;

use futures::stream::{FuturesUnordered, StreamExt};

use crate::{Cause, CloseGuard, Join, Name, Scope};

/// Fibers whose results are taken in the order in which they end, like tokio's `JoinSet`.
///
/// The members stop together: when the set is dropped, or when its [scope](Self::scope) closes. A
/// failure that was not taken goes to that scope's closer. Results are kept until they are taken, so
/// for fibers whose values nobody needs, use a [child scope](Scope::child) and
/// [`join_all`](Scope::join_all).
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> anyhow::Result<()> {
/// let app = scopetree::Scope::root("app");
/// let mut squares = scopetree::FiberSet::new(&app, "squares");
/// for n in 1..=3 {
///     squares.fork("square", async move |_scope| Ok(n * n));
/// }
/// let mut sum = 0;
/// while let Some(square) = squares.join_next().await {
///     sum += square?;
/// }
/// assert_eq!(sum, 14);
/// # Ok(())
/// # }
/// ```
#[must_use = "dropping the set stops its fibers"]
pub struct FiberSet<T> {
    scope: CloseGuard,
    members: FuturesUnordered<Join<T>>,
}

impl<T> FiberSet<T> {
    /// An empty set, in a new child of `owner`.
    #[track_caller]
    pub fn new(owner: &Scope, name: impl Into<Name>) -> Self {
        Self { scope: owner.child(name).close_on_drop(), members: FuturesUnordered::new() }
    }

    /// Adds a fiber, as [`Scope::fork`] does. If the set is closing, its result is the refusal.
    #[track_caller]
    pub fn fork<F, Fut>(&mut self, name: impl Into<Name>, body: F)
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        // Not `join`: nobody may ever wait, so a failure must still be logged.
        self.members.push(Join { fiber: self.scope.fork(name, body) });
    }

    /// The result of the next member to end, or `None` if the set is empty. It is cancel safe.
    pub async fn join_next(&mut self) -> Option<Result<T, Cause>> {
        self.members.next().await
    }

    /// How many results have not been taken.
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// Whether every result has been taken.
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// The scope that owns the members. Close or drain it to stop them and wait.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }
}

impl<T> fmt::Debug for FiberSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FiberSet").field("scope", self.scope()).field("len", &self.len()).finish()
    }
}
