//! One client's connection.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use agent_client_protocol::schema::ProtocolVersion;
use agent_client_protocol::v1::Responder;
use agent_client_protocol::v1::schema::{
    AgentCapabilities, CancelNotification, CloseSessionRequest, CloseSessionResponse,
    Implementation, InitializeRequest, InitializeResponse, ListSessionsRequest, LoadSessionRequest,
    LoadSessionResponse, McpCapabilities, NewSessionRequest, NewSessionResponse,
    PromptCapabilities, PromptRequest, ResumeSessionRequest, ResumeSessionResponse,
    SessionCapabilities, SessionCloseCapabilities, SessionId, SessionListCapabilities,
    SessionResumeCapabilities,
};
use agent_client_protocol::{
    Agent, ConnectTo, JsonRpcResponse, Lines, on_receive_notification, on_receive_request,
};
use futures::FutureExt;
use futures::future::BoxFuture;
use scopetree::{Scope, ScopeOptions};
use scopetree_host::{Error, ErrorCode, Host, QueryOptions, Session};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::SessionRequest;
use crate::client::{Connection, refusal};
use crate::conversation::Done;
use crate::sessions::{Sessions, Wanted};
use crate::wire::{Outbox, incoming};

/// Longer than a host's own deadlines for a close, whose errors say more.
const CLOSE_DEADLINE: Duration = Duration::from_secs(90);
/// How long the last lines wait for a client that is not reading.
const LAST_WRITES: Duration = Duration::from_secs(1);

pub(crate) type Opener =
    Arc<dyn Fn(SessionRequest) -> BoxFuture<'static, anyhow::Result<Session>> + Send + Sync>;

/// Serves one client, which may have many sessions.
#[derive(Clone)]
#[must_use = "a server does nothing until it serves"]
pub struct Server {
    pub(crate) open: Opener,
    pub(crate) query_options: QueryOptions,
    history: Option<Host>,
}

impl Server {
    /// A server that calls `open` for each session that the client creates or loads.
    ///
    /// `open` ends with [`SessionRequest::open`]. Its error goes to the client.
    pub fn new<F, Fut>(open: F) -> Self
    where
        F: FnOnce(SessionRequest) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<Session>> + Send + 'static,
    {
        let open = Arc::new(move |request| open.clone()(request).boxed());
        Self { open, query_options: QueryOptions::new(), history: None }
    }

    /// Sets the options of each prompt's query, such as how long it waits for background work.
    pub fn query_options(mut self, options: QueryOptions) -> Self {
        self.query_options = options;
        self
    }

    /// Lets the client list the sessions in `host`'s store.
    pub fn history(mut self, host: Host) -> Self {
        self.history = Some(host);
        self
    }

    /// [`serve`](Self::serve) on stdin and stdout.
    ///
    /// A read of stdin cannot be interrupted, so end the runtime with `shutdown_background`.
    pub async fn serve_stdio(self, scope: &Scope) -> Result<(), Error> {
        self.serve(scope, tokio::io::stdin(), tokio::io::stdout()).await
    }

    /// Serves until the client leaves, and then closes its sessions and waits for that.
    ///
    /// If this future is dropped, the sessions stay open until `scope` closes.
    pub async fn serve(
        self,
        scope: &Scope,
        input: impl AsyncRead + Send + Unpin + 'static,
        output: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Result<(), Error> {
        let scope = scope.child_with("acp", ScopeOptions::new().parallel());
        let (outbox, writer) = Outbox::new(output);
        let mut writer = std::pin::pin!(writer.fuse());
        let lines = Lines::new(outbox.clone().sink(), incoming(input, outbox.clone()));
        let history = self.history.clone();
        let sessions = Sessions::new(self, scope.clone(), outbox.clone());
        let served = tokio::select! {
            served = dispatch(&sessions, history.as_ref(), lines) => served.map_err(failure),
            written = &mut writer => match written {
                Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(failure(error)),
                _ => Ok(()),
            },
        };
        let closed = scope.close_within(CLOSE_DEADLINE).await;
        tokio::select! {
            _ = writer => {}
            _ = tokio::time::timeout(LAST_WRITES, outbox.wait_until_empty()) => {}
        }
        served.and(closed.map_err(|error| failure(format!("the cleanup is incomplete: {error}"))))
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server").field("query_options", &self.query_options).finish_non_exhaustive()
    }
}

fn failure(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Failed, format!("cannot serve ACP: {error}"))
}

