//! What is said over a control socket. Within a version, fields and requests are only added.

use anyhow::{Context, ensure};
use scopetree_host::{JobId, JobStatus, StopOutcome, StopReport};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

const VERSION: u32 = 1;
pub(super) const REQUEST_BYTES: u64 = 4 << 10;
pub(super) const REPLY_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub(super) enum Request {
    /// Answered with a `HostSnapshot`.
    Snapshot,
    /// Answered with [`Stopped`], once the job's end is stored.
    Stop { job: JobId, grace_ms: u64 },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reply<T> {
    Ok(T),
    Error(String),
}

/// The result of a stop. It serialises with the same fields as the reply of the `job_stop` tool.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stopped {
    /// The job's final status.
    #[serde(flatten)]
    pub status: JobStatus,
    /// What the stop achieved.
    pub outcome: StopOutcome,
}

impl Stopped {
    /// A result with these fields.
    pub fn new(status: JobStatus, outcome: StopOutcome) -> Self {
        Self { status, outcome }
    }
}

impl From<StopReport> for Stopped {
    fn from(StopReport { mut status, outcome, survivors, .. }: StopReport) -> Self {
        status.survivors = survivors;
        Self { status, outcome }
    }
}

#[derive(Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    message: T,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

pub(super) async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    message: impl Serialize,
) -> anyhow::Result<()> {
    let line = serde_json::to_string(&Versioned { version: VERSION, message })? + "\n";
    Ok(stream.write_all(line.as_bytes()).await?)
}

pub(super) async fn receive<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: u64,
) -> anyhow::Result<T> {
    let mut line = Vec::new();
    BufReader::new(stream.take(limit + 1)).read_until(b'\n', &mut line).await?;
    ensure!(line.len() as u64 <= limit, "the message is longer than {limit} bytes");
    ensure!(line.ends_with(b"\n"), "the connection was closed");
    // The version comes first, since another version's message may have any shape.
    let Header { version } = serde_json::from_slice(&line).context("malformed message")?;
    ensure!(version == VERSION, "control protocol version {version} is not known, only {VERSION}");
    let mut message: serde_json::Map<String, serde_json::Value> = serde_json::from_slice(&line)?;
    message.remove("version");
    serde_json::from_value(message.into()).context("malformed message")
}
