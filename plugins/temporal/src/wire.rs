//! What hosts and workers say to each other, as JSON.
//!
//! Hosts and workers are upgraded apart, so every payload carries a format version. Within a
//! version, a reader ignores fields that it does not know.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::tail::Tail;

/// The activity type of every remote job.
pub(crate) const ACTIVITY: &str = "scopetree.shell";
const VERSION: u64 = 1;

/// The activity's input.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) command: String,
    pub(crate) cwd: Option<String>,
    pub(crate) env: BTreeMap<String, String>,
    /// The worker enforces this, so that it holds although the host has died.
    pub(crate) limit_ms: u64,
}

/// The reason of a cancellation request.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StopRequest {
    pub(crate) grace_ms: u64,
}

/// A heartbeat's details, and with an `end`, the activity's result.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Report {
    pub(crate) worker: String,
    pub(crate) containment: Option<String>,
    pub(crate) exit_code: Option<i32>,
    pub(crate) signal: Option<i32>,
    pub(crate) live_processes: usize,
    pub(crate) duration_ms: u64,
    pub(crate) output: Tail,
    pub(crate) end: Option<End>,
    pub(crate) reason: Option<String>,
    pub(crate) survivors: Vec<String>,
}

/// Why a worker is done with a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum End {
    Exited,
    Stopped,
    TimedOut,
    Failed,
    Lost,
}

pub(crate) fn encode(message: &impl Serialize) -> Value {
    let mut value = json!(message);
    value["version"] = VERSION.into();
    value
}

pub(crate) fn encode_bytes(message: &impl Serialize) -> Vec<u8> {
    encode(message).to_string().into_bytes()
}

pub(crate) fn decode<T: DeserializeOwned>(value: Value) -> anyhow::Result<T> {
    let version = value["version"].as_u64().context("it has no format version")?;
    ensure!(
        version == VERSION,
        "it has format version {version}, and this program knows only version {VERSION}"
    );
    Ok(serde_json::from_value(value)?)
}

pub(crate) fn decode_bytes<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<T> {
    decode(serde_json::from_slice(bytes)?)
}

/// Temporal takes longer names, and keeps `/_sys/` for itself.
pub(crate) fn check_queue(queue: &str) -> Result<(), scopetree_host::Error> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte);
    if (1..=200).contains(&queue.len()) && queue.bytes().all(allowed) {
        return Ok(());
    }
    let queue = &queue[..queue.floor_char_boundary(64)];
    Err(scopetree_host::Error::invalid(format!(
        "the queue name {queue:?} must be 1 to 200 ASCII letters, digits, `_`, `-`, `.` and `:`"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_stays_readable_and_may_gain_fields() {
        let request = json!({
            "version": 1, "command": "make", "cwd": null, "env": {}, "limit_ms": 5, "later": true
        });
        assert_eq!(decode::<Request>(request).unwrap().command, "make");
        let report = json!({
            "version": 1, "end": "timed_out", "output": { "start": 3, "raw": "ab" }, "later": true
        });
        let report: Report = decode(report).unwrap();
        assert_eq!((report.end, report.output.end()), (Some(End::TimedOut), 5));
    }

    #[test]
    fn another_version_is_refused_by_number() {
        let error = |value| decode::<StopRequest>(value).unwrap_err().to_string();
        assert!(error(json!({ "version": 2, "grace_ms": 1 })).contains("format version 2"));
        assert!(error(json!("make")).contains("no format version"));
    }
}
