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
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// With this many messages waiting for a client that does not read, no more input is taken.
const MAX_UNWRITTEN: usize = 1024;

/// What goes with a reply.
#[derive(Default)]
pub(super) struct Attached {
    /// Acknowledged once it is written.
    pub(super) receipts: Vec<Receipt>,
    pub(super) memory: Option<OwnedSemaphorePermit>,
}

/// What the transport, the handler and the server share.
#[derive(Default)]
pub(super) struct Connection {
    pub(super) input_ended: CancellationToken,
    pub(super) output_ended: CancellationToken,
    /// The calls that are neither answered nor cancelled, each with what its reply will carry.
    open_calls: Mutex<HashMap<RequestId, Attached>>,
    unwritten: TaskTracker,
    /// A call was closed, or a message written.
    changed: Notify,
    write_error: OnceLock<io::Error>,
}

impl Connection {
    /// Keeps `attached` until the reply to `call` is written, or never will be.
    pub(super) fn attach(&self, call: &RequestId, attached: Attached) {
        if let Some(open) = self.open_calls.lock().get_mut(call) {
            *open = attached;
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

    fn close_call(&self, call: Option<&RequestId>) -> Attached {
        let attached = call.and_then(|call| self.open_calls.lock().remove(call));
        self.changed.notify_waiters();
        attached.unwrap_or_default()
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
                    open_calls.insert(request.id.clone(), Attached::default());
                }
                true
            }
            JsonRpcMessage::Notification(message) => {
                if let ClientNotification::CancelledNotification(cancel) = &message.notification {
                    self.close_call(cancel.params.request_id.as_ref());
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
        let Attached { mut receipts, memory } = connection.close_call(match &message {
            JsonRpcMessage::Response(response) => Some(&response.id),
            JsonRpcMessage::Error(error) => error.id.as_ref(),
            _ => None,
        });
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
