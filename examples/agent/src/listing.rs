//! What the commands that only print have in common.

use std::io;

use scopetree_host::JobStatus;
use serde::Serialize;

use crate::exit::{Exit, Failure};
use crate::text::escape_json;

pub(crate) fn json_line(value: &impl Serialize) -> anyhow::Result<String> {
    Ok(escape_json(&serde_json::to_string(value)?) + "\n")
}

pub(crate) async fn print(text: String) -> Result<Exit, Failure> {
    crate::console::print(text).await.map_or_else(write_failure, |()| Ok(Exit::Success))
}

/// A reader that has seen enough, as `head` has, is no failure.
pub(crate) fn write_failure(error: io::Error) -> Result<Exit, Failure> {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Ok(Exit::Success),
        _ => Err(Failure::failed(format!("cannot write to stdout: {error}"))),
    }
}

/// A job's state with its exit, such as `failed (exit 2)`.
pub(crate) fn state_of(job: &JobStatus) -> String {
    match (job.exit_code, job.signal) {
        (Some(code), _) if code != 0 => format!("{} (exit {code})", job.state),
        (None, Some(signal)) => format!("{} (signal {signal})", job.state),
        _ => job.state.to_string(),
    }
}
