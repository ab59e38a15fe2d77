//! Calling code that the host does not control, and that may block or panic (rule 6).

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use futures::FutureExt;

/// Where work that may block runs, such as reading a directory.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Blocking {
    Pool,
    /// On the caller's thread, since a simulation must not depend on another thread's timing.
    #[cfg_attr(not(feature = "testing"), expect(dead_code))]
    Inline,
}

impl Blocking {
    /// `None` if `work` panicked, or the runtime is shutting down.
    pub(crate) async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        match self {
            Self::Pool => tokio::task::spawn_blocking(work).await.ok(),
            Self::Inline => contain("blocking work", work),
        }
    }
}

/// Runs `code`. If it panics, logs that under the name `what`, and gives `None`.
pub(crate) fn contain<T>(what: impl std::fmt::Display, code: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(code))
        .inspect_err(|panic| tracing::error!("{what} panicked: {}", panic_message(&**panic)))
        .ok()
}

/// Runs `code`, and turns its panic into an error that names `what`.
pub(crate) fn contain_async<T>(
    what: impl std::fmt::Display,
    code: impl Future<Output = anyhow::Result<T>>,
) -> impl Future<Output = anyhow::Result<T>> {
    AssertUnwindSafe(code).catch_unwind().map(move |result| {
        result.unwrap_or_else(|panic| anyhow::bail!("{what} panicked: {}", panic_message(&*panic)))
    })
}

/// Drops `value`, whose destructor must not take down the fiber that happens to hold it last.
pub(crate) fn dispose<T>(what: impl std::fmt::Display, value: T) {
    contain(format_args!("the destructor of {what}"), || drop(value));
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a value that is not text")
}
