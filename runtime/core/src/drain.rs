//! Letting a scope's work finish, where a close would stop it.

use std::sync::Arc;
use std::time::Duration;

use crate::tree::{Node, Wait, flag};
use crate::{Cause, CloseError, Scope};

impl Scope {
    /// Waits until the scope's fibers, [`scoped`](Self::scoped) blocks and
    /// [uninterruptible](Self::uninterruptible) regions have finished, including any that are added
    /// meanwhile. The scope stays open.
    ///
    /// The error holds the failures that nobody has joined, which are then the caller's to handle.
    /// To stop waiting at the first one, make the scope [fail
    /// fast](crate::ScopeOptions::fail_fast). If a close of the scope cuts the work off, the error
    /// is an interruption.
    ///
    /// It does not wait for [child scopes](Self::child), which never end by themselves, for the
    /// watchers of [`close_on`](Self::close_on), or for the caller's own fiber. If two of the
    /// scope's own fibers both call it, they wait for each other. It is cancel safe.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let (done, mut uploaded) = tokio::sync::mpsc::channel(3);
    /// scopetree::scoped("uploads", async |scope| {
    ///     for file in ["a", "b", "c"] {
    ///         let done = done.clone();
    ///         scope.fork(file, async move |_| Ok(done.send(file).await?));
    ///     }
    ///     // Without this, the end of the block would interrupt them.
    ///     Ok(scope.join_all().await?)
    /// })
    /// .await?;
    /// assert_eq!(uploaded.recv_many(&mut Vec::new(), 3).await, 3);
    /// # Ok(())
    /// # }
    /// ```
    pub fn join_all(&self) -> impl Future<Output = Result<(), Cause>> + Send + use<> {
        let node = self.node.clone();
        async move {
            let mut stopped = Vec::new();
            until_idle(&node, &mut stopped).await;
            let interruption = || stopped.first().map(|child| child.interruption());
            node.take_failures().or_else(interruption).map_or(Ok(()), Err)
        }
    }

    /// Refuses new work, waits up to `limit` for the old to end, and then [closes](Self::close).
    ///
    /// It waits for what [`join_all`](Self::join_all) does, and first tells the scope's
    /// [graceful](Self::fork_graceful) fibers to stop. That work can still await calls on this scope,
    /// such as [`timeout`](Self::timeout), but cannot fork into it.
    ///
    /// Child scopes, and so sets and maps of fibers, are closed with no wait: drain them first. A fiber
    /// that never ends uses up the limit unless it is graceful, so keep such workers in another scope.
    ///
    /// The error names what had to be interrupted, and holds the failures of the close. The limit
    /// does not cover the cleanup. Dropping the future after its first poll requests the close.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() {
    /// let requests = scopetree::Scope::root("requests");
    /// for (name, seconds) in [("quick", 1), ("slow", 60)] {
    ///     requests.fork(name, async move |_| Ok(tokio::time::sleep(Duration::from_secs(seconds)).await));
    /// }
    /// let error = requests.drain_within(Duration::from_secs(10)).await.unwrap_err();
    /// assert_eq!(error.stragglers().len(), 1);
    /// assert_eq!(error.stragglers()[0].path(), "requests/slow");
    /// # }
    /// ```
    pub fn drain_within(
        &self,
        limit: Duration,
    ) -> impl Future<Output = Result<(), CloseError>> + Send + use<> {
        let scope = self.clone();
        async move {
            let scope = scope.close_on_drop();
            scope.node.change(flag::DRAINING, 0);
            let working = scope.node.working_children();
            let graceful = working.iter().filter(|child| child.flags() & TOLD == flag::GRACEFUL);
            graceful.for_each(|fiber| fiber.request_close(None));
            drop(working);
            let mut stopped = Vec::new();
            tokio::time::timeout(limit, until_idle(&scope.node, &mut stopped)).await.ok();
            stopped.extend(scope.node.working_children());
            let cut_off = CloseError::cut_off(limit, &stopped);
            match (cut_off, scope.close().await) {
                (Some(error), closed) => Err(error.with_cause(closed.err())),
                (None, closed) => closed.map_err(|cause| CloseError::failed(limit, cause)),
            }
        }
    }
}

/// Blocking work is graceful too, but somebody awaits its result, and a drain lets it finish.
const TOLD: u32 = flag::GRACEFUL | flag::RETURNS;

/// Adds to `stopped` the children that a close, or the end of their grace, has cut off.
async fn until_idle(node: &Arc<Node>, stopped: &mut Vec<Arc<Node>>) {
    loop {
        let working = node.working_children();
        if working.is_empty() {
            return;
        }
        for child in working {
            Wait::new(child.clone(), flag::CLOSED).await;
            if child.has(flag::INTERRUPTED) && child.has(flag::AWAITED | flag::STOPPING) {
                stopped.push(child);
            }
        }
    }
}
