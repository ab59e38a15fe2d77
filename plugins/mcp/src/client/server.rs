//! One run of a server: its process or its HTTP requests, the handshake, and the words for its
//! failures.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use rmcp::{
    Peer, RoleClient, ServiceError,
    model::{ClientCapabilities, ClientConfig, ProtocolVersion},
    service::{ClientInitializeError, ClientLifecycleMode, RunningService},
    transport::{DynamicTransportError, Transport, async_rw::AsyncRwTransport},
};
use scopetree::Scope;
use scopetree_host::{Error, ErrorCode};
use scopetree_process::{Command, Process};
use tokio_util::sync::CancellationToken;

use super::{
    MAX_VALUES,
    http::{self, Endpoint},
    inbound::{News, OnNotify, Paced},
};
use crate::{MAX_LINE_BYTES, clip};

/// How long a server gets to exit once its stdin is closed, or to take a last message.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);
const EXIT_NEWS: Duration = Duration::from_secs(5);
const STDERR_TAIL_BYTES: usize = 2048;

/// Where a server is.
pub(super) enum Address {
    Program(Box<Command>),
    Url(Arc<Endpoint>),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Handshake {
    /// Up to protocol 2025-11-25.
    Initialize,
    /// From protocol 2026-07-28.
    Discover,
}

impl Handshake {
    pub(super) fn other(self) -> Self {
        if self == Self::Initialize { Self::Discover } else { Self::Initialize }
    }
}

/// Why a handshake failed.
pub(super) enum Failure {
    /// The other handshake may work. The words follow the server's name.
    Refused(String),
    Fatal(Error),
}

enum Link {
    Process(Process),
    Http(Arc<Endpoint>),
}

pub(super) struct Server {
    name: String,
    link: Link,
    pub(super) scope: Scope,
    pub(super) news: Arc<News>,
}

type Service = RunningService<RoleClient, ClientConfig>;

impl Server {
    /// All of it ends with `scope`.
    pub(super) async fn start(
        scope: Scope,
        name: &str,
        address: &Address,
        on_notify: Option<OnNotify>,
    ) -> anyhow::Result<Self> {
        let link = match address {
            Address::Program(command) => Link::Process(spawn(&scope, command).await?),
            Address::Url(endpoint) => Link::Http(endpoint.clone()),
        };
        let news = Arc::new(News { on_notify, ..News::default() });
        Ok(Self { name: name.to_owned(), link, scope, news })
    }

    /// A process that leaves a message unread for `write_limit` is given up.
    pub(super) async fn greet(
        &self,
        handshake: Handshake,
        write_limit: Duration,
    ) -> Result<Peer<RoleClient>, Failure> {
        let greeted = match &self.link {
            Link::Process(process) => self.greet_process(process, handshake, write_limit).await,
            Link::Http(endpoint) => self.greet_url(endpoint, handshake).await,
        };
        let error = match greeted {
            Ok(peer) => return Ok(peer),
            Err(error) => error,
        };
        use ClientInitializeError::{ConnectionClosed, JsonRpcError, TransportError};
        let problem = match error.downcast_ref() {
            Some(ConnectionClosed(_) | TransportError { .. }) if self.process().is_some() => {
                return Err(Failure::Fatal(self.disconnected().await));
            }
            Some(TransportError { error, .. }) => transport_problem(error),
            Some(JsonRpcError(error)) => format!("failed to start: {}", error.message),
            _ => format!("failed to start: {error}"),
        };
        Err(Failure::Refused(problem))
    }

    async fn greet_process(
        &self,
        process: &Process,
        handshake: Handshake,
        write_limit: Duration,
    ) -> anyhow::Result<Peer<RoleClient>> {
        let (stdout, stdin) =
            process.take_stdout().zip(process.take_stdin()).context("no pipes")?;
        let stdout = crate::lines::checked(stdout, MAX_VALUES);
        let lines = AsyncRwTransport::new(stdout, stdin).with_max_line_length(MAX_LINE_BYTES);
        let lines = Paced::new(lines, self.news.clone(), Some(write_limit));
        let service = shake_hands(lines, handshake).await?;
        let (peer, process) = (service.peer().clone(), process.clone());
        // The protocol's order: close stdin, wait, and only then signal. rmcp's own task ends at
        // the latest when the pipes break.
        self.scope.defer(async move |_| {
            let stop = async {
                let _ = tokio::time::timeout(PATIENCE, process.wait()).await;
                let _ = process.stop(Command::DEFAULT_GRACE).await;
            };
            tokio::join!(service.cancel(), stop).0?;
            Ok(())
        })?;
        Ok(peer)
    }

