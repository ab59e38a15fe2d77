//! Floor 1: ids, errors, durations, limits and small helpers.

mod clock;
mod duration;
mod error;
mod id;
mod limits;
mod monitor;
mod text;
pub mod util;

pub(crate) use self::clock::{Clock, deadline_in, sleep_until, unix_ms};
pub use self::duration::{DurationArg, parse_duration};
pub(crate) use self::error::unless_interrupted;
pub use self::error::{Error, ErrorCode};
pub(crate) use self::id::random_id;
pub use self::id::{HostId, JobId, SessionId, WakeId};
pub use self::limits::{Deadlines, Limits};
pub(crate) use self::monitor::Monitor;
pub(crate) use self::text::shorten;
pub(crate) use self::util::{create_private_dir, millis, nearest};
