//! A server's process, and the MCP session on its stdin and stdout.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use rmcp::{
    Peer, RoleClient, ServiceError,
    model::{
        CallToolRequest, CallToolRequestParams, CallToolResult, CancelledNotificationParam,
        ClientCapabilities, ClientConfig, ClientRequest, ProtocolVersion, ServerResult, Tool,
    },
    service::{ClientInitializeError, PeerRequestOptions},
    transport::async_rw::AsyncRwTransport,
};
use scopetree::Scope;
use scopetree_host::{Error, ErrorCode};
use scopetree_process::{Command, Process};
use serde_json::Value;

use crate::{MAX_LINE_BYTES, clip};

/// How long a server gets to exit once its stdin is closed, or to take a cancellation.
const PATIENCE: Duration = Duration::from_secs(1);
const EXIT_NEWS: Duration = Duration::from_secs(5);
const STDERR_TAIL_BYTES: usize = 2048;
const MAX_PAGES: usize = 64;
/// The most JSON values in one message from a server.
const MAX_VALUES: usize = 1 << 18;

pub(super) struct Connection {
    server: ServerProcess,
    peer: Peer<RoleClient>,
}

#[derive(Clone)]
struct ServerProcess {
    name: String,
    process: Process,
}

impl Connection {
    /// Starts the server in `scope`, and lists its tools.
    pub(super) async fn start(
        scope: &Scope,
        name: &str,
        command: &Command,
        limit: Duration,
    ) -> anyhow::Result<(Self, Vec<Tool>)> {
        let process =
            command.spawn(scope).await.with_context(|| format!("the MCP server {name:?}"))?;
        let server = ServerProcess { name: name.to_owned(), process };
        let watched = server.process.clone();
        // What a dead server leaves may hold its stdout, and every call would wait on that.
        scope.fork("stop leftovers", async move |_| {
            let _ = watched.wait().await;
            // A failed stop is reported when the scope closes.
            let _ = watched.stop(PATIENCE).await;
            Ok(())
        });
        match tokio::time::timeout(limit, server.greet(scope)).await {
            Ok(Ok((peer, tools))) => Ok((Self { server, peer }, tools)),
            Ok(Err(error)) if is_disconnect(&error) => Err(server.disconnected().await.into()),
            Ok(Err(error)) => Err(server.error(&format!("failed to start: {error}")).into()),
            Err(_) => Err(server.error(&format!("did not list its tools within {limit:?}")).into()),
        }
    }

    /// Calls a tool. If `call` closes before the answer has come, the server is told.
    pub(super) async fn call(
        &self,
        call: &Scope,
        tool: &str,
        input: Value,
        limit: Duration,
    ) -> Result<CallToolResult, Error> {
        let mut params = CallToolRequestParams::new(tool.to_owned());
        params.arguments = serde_json::from_value::<Option<_>>(input)
            .map_err(|_| Error::invalid("the arguments must be a JSON object"))?
            .or_else(|| Some(Default::default()));
        let request = ClientRequest::CallToolRequest(CallToolRequest::new(params));
        let problem = match self.ask(call, request, limit).await {
            Ok(ServerResult::CallToolResult(result)) => return Ok(result),
            Ok(_) => "answered with something other than a tool's result".to_owned(),
            Err(ServiceError::McpError(error)) => {
                let invalid = error.code == rmcp::model::ErrorCode::INVALID_PARAMS;
                let code = if invalid { ErrorCode::InvalidArgument } else { ErrorCode::Failed };
                let (name, reason) = (&self.server.name, clip(&error.message, 4096));
                return Err(Error::new(code, format!("the MCP server {name:?} refused: {reason}")));
            }
            Err(ServiceError::Timeout { .. }) => {
                format!("sent no answer or progress for {limit:?}, so the call was cancelled")
            }
            Err(ServiceError::ResponseTooLarge { .. }) => {
                format!("answered with more than {MAX_LINE_BYTES} bytes")
            }
            Err(ServiceError::TransportClosed | ServiceError::TransportSend(_)) => {
                return Err(self.server.disconnected().await);
            }
            Err(error) => format!("failed: {error}"),
        };
        Err(self.server.error(&problem))
    }

    async fn ask(
        &self,
        call: &Scope,
        request: ClientRequest,
        limit: Duration,
    ) -> Result<ServerResult, ServiceError> {
        let options = PeerRequestOptions::with_timeout(limit).reset_timeout_on_progress();
        let sent = self.peer.send_cancellable_request(request, options).await?;
        let settled = Arc::new(AtomicBool::new(false));
        let (peer, id, was_settled) = (self.peer.clone(), sent.id.clone(), settled.clone());
        // On a scope that is already closing this runs at once, which is right too.
        let _ = call.defer(async move |_| {
            if !was_settled.load(Ordering::SeqCst) {
                let cancel = CancelledNotificationParam::new(Some(id), None);
                let _ = tokio::time::timeout(PATIENCE, peer.notify_cancelled(cancel)).await;
            }
            Ok(())
        });
        let answer = sent.await_response().await;
        settled.store(true, Ordering::SeqCst);
        answer
    }
}

impl ServerProcess {
    async fn greet(&self, scope: &Scope) -> anyhow::Result<(Peer<RoleClient>, Vec<Tool>)> {
        let process = self.process.clone();
        let (stdout, stdin) =
            process.take_stdout().zip(process.take_stdin()).context("no pipes")?;
        let stdout = crate::lines::checked(stdout, MAX_VALUES);
        let lines = AsyncRwTransport::new(stdout, stdin).with_max_line_length(MAX_LINE_BYTES);
        let config = ClientConfig::new(ClientCapabilities::default(), crate::implementation())
            .with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE);
        let service = rmcp::serve_client(config, lines).await?;
        let peer = service.peer().clone();
        // The protocol's order: close stdin, wait, and only then signal. rmcp's own task ends at
        // the latest when the pipes break.
        scope.defer(async move |_| {
            let stop = async {
                let _ = tokio::time::timeout(PATIENCE, process.wait()).await;
                let _ = process.stop(Command::DEFAULT_GRACE).await;
            };
            tokio::join!(service.cancel(), stop).0?;
            Ok(())
        })?;
        if peer.peer_info().is_some_and(|info| info.capabilities.tools.is_none()) {
            return Ok((peer, Vec::new()));
        }
        let tools = peer.list_all_tools_with_max_pages(MAX_PAGES).await?.items;
        Ok((peer, tools))
    }

    /// The pipes close a moment before the exit is known, and that is the better reason.
    async fn disconnected(&self) -> Error {
        match tokio::time::timeout(EXIT_NEWS, self.process.wait()).await {
            Ok(Ok(exit)) => self.error(&format!("has exited ({exit})")),
            _ => self.error("has closed its stdin or stdout"),
        }
    }

    fn error(&self, problem: &str) -> Error {
        let mut message = format!("the MCP server {:?} {}", self.name, clip(problem, 1024));
        let tail = self.process.output().read_tail(0, STDERR_TAIL_BYTES).unwrap_or_default();
        if !tail.data.trim().is_empty() {
            message += &format!("; its stderr ends: {:?}", tail.data.trim());
        }
        Error::new(ErrorCode::Failed, message)
    }
}

fn is_disconnect(error: &anyhow::Error) -> bool {
    use ClientInitializeError::{ConnectionClosed, TransportError};
    use ServiceError::{TransportClosed, TransportSend};
    matches!(error.downcast_ref(), Some(ConnectionClosed(_) | TransportError { .. }))
        || matches!(error.downcast_ref(), Some(TransportClosed | TransportSend(_)))
}
