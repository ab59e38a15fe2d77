//! Serves a session's tools.

mod handler;
mod reply;
mod schema;
mod sessions;
mod wire;

use std::{io, sync::Arc, time::Duration};

use scopetree::{Cause, Scope, ScopeOptions};
use scopetree_host::Session;
use tokio::io::{AsyncRead, AsyncWrite};

use self::{
    handler::Handler,
    sessions::Sessions,
    wire::{Connection, Wire},
};

/// How long calls get to finish once the input has ended, so that requests can be piped in.
const LAST_CALLS: Duration = Duration::from_millis(500);
/// How long the last replies wait for a client that is not reading.
const LAST_WRITES: Duration = Duration::from_secs(1);
const BRIEF_WAIT: Duration = Duration::from_secs(50);
/// The most JSON values in one request.
const MAX_VALUES: usize = 1 << 16;

/// Offers the tools of a session that has no backend to one MCP client.
///
/// Calls run concurrently, and go through the session's hooks. A reply is the tool's result object
/// with the pending `notices` added. A job's result counts as delivered only once a reply that
/// includes it has been written.
#[derive(Debug, Clone)]
#[must_use = "a server does nothing until it serves"]
pub struct Server {
    sessions: Sessions,
    hidden: Vec<String>,
    instructions: Option<String>,
    is_brief: bool,
}

/// Why serving ended other than by the client leaving or the session closing.
#[derive(Debug, thiserror::Error)]
#[error("cannot serve MCP: {}", .0.summary())]
pub struct ServeError(Cause);

impl Server {
    /// A server for every tool of `session`.
    pub fn new(session: Session) -> Self {
        let sessions = Sessions { main: session, inherited: Vec::new() };
        Self { sessions, hidden: Vec::new(), instructions: None, is_brief: false }
    }

    /// Also delivers the notices of `session`, which an earlier server left, and answers calls
    /// about its jobs. New jobs start in the server's own session.
    pub fn inherit(mut self, session: Session) -> Self {
        self.sessions.inherited.push(session);
        self
    }

    /// Neither lists nor runs the tool with this name.
    pub fn hide(mut self, tool: impl Into<String>) -> Self {
        self.hidden.push(tool.into());
        self
    }

    /// Sets what the client is told about using the tools. The instructions of the plugins that are
    /// active when serving begins follow it.
    pub fn instructions(mut self, text: impl Into<String>) -> Self {
        self.instructions = Some(text.into());
        self
    }

    /// Replies with the [brief form](scopetree_host::brief) of each result, as text alone.
    ///
    /// The tools then wait 50 seconds by default, since most clients give up after 60.
    pub fn brief(mut self) -> Self {
        self.is_brief = true;
        self
    }

    /// Serves one JSON message per line, until `input` ends, `output` breaks or the session closes.
    ///
    /// Calls still in flight are then cancelled, as they are if this future is dropped. Jobs keep
    /// running until the caller closes their session.
    pub async fn serve<R, W>(self, input: R, output: W) -> Result<(), ServeError>
    where
        R: AsyncRead + Send + Unpin + 'static,
        W: AsyncWrite + Send + Unpin + 'static,
    {
        for session in self.sessions.all().filter(|_| self.is_brief) {
            session.reply_briefly(BRIEF_WAIT);
        }
        let connection = Arc::new(Connection::default());
        let input = crate::lines::checked(input, MAX_VALUES);
        let (wire, scope) =
            (Wire::new(input, output, connection.clone()), self.sessions.main.scope().clone());
        match scope.scoped("mcp", async |scope| self.run(&scope, wire, connection).await).await {
            Err(cause) if !cause.is_interrupted() && !cause.is_closed() => Err(ServeError(cause)),
            _ => Ok(()),
        }
    }

    /// [Serves](Self::serve) on this process's stdin and stdout, which nothing else may use.
    ///
    /// Unless both are pipes on Linux, a read of stdin may be left waiting on a blocking thread.
    /// End the runtime with `shutdown_background`, or it waits for that read.
    pub async fn serve_stdio(self) -> Result<(), ServeError> {
        let (input, output) = rmcp::transport::io::stdio_pipes();
        tokio::select! {
            served = self.serve(input, output) => served,
            _ = stdout_broken() => Ok(()),
        }
    }

    async fn run(
        mut self,
        scope: &Scope,
        wire: impl rmcp::transport::Transport<rmcp::RoleServer, Error = io::Error> + 'static,
        connection: Arc<Connection>,
    ) -> anyhow::Result<()> {
        let of_plugins = self.sessions.main.offer().await.instructions;
        let paragraphs: Vec<_> = self.instructions.take().into_iter().chain(of_plugins).collect();
        self.instructions = (!paragraphs.is_empty()).then(|| paragraphs.join("\n\n"));
        let requests = scope.child_with("requests", ScopeOptions::new().parallel());
        let handler = Handler::new(self, requests.clone(), connection.clone());
        let service = match rmcp::serve_server(handler, wire).await {
            Ok(service) => service,
            Err(_) if connection.input_ended.is_cancelled() => return connection.outcome(),
            Err(error) => return Err(error.into()),
        };
        // rmcp runs tasks of its own. They end with this scope, since this waits for them.
        let closing = connection.clone();
        scope.defer(async move |_| {
            closing.input_ended.cancel();
            let closed = requests.close().await;
            let mut stopped = std::pin::pin!(service.cancel());
            if tokio::time::timeout(LAST_WRITES, &mut stopped).await.is_err() {
                closing.output_ended.cancel();
                stopped.await?;
            }
            Ok(closed?)
        })?;
        connection.input_ended.cancelled().await;
        let _ = tokio::time::timeout(LAST_CALLS, connection.all_answered()).await;
        connection.outcome()
    }
}

/// Resolves when nobody reads stdout any more, which an idle server would not otherwise notice.
async fn stdout_broken() {
    #[cfg(unix)]
    {
        use std::os::fd::AsFd;
        use tokio::{io::Interest, net::unix::pipe::Sender};

        // Only watched and never written, so it can stay blocking.
        let copy = io::stdout().as_fd().try_clone_to_owned();
        if let Ok(stdout) = copy.and_then(Sender::from_owned_fd_unchecked)
            && stdout.ready(Interest::ERROR).await.is_ok()
        {
            return;
        }
    }
    std::future::pending().await
}