/// The next message, perhaps a cancel, waits for a handler. So only a read of the store is done here.
async fn dispatch(
    sessions: &Sessions,
    history: Option<&Host>,
    transport: impl ConnectTo<Agent> + 'static,
) -> agent_client_protocol::Result<()> {
    let initialize = async |_: InitializeRequest, responder: Responder<_>, _: Connection| {
        responder.respond(introduction(history.is_some()))
    };
    let list = async |request: ListSessionsRequest, responder: Responder<_>, _: Connection| {
        let host = history.ok_or_else(agent_client_protocol::Error::method_not_found)?;
        responder.respond(crate::history::list(host, request).await.map_err(refusal)?)
    };
    let new = async |request: NewSessionRequest, responder, connection: Connection| {
        let wanted = Wanted::new(request.cwd, request.mcp_servers);
        sessions.open(wanted, connection, respond(responder, NewSessionResponse::new));
        Ok(())
    };
    let load = async |request: LoadSessionRequest, responder, connection: Connection| {
        let wanted = Wanted::new(request.cwd, request.mcp_servers).stored(request.session_id);
        let done = respond(responder, |_| LoadSessionResponse::new());
        sessions.open(wanted.replayed(), connection, done);
        Ok(())
    };
    let resume = async |request: ResumeSessionRequest, responder, connection: Connection| {
        let wanted = Wanted::new(request.cwd, request.mcp_servers).stored(request.session_id);
        sessions.open(wanted, connection, respond(responder, |_| ResumeSessionResponse::new()));
        Ok(())
    };
    let close = async |request: CloseSessionRequest, responder, _: Connection| {
        sessions.close(&request.session_id, respond(responder, |_| CloseSessionResponse::new()));
        Ok(())
    };
    let prompt = async |request: PromptRequest, responder, _: Connection| {
        sessions.prompt(request, responder);
        Ok(())
    };
    let cancel = async |notification: CancelNotification, _: Connection| {
        sessions.cancel(&notification.session_id);
        Ok(())
    };
    (Agent.v1().name("scopetree"))
        .on_receive_request(initialize, on_receive_request!())
        .on_receive_request(list, on_receive_request!())
        .on_receive_request(new, on_receive_request!())
        .on_receive_request(load, on_receive_request!())
        .on_receive_request(resume, on_receive_request!())
        .on_receive_request(close, on_receive_request!())
        .on_receive_request(prompt, on_receive_request!())
        .on_receive_notification(cancel, on_receive_notification!())
        .connect_to(transport)
        .await
}

fn respond<T: JsonRpcResponse>(responder: Responder<T>, response: fn(SessionId) -> T) -> Done {
    Box::new(move |result| _ = responder.respond_with_result(result.map(response).map_err(refusal)))
}

fn introduction(has_history: bool) -> InitializeResponse {
    let sessions = SessionCapabilities::new()
        .list(has_history.then(SessionListCapabilities::new))
        .resume(SessionResumeCapabilities::new())
        .close(SessionCloseCapabilities::new());
    let capabilities = AgentCapabilities::new()
        .load_session(true)
        .prompt_capabilities(PromptCapabilities::new().image(true).embedded_context(true))
        .mcp_capabilities(McpCapabilities::new().http(true))
        .session_capabilities(sessions);
    InitializeResponse::new(ProtocolVersion::V1)
        .agent_capabilities(capabilities)
        .agent_info(Implementation::new("scopetree", env!("CARGO_PKG_VERSION")))
}
