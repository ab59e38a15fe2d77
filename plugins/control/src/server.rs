//! A host's side.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use scopetree::{Fiber, Scope};
use scopetree_host::util::describe;
use scopetree_host::{Host, JobId};
use serde::Serialize;
use tokio::time::timeout;

use super::protocol::{self, REQUEST_BYTES, Reply, Request, Stopped};
use super::socket::{Directory, Listener, Stream};

/// For a client to send its request, and again to read the reply.
const PATIENCE: Duration = Duration::from_secs(10);
const CONNECTIONS: usize = 32;
const AFTER_ACCEPT_ERROR: Duration = Duration::from_millis(100);

/// Serves `host`'s control socket in the state directory `state`, until `scope` closes.
///
/// Pass `host.scope()` or a scope that is older than the host, so that the host can still be
/// inspected while its close hangs. `scope` keeps a clone of `host`, so dropping the other clones
/// no longer closes the host.
pub fn serve(scope: &Scope, host: Host, state: &Path) -> io::Result<()> {
    let path = super::directory(state);
    let (listener, directory) = Directory::create(&path)
        .and_then(|directory| Ok((directory.listen(host.id())?, directory)))
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))?;
    let scope = scope.child("control");
    scope.fork("sweep", async move |_| {
        for other in directory.hosts().unwrap_or_default() {
            let _ = directory.connect(&other).await;
        }
        Ok(())
    });
    scope.fork("accept", async move |scope| accept(&scope, &listener, &host).await);
    Ok(())
}

async fn accept(scope: &Scope, listener: &Listener, host: &Host) -> anyhow::Result<()> {
    let mut connections = VecDeque::<Fiber<()>>::new();
    loop {
        let Ok(stream) = listener.accept().await else {
            // Out of descriptors, most likely, which passes.
            tokio::time::sleep(AFTER_ACCEPT_ERROR).await;
            continue;
        };
        // The oldest makes room, so that stuck clients never keep a new one out.
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.interrupt().await;
        }
        let host = host.clone();
        connections.push_back(scope.fork("connection", async move |scope| {
            answer(&scope, stream, host).await;
            Ok(())
        }));
    }
}

async fn answer(scope: &Scope, mut stream: Stream, host: Host) {
    let Ok(request) = timeout(PATIENCE, protocol::receive(&mut stream, REQUEST_BYTES)).await else {
        return;
    };
    match request {
        Ok(Request::Snapshot) => {
            // It reads the process table.
            let snapshot = scope.blocking("snapshot", move |_| Ok(host.snapshot())).await;
            reply(stream, snapshot.map_err(Into::into)).await;
        }
        Ok(Request::Stop { job, grace_ms }) => {
            reply(stream, stop(&host, &job, Duration::from_millis(grace_ms)).await).await;
        }
        Err(error) => reply::<()>(stream, Err(error)).await,
    }
}

async fn reply<T: Serialize>(mut stream: Stream, result: anyhow::Result<T>) {
    let reply = result.map_or_else(|error| Reply::Error(describe(&error)), Reply::Ok);
    // A client that has left or does not read is its own problem.
    let _ = timeout(PATIENCE, protocol::send(&mut stream, reply)).await;
}

async fn stop(host: &Host, id: &JobId, grace: Duration) -> anyhow::Result<Stopped> {
    let record = host.store().job(id).await?.with_context(|| format!("there is no job {id}"))?;
    let session = host.locations().iter().find_map(|location| location.session(&record.session));
    let session =
        session.with_context(|| format!("session {} is not open here", record.session))?;
    Ok(session.job(id.as_str()).await?.stop(grace).await.into())
}
