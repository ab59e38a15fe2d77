//! What the tests of the `scopetree` binary share.
//!
//! ```text
//! let sandbox = sandbox!();
//! let mut run = sandbox.run_script("[[step]]\nsay = 'hello'", &[]);
//! assert_eq!(run.until("text").await["text"], "hello");
//! assert_eq!(run.finish().await.code, Some(0));
//! sandbox.assert_nothing_left();
//! ```

pub mod mcp;
pub mod provider;
mod running;
mod sandbox;
mod terminal;

use std::time::Duration;

pub use rustix::process::Signal;

pub use self::running::{Finished, Running};
pub use self::sandbox::Sandbox;
pub use self::terminal::Terminal;

/// How long any one wait may take. Only a failing test ever waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A new [`Sandbox`]. It is a macro since Cargo tells only tests and benchmarks where a binary is.
#[macro_export]
macro_rules! sandbox {
    () => {
        $crate::Sandbox::new(env!("CARGO_BIN_EXE_scopetree-under-test"))
    };
}

/// Waits until `probe` finds something, for what has no event to wait on. Panics after [`PATIENCE`].
pub async fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = std::time::Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(std::time::Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
