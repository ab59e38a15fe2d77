//! Structured concurrency for tokio: nothing outlives its owner, and no failure is lost.
//!
//! A [`Scope`] owns *fibers* (tokio tasks), child scopes and *finalizers* (async cleanup). Closing
//! it stops the work and runs the cleanup, last in, first out, and waits until all of it has ended.
//! The code that runs in a scope, its *body*, is plain `async` Rust that returns
//! [`anyhow::Result`]. Errors, panics and interruptions come back as a [`Cause`].
//!
//! ```
//! use std::time::Duration;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> anyhow::Result<()> {
//! let total = scopetree::scoped("report", async |scope| {
//!     let rows = scope
//!         .acquire(async { Ok(vec![1, 2, 3]) }, async |_rows, exit| {
//!             println!("released; success: {}", exit.is_success());
//!             Ok(())
//!         })
//!         .await?;
//!     let sum = scope.fork("sum", async move |_| Ok(rows.iter().sum::<i32>()));
//!     let extra = scope.timeout(Duration::from_secs(5), async |_| Ok(4)).await?;
//!     Ok(sum.join().await? + extra)
//! })
//! .await?;
//! assert_eq!(total, 10);
//! # Ok(())
//! # }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Own things for the length of a block | [`scoped()`], [`Scope::scoped`] |
//! | Own things for the life of a value | [`Scope::root`], [`Scope::child`] |
//! | Run work concurrently | [`Scope::fork`], [`Scope::all`], [`Scope::for_each`], [`Scope::race`], [`Scope::nursery`] |
//! | Clean up | [`Scope::defer`], [`Scope::acquire`], [`Scope::bracket`] |
//! | Stop | [`Scope::close`], [`Scope::close_within`], [`Scope::timeout`], [`Fiber::interrupt`] |
//! | Try again | [`Scope::retry`], [`Scope::repeat`], [`Scope::supervise`], [`Schedule`] |
//! | Run a server | [`Scope::start`], [`Scope::fork_graceful`], [`Scope::blocking`], [`Scope::drain_within`] |
//! | Keep many of a kind | [`FiberSet`], [`FiberMap`], [`SharedMap`], [`Replaceable`] |
//! | Pass context down | [`Scope::provide`], [`Scope::current`], [`Scope::deadline`] |
//! | Wire services | [`Layer`], [`Services`] |
//! | See what runs | [`Scope::snapshot`] |
//!
//! # Limits
//!
//! Interruption happens at an `.await`, so code that never yields cannot be stopped. Finalizers do
//! not run if the tokio runtime is dropped first, or if the future or [`RootScope`] that owns a
//! scope is leaked with [`std::mem::forget`].
//!
//! # Cargo features
//!
//! - `serde`: `Serialize` and `Deserialize` for [`Snapshot`].
//! - `signal`: `Scope::close_on_signal`.

#![forbid(unsafe_code)]

mod cause;
mod close;
mod close_error;
mod concurrent;
mod containers;
mod drain;
mod exit;
mod fiber;
mod graceful;
mod layer;
mod name;
mod options;
mod reason;
mod refusal;
mod resource;
mod retry;
mod schedule;
mod scope;
mod scoped;
mod services;
#[cfg(feature = "signal")]
mod signal;
mod snapshot;
mod start;
mod stream;
mod timeout;
mod tree;

pub use cause::{Catch, Cause};
pub use close::Close;
pub use close_error::{CloseError, Straggler};
pub use concurrent::Nursery;
pub use containers::{AtCapacity, FiberMap, FiberSet, Replaceable, SharedMap, SharedMapOptions};
pub use exit::Exit;
pub use fiber::{Fiber, Join};
pub use layer::{DependencyCycle, Layer, SharedLayer};
pub use name::Name;
pub use options::ScopeOptions;
pub use reason::{Reason, ReasonKind, Refusal};
pub use schedule::Schedule;
pub use scope::{CloseGuard, RootScope, Scope};
pub use scoped::{Scoped, scoped};
pub use services::{MissingService, Services};
#[cfg(feature = "signal")]
pub use signal::Signal;
pub use snapshot::{NodeKind, NodeState, Snapshot};
pub use start::Ready;
pub use stream::{Emitter, ScopedStream};
pub use timeout::TimedOut;
pub use tokio_util::sync::CancellationToken;
