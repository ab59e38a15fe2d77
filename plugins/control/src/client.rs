//! The side of whoever asks.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures::StreamExt;
use scopetree_host::{HostId, HostSnapshot, JobId};
use serde::de::DeserializeOwned;

use super::protocol::{self, REPLY_BYTES, Reply, Request, Stopped};
use super::socket::{Directory, Stream};

const HOSTS_AT_ONCE: usize = 128;
/// How long a stop may take beyond its grace period. The host's own deadline is shorter.
const STOP_PATIENCE: Duration = Duration::from_secs(30);

/// Inspects the running hosts of one state directory, and stops their jobs.
#[derive(Debug)]
pub struct Client(Option<Directory>);

/// A host that is alive, from [`Client::hosts`].
#[derive(Debug)]
#[non_exhaustive]
pub struct RunningHost {
    /// The host's id.
    pub host: HostId,
    /// Its process id. `None` if the connection failed, or the host is in another PID namespace.
    pub pid: Option<u32>,
    /// What it is doing, or why it did not answer.
    pub snapshot: anyhow::Result<HostSnapshot>,
}

impl Client {
    /// A client for the state directory `state`. It creates no files.
    ///
    /// If no host has listened there yet, this client never sees any, so make a new one for each
    /// poll.
    pub fn new(state: &Path) -> anyhow::Result<Self> {
        let path = super::directory(state);
        match Directory::open(&path) {
            Ok(directory) => Ok(Self(Some(directory))),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self(None)),
            Err(error) => Err(error).with_context(|| format!("cannot open {}", path.display())),
        }
    }

    /// Asks the running hosts for snapshots concurrently, and gives each `timeout` to answer. The
    /// result is sorted by process id.
    pub async fn hosts(&self, timeout: Duration) -> anyhow::Result<Vec<RunningHost>> {
        let Some(directory) = &self.0 else { return Ok(Vec::new()) };
        let mut hosts = directory.hosts().context("cannot list the control sockets")?;
        hosts.sort();
        let look = async |host: HostId| {
            let (pid, snapshot) = match directory.connect(&host).await.transpose()? {
                Ok((stream, pid)) => (pid, ask(stream, Request::Snapshot, timeout).await),
                Err(error) => (None, Err(error.into())),
            };
            let pid = pid.and_then(|pid| u32::try_from(pid).ok());
            Some(RunningHost { host, pid, snapshot })
        };
        let all = futures::stream::iter(hosts).map(look).buffered(HOSTS_AT_ONCE);
        let mut seen: Vec<_> = all.filter_map(std::future::ready).collect().await;
        seen.sort_by_key(|running| running.pid);
        Ok(seen)
    }

    /// Asks `host` to stop one of its jobs, by force after `grace`. Returns `None` if that host is
    /// not listening.
    pub async fn stop(
        &self,
        host: &HostId,
        job: &JobId,
        grace: Duration,
    ) -> anyhow::Result<Option<Stopped>> {
        let Some(directory) = &self.0 else { return Ok(None) };
        let Some((stream, _)) = directory.connect(host).await? else { return Ok(None) };
        let grace_ms = scopetree_host::util::millis(grace);
        let request = Request::Stop { job: job.clone(), grace_ms };
        ask(stream, request, grace.saturating_add(STOP_PATIENCE)).await.map(Some)
    }
}

async fn ask<T: DeserializeOwned>(
    mut stream: Stream,
    request: Request,
    patience: Duration,
) -> anyhow::Result<T> {
    let exchange = async {
        protocol::send(&mut stream, request).await?;
        protocol::receive(&mut stream, REPLY_BYTES).await
    };
    match tokio::time::timeout(patience, exchange).await {
        Ok(Ok(Reply::Ok(answer))) => Ok(answer),
        Ok(Ok(Reply::Error(message))) => Err(anyhow!(message)),
        Ok(Err(error)) => Err(error),
        Err(_) => Err(anyhow!("no answer in {patience:?}")),
    }
}