    async fn greet_url(
        &self,
        endpoint: &Arc<Endpoint>,
        handshake: Handshake,
    ) -> anyhow::Result<Peer<RoleClient>> {
        let closed = CancellationToken::new();
        let stop_requests = closed.clone().drop_guard();
        let requests = http::transport(endpoint.clone(), self.news.clone(), closed);
        let service = shake_hands(Paced::new(requests, self.news.clone(), None), handshake).await?;
        let peer = service.peer().clone();
        self.scope.defer(async move |_| {
            // This ends the server's session, if it answers in time.
            let mut stopped = std::pin::pin!(service.cancel());
            if tokio::time::timeout(PATIENCE, &mut stopped).await.is_err() {
                drop(stop_requests);
                stopped.await?;
            }
            Ok(())
        })?;
        Ok(peer)
    }

    fn process(&self) -> Option<&Process> {
        match &self.link {
            Link::Process(process) => Some(process),
            Link::Http(_) => None,
        }
    }

    /// Waits until no call can succeed any more.
    pub(super) async fn ended(&self) -> Error {
        // While the server's requests are held back, the end of its output is not seen.
        let exited = async {
            match self.process() {
                Some(process) => drop(process.wait().await),
                None => std::future::pending().await,
            }
            tokio::time::sleep(PATIENCE).await;
        };
        self.news.ended.run_until_cancelled(exited).await;
        self.news.ended.cancel();
        self.disconnected().await
    }

    pub(super) async fn explain(&self, error: ServiceError) -> Error {
        let problem = match error {
            // An SDK hides an exception from the client, and prints it to stderr.
            ServiceError::McpError(error)
                if error.code == rmcp::model::ErrorCode::INTERNAL_ERROR =>
            {
                format!("refused: {}", error.message)
            }
            ServiceError::McpError(error) => {
                let invalid = error.code == rmcp::model::ErrorCode::INVALID_PARAMS;
                let code = if invalid { ErrorCode::InvalidArgument } else { ErrorCode::Failed };
                let (name, reason) = (&self.name, clip(&error.message, 4096));
                return Error::new(code, format!("the MCP server {name:?} refused: {reason}"));
            }
            ServiceError::Timeout { timeout } => {
                format!("sent no answer or progress for {timeout:?}, so the call was cancelled")
            }
            ServiceError::ResponseTooLarge { .. } => {
                format!("answered with more than {MAX_LINE_BYTES} bytes")
            }
            ServiceError::TransportSend(error) if self.process().is_none() => {
                transport_problem(&error)
            }
            ServiceError::TransportClosed | ServiceError::TransportSend(_) => {
                return self.disconnected().await;
            }
            error => format!("failed: {error}"),
        };
        self.error(&problem)
    }

    /// The pipes close a moment before the exit is known, and that is the better reason.
    async fn disconnected(&self) -> Error {
        if let Some(limit) = self.news.stalled_for.get() {
            return self.error(&format!("has not read its stdin for {limit:?}"));
        }
        let Some(process) = self.process() else {
            return self.error("closed the connection before it answered");
        };
        match tokio::time::timeout(EXIT_NEWS, process.wait()).await {
            Ok(Ok(exit)) => self.error(&format!("has exited ({exit})")),
            _ => self.error("has closed its stdin or stdout"),
        }
    }

    pub(super) fn error(&self, problem: &str) -> Error {
        let mut message = format!("the MCP server {:?} {}", self.name, clip(problem, 1024));
        let tail = self.process().map(|process| process.output().read_tail(0, STDERR_TAIL_BYTES));
        if let Some(Ok(tail)) = tail
            && !tail.data.trim().is_empty()
        {
            message += &format!("; its stderr ends: {:?}", tail.data.trim());
        }
        Error::new(ErrorCode::Failed, message)
    }
}

async fn spawn(scope: &Scope, command: &Command) -> anyhow::Result<Process> {
    let process = command.spawn(scope).await?;
    let watched = process.clone();
    // What a dead server leaves may hold its stdout, and every call would wait on that.
    scope.fork("stop leftovers", async move |_| {
        let _ = watched.wait().await;
        // A failed stop is reported when the scope closes.
        let _ = watched.stop(PATIENCE).await;
        Ok(())
    });
    Ok(process)
}

async fn shake_hands(
    transport: impl Transport<RoleClient> + 'static,
    handshake: Handshake,
) -> anyhow::Result<Service> {
    let config = ClientConfig::new(ClientCapabilities::default(), crate::implementation())
        .with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE);
    let lifecycle = match handshake {
        Handshake::Initialize => ClientLifecycleMode::Initialize,
        Handshake::Discover => {
            ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::LATEST] }
        }
    };
    Ok(rmcp::service::serve_client_with_lifecycle(config, transport, lifecycle).await?)
}

fn transport_problem(error: &DynamicTransportError) -> String {
    http::explain(error).unwrap_or_else(|| format!("failed: {}", error.error))
}
