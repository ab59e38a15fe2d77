//! A test kit for plugin authors. It needs the cargo feature `testing`.

mod model;

use tokio::time::Instant;

pub use self::model::{ScriptedModel, last_user_text};
use crate::clock::Clock;
use crate::{Host, HostBuilder};

/// A builder for a host whose time of day follows tokio's clock, so that it can be paused.
///
/// That time starts at 2030-01-01 00:00 UTC.
pub fn host_builder() -> HostBuilder {
    let mut builder = Host::builder();
    builder.clock = Clock::Tokio { origin_ms: 1_893_456_000_000, origin: Instant::now() };
    builder
}
