//! The transport, which alone knows whether a reply was written.
//!
//! rmcp silently drops the reply to a cancelled call, so a handler cannot acknowledge what it
//! returns. It leaves its receipts here instead. rmcp acts on each message before it asks for the
//! next, so a call is open here exactly as long as rmcp would still send its reply.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use rmcp::{
    RoleServer,
    model::{
        ClientJsonRpcMessage, ClientNotification, ClientRequest, JsonRpcMessage, RequestId,
        ServerJsonRpcMessage,
    },
    transport::{Transport, async_rw::AsyncRwTransport},
};
use scopetree_host::Receipt;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{Notify, OwnedSemaphorePermit},
};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

/// With this many messages waiting for a client that does not read, no more input is taken.
const MAX_UNWRITTEN: usize = 1024;
/// How clients say that they cancel because of their own time limit, and not for their user.
const TIMEOUT_WORDS: &[&str] = &["timeout", "timed out", "timed_out", "time out", "deadline"];

/// What goes with a reply.
#[derive(Default)]
pub(super) struct Attached {
    /// Acknowledged once it is written.
    pub(super) receipts: Vec<Receipt>,
    pub(super) memory: Option<OwnedSemaphorePermit>,
}

#[derive(Default)]
struct OpenCall {
    attached: Attached,
    /// Cancelled when the client gives up because its own time limit has run out.
    timed_out: CancellationToken,
    /// Cancelled when the handler returns. `None` until it starts.
    handled: Option<CancellationToken>,
}

/// A handler's part in its call.
pub(super) struct Handling {
    pub(super) timed_out: CancellationToken,
    _handled: DropGuard,
}

/// What the transport, the handler and the server share.
#[derive(Default)]
pub(super) struct Connection {
    pub(super) input_ended: CancellationToken,
    pub(super) output_ended: CancellationToken,
    /// The calls that are neither answered nor cancelled, each with what its reply will carry.
    open_calls: Mutex<HashMap<RequestId, OpenCall>>,
    /// One for each call that has timed out and whose handler may not have returned.
    winding_up: Mutex<Vec<CancellationToken>>,
    unwritten: TaskTracker,
    /// A call was closed, or a message written.
    changed: Notify,
    write_error: OnceLock<io::Error>,
}

impl Connection {
    pub(super) fn handle(&self, call: &RequestId) -> Handling {
        let handled = CancellationToken::new();
        let timed_out = self.open_calls.lock().get_mut(call).map(|open| {
            open.handled = Some(handled.clone());
            open.timed_out.clone()
        });
        Handling { timed_out: timed_out.unwrap_or_default(), _handled: handled.drop_guard() }
    }

    /// Waits for the calls that have timed out, so that the very next reply can name their jobs.
    pub(super) async fn timeouts_handled(&self) {
        let winding_up = self.winding_up.lock().clone();
        for handled in winding_up {
            handled.cancelled().await;
        }
    }

    fn cancel(&self, call: Option<&RequestId>, reason: Option<&str>) {
        let reason = reason.unwrap_or_default().to_lowercase();
        let is_timeout = TIMEOUT_WORDS.iter().any(|word| reason.contains(word));
        if let OpenCall { timed_out, handled: Some(handled), .. } = self.close_call(call)
            && is_timeout
        {
            timed_out.cancel();
            let mut winding_up = self.winding_up.lock();
            winding_up.retain(|handled| !handled.is_cancelled());
            winding_up.push(handled);
        }
    }

    /// Keeps `attached` until the reply to `call` is written, or never will be.
    pub(super) fn attach(&self, call: &RequestId, attached: Attached) {
        if let Some(open) = self.open_calls.lock().get_mut(call) {
            open.attached = attached;
        }
    }

    pub(super) async fn all_answered(&self) {
        self.until(|| self.open_calls.lock().is_empty() || self.output_ended.is_cancelled()).await;
    }

