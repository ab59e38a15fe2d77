use std::fmt;

use crate::tree::role;

/// How a scope reacts to failures and how it closes.
///
/// Children do not inherit these, except for [`fail_fast_deep`](Self::fail_fast_deep). Of the three
/// ways to react to a failure, the last that is chosen holds.
#[derive(Clone, Copy, Default)]
#[must_use]
pub struct ScopeOptions {
    pub(crate) role: u16,
}

impl ScopeOptions {
    /// The defaults: failures are kept until the scope is closed, and the close goes last in, first
    /// out.
    pub const fn new() -> Self {
        Self { role: 0 }
    }

    const fn on_failure(self, reaction: u16) -> Self {
        Self { role: self.role & role::PARALLEL | reaction }
    }

    /// Closes the scope as soon as one of its fibers fails or panics, joined or not, or a child scope
    /// ends with a failure that no caller is waiting for. That failure is the scope's exit.
    pub const fn fail_fast(self) -> Self {
        self.on_failure(role::FAIL_FAST)
    }

    /// Makes this scope and every scope under it [fail fast](Self::fail_fast), so that a fiber's
    /// failure at any depth closes them all.
    ///
    /// The failure stops climbing at a block or a combinator, whose caller is given it, and at a
    /// scope that [logs failures](Self::log_failures).
    ///
    /// ```
    /// use scopetree::{Scope, ScopeOptions};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let app = Scope::root_with("app", ScopeOptions::new().fail_fast_deep());
    /// app.child("storage").fork("compactor", async |_| Err::<(), _>(anyhow::anyhow!("disk full")));
    /// app.closed().await;
    /// assert_eq!(app.close().await.unwrap_err().summary(), "disk full");
    /// # }
    /// ```
    pub const fn fail_fast_deep(self) -> Self {
        self.on_failure(role::FAIL_FAST | role::DEEP)
    }

    /// Logs the failures and panics of fibers and child scopes, instead of returning them from the
    /// close. Use it for a server, where one bad connection is not a failure of the whole.
    ///
    /// Joining a fiber still returns its failure, and the close still returns those of the scope's
    /// own finalizers.
    ///
    /// ```
    /// use scopetree::{Scope, ScopeOptions};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let connections = Scope::root_with("connections", ScopeOptions::new().log_failures());
    /// connections.fork("client", async |_| Err::<(), _>(anyhow::anyhow!("reset by peer")));
    /// assert!(connections.join_all().await.is_ok() && connections.close().await.is_ok());
    /// # }
    /// ```
    pub const fn log_failures(self) -> Self {
        self.on_failure(role::LOG_ONLY)
    }

    /// Stops everything that the scope owns at the same time, and waits for all of it.
    ///
    /// Choose it for many child scopes that do not use each other: 200 of them, with 1 ms of cleanup
    /// each, take 200 ms to close in order. Neighbouring fibers stop together without it.
    pub const fn parallel(self) -> Self {
        Self { role: self.role | role::PARALLEL }
    }
}

impl fmt::Debug for ScopeOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScopeOptions")
            .field("fail_fast", &(self.role & role::FAIL_FAST != 0))
            .field("deep", &(self.role & role::DEEP != 0))
            .field("log_failures", &(self.role & role::LOG_ONLY != 0))
            .field("parallel", &(self.role & role::PARALLEL != 0))
            .finish()
    }
}
