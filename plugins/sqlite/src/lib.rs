//! A [`Store`](scopetree_host::store::Store) in one SQLite file, which several hosts can share.
//!
//! ```
//! use scopetree_host::Host;
//! use scopetree_sqlite::SqliteStore;
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> anyhow::Result<()> {
//! # let scratch = tempfile::tempdir()?;
//! # let dir = scratch.path();
//! let host = Host::builder().store(SqliteStore::open(dir).await?).state_dir(dir).build().await?;
//! host.close().await?;
//! # Ok(()) }
//! ```
//!
//! Every commit survives a killed process. [`Durability`] says what survives a power cut.
//! The directory must be on a local file system.
#![forbid(unsafe_code)]

mod error;
mod json;
mod liveness;
mod open;
mod options;
mod prune;
mod read;
mod store;
mod values;
mod write;
mod writer;

pub use error::OpenError;
pub use options::{Durability, SqliteOptions};
pub use store::SqliteStore;

/// SQLite's integers are signed. Nothing real is lost by saturating.
fn int(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