    /// A client that has gone is no failure.
    pub(super) fn outcome(&self) -> anyhow::Result<()> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        match self.write_error.get() {
            Some(error) if !matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                anyhow::bail!("a reply could not be written: {error}")
            }
            _ => Ok(()),
        }
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        loop {
            let changed = self.changed.notified();
            if holds() {
                return;
            }
            changed.await;
        }
    }

    fn close_call(&self, call: Option<&RequestId>) -> OpenCall {
        let open = call.and_then(|call| self.open_calls.lock().remove(call));
        self.changed.notify_waiters();
        open.unwrap_or_default()
    }

    /// Takes note of a message, and says whether rmcp should see it.
    fn admit(&self, message: &ClientJsonRpcMessage) -> bool {
        match message {
            JsonRpcMessage::Request(request) => {
                let mut open_calls = self.open_calls.lock();
                // Two replies under one id could not be told apart, here or by the client.
                if open_calls.contains_key(&request.id) {
                    tracing::warn!("ignored a request whose id {} is still in use", request.id);
                    return false;
                }
                if matches!(request.request, ClientRequest::CallToolRequest(_)) {
                    open_calls.insert(request.id.clone(), OpenCall::default());
                }
                true
            }
            JsonRpcMessage::Notification(message) => {
                if let ClientNotification::CancelledNotification(cancel) = &message.notification {
                    self.cancel(cancel.params.request_id.as_ref(), cancel.params.reason.as_deref());
                }
                true
            }
            // This server asks nothing, and before the handshake an answer would end it.
            JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_) => false,
        }
    }

    async fn write(&self, message: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        let written = self.output_ended.run_until_cancelled(message).await;
        let Err(error) = written.unwrap_or(Err(io::ErrorKind::BrokenPipe.into())) else {
            return Ok(());
        };
        let kind = error.kind();
        let _ = self.write_error.set(error);
        self.output_ended.cancel();
        self.input_ended.cancel();
        Err(kind.into())
    }
}

pub(super) struct Wire<R: AsyncRead, W: AsyncWrite> {
    lines: AsyncRwTransport<RoleServer, R, W>,
    connection: Arc<Connection>,
}

impl<R, W> Wire<R, W>
where
    R: AsyncRead + Send + Unpin,
    W: AsyncWrite + Send + Unpin + 'static,
{
    pub(super) fn new(input: R, output: W, connection: Arc<Connection>) -> Self {
        let lines = AsyncRwTransport::new(input, output);
        Self { lines: lines.with_max_line_length(crate::MAX_LINE_BYTES), connection }
    }
}

impl<R, W> Transport<RoleServer> for Wire<R, W>
where
    R: AsyncRead + Send + Unpin,
    W: AsyncWrite + Send + Unpin + 'static,
{
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let connection = self.connection.clone();
        let unwritten = connection.unwritten.token();
        let call = connection.close_call(match &message {
            JsonRpcMessage::Response(response) => Some(&response.id),
            JsonRpcMessage::Error(error) => error.id.as_ref(),
            _ => None,
        });
        let Attached { mut receipts, memory } = call.attached;
        if matches!(message, JsonRpcMessage::Error(_)) {
            receipts.clear();
        }
        let write = self.lines.send(message);
        async move {
            let written = connection.write(write).await;
            drop((unwritten, memory));
            connection.changed.notify_waiters();
            written?;
            let acknowledged = receipts.into_iter().map(Receipt::acknowledge);
            if let Err(error) = futures::future::try_join_all(acknowledged).await {
                tracing::warn!("a notice was delivered but not recorded as heard: {error}");
            }
            Ok(())
        }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        let Self { lines, connection } = self;
        let next = async {
            connection.until(|| connection.unwritten.len() < MAX_UNWRITTEN).await;
            loop {
                let message = lines.receive().await?;
                if connection.admit(&message) {
                    return Some(message);
                }
            }
        };
        let message = connection.input_ended.run_until_cancelled(next).await.flatten();
        if message.is_none() {
            connection.input_ended.cancel();
        }
        message
    }

    async fn close(&mut self) -> io::Result<()> {
        let closed = self.connection.output_ended.run_until_cancelled(self.lines.close()).await;
        closed.unwrap_or(Ok(()))
    }
}
