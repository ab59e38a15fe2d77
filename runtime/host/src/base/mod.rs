//! Floor 1: ids, errors, durations, limits and small helpers.

mod clock;
mod duration;
mod error;
mod id;
mod json;
mod limits;
mod monitor;
mod outside;
mod suspension;
mod text;
pub mod util;

pub(crate) use self::clock::{Clock, deadline_in, expiry, unix_ms, within};
pub use self::duration::{DurationArg, parse_duration};
pub(crate) use self::error::describe;
pub use self::error::{Error, ErrorCode};
#[cfg(feature = "testing")]
pub(crate) use self::id::SeededIds;
pub(crate) use self::id::random_id;
pub use self::id::{ApprovalId, HostId, JobId, SessionId, WakeId};
pub use self::limits::{Backoff, Deadlines, Limits};
pub(crate) use self::monitor::Monitor;
pub(crate) use self::outside::{Blocking, contain, contain_async, dispose};
pub(crate) use self::suspension::Suspension;
pub(crate) use self::text::shorten;
pub(crate) use self::util::{create_private_dir, millis, nearest};
