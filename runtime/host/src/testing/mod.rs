//! A test kit for plugin authors. It needs the cargo feature `testing`.
//!
//! Run tests under `#[tokio::test(start_paused = true)]`, so that an hour's job takes no time. A
//! plugin that waits for real I/O, such as a process, needs the real clock. A [`Simulation`] puts a
//! plugin or a store through rebuilds, failures and crashes.
//!
//! ```
//! use std::time::Duration;
//!
//! use scopetree_host::serde_json::json;
//! use scopetree_host::testing::TestHost;
//! use scopetree_host::{Activation, JobSpec, NoArguments, PluginEntry, Tool};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! let baker = PluginEntry::from_fn("baker", async |plugin: Activation| {
//!     plugin.tool(Tool::new("bake", "Bakes for an hour.", async |call, _: NoArguments| {
//!         let bake = async |_| {
//!             tokio::time::sleep(Duration::from_secs(3600)).await;
//!             Ok("a loaf".to_owned())
//!         };
//!         Ok(call.start_job(JobSpec::new("bake"), bake).await?.id().to_string())
//!     }))?;
//!     Ok(())
//! });
//! let test = TestHost::start([baker]).await;
//! test.call("bake", json!({})).await;
//! test.rebuild_after(Duration::from_secs(60), []);
//! assert_eq!(test.next_notice().await.text, "a loaf");
//! test.close().await;
//! # }
//! ```

mod conformance;
mod host;
mod model;
mod simulation;

use tokio::time::Instant;

pub use self::conformance::store_conformance;
pub use self::host::TestHost;
pub use self::model::{ScriptedModel, Shown, last_user_text};
pub use self::simulation::{History, Simulation};
use crate::base::Clock;
use crate::host::{Host, HostBuilder};

/// A builder for a host whose time of day follows tokio's clock, so that it can be paused.
///
/// That time starts at 2030-01-01 00:00 UTC.
pub fn host_builder() -> HostBuilder {
    let mut builder = Host::builder();
    builder.clock = paused_clock();
    builder
}

fn paused_clock() -> Clock {
    Clock::Tokio { origin_ms: 1_893_456_000_000, origin: Instant::now() }
}
