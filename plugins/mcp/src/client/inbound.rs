//! What a server sends unasked: its requests, which are limited, and its notifications.
//!
//! rmcp starts a task for each message and queues each reply, whatever the other side reads.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use rmcp::{
    RoleClient,
    model::{
        ClientJsonRpcMessage, JsonRpcMessage, RequestId, ServerJsonRpcMessage, ServerNotification,
    },
    transport::Transport,
};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::sync::CancellationToken;

/// With this many replies unwritten, nothing more is read from the server.
const MAX_UNANSWERED: usize = 64;
const NOTIFY: &str = "scopetree/notify";

pub(super) type OnNotify = Arc<dyn Fn(Value) + Send + Sync>;

/// What a connection has heard from its server.
#[derive(Default)]
pub(super) struct News {
    /// Counts the times that its tools may have changed.
    pub(super) tool_changes: watch::Sender<u64>,
    /// Nothing more can come.
    pub(super) ended: CancellationToken,
    /// How long a write waited, if that ended the connection.
    pub(super) stalled_for: OnceLock<Duration>,
    pub(super) on_notify: Option<OnNotify>,
}

impl News {
    pub(super) fn tools_changed(&self) {
        self.tool_changes.send_modify(|count| *count += 1);
    }
}

pub(super) struct Paced<T> {
    transport: T,
    news: Arc<News>,
    write_limit: Option<Duration>,
    room: Arc<Semaphore>,
    unanswered: HashMap<RequestId, OwnedSemaphorePermit>,
}

impl<T> Paced<T> {
    /// A write that takes longer than `write_limit` ends the connection.
    pub(super) fn new(transport: T, news: Arc<News>, write_limit: Option<Duration>) -> Self {
        let room = Arc::new(Semaphore::new(MAX_UNANSWERED));
        Self { transport, news, write_limit, room, unanswered: HashMap::new() }
    }

    /// Takes note of a message, and says whether rmcp should see it.
    fn admit(&mut self, message: &ServerJsonRpcMessage, place: OwnedSemaphorePermit) -> bool {
        match message {
            // rmcp answers a repeated id only once.
            JsonRpcMessage::Request(request) => {
                self.unanswered.insert(request.id.clone(), place).is_none()
            }
            JsonRpcMessage::Notification(message) => self.note(&message.notification),
            JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_) => true,
        }
    }

    fn note(&mut self, notification: &ServerNotification) -> bool {
        match notification {
            ServerNotification::ProgressNotification(_)
            | ServerNotification::SubscriptionsAcknowledgedNotification(_) => return true,
            ServerNotification::CancelledNotification(cancelled) => {
                if let Some(id) = &cancelled.params.request_id {
                    self.unanswered.remove(id);
                }
                return true;
            }
            ServerNotification::ToolListChangedNotification(_) => self.news.tools_changed(),
            ServerNotification::CustomNotification(custom) if custom.method == NOTIFY => {
                if let Some(on_notify) = &self.news.on_notify {
                    on_notify(custom.params.clone().unwrap_or_default());
                }
            }
            _ => {}
        }
        false
    }
}

impl<T: Transport<RoleClient>> Transport<RoleClient> for Paced<T> {
    type Error = T::Error;

    fn send(
        &mut self,
        message: ClientJsonRpcMessage,
    ) -> impl Future<Output = Result<(), T::Error>> + Send + 'static {
        let answered = match &message {
            JsonRpcMessage::Response(response) => Some(&response.id),
            JsonRpcMessage::Error(error) => error.id.as_ref(),
            _ => None,
        };
        let place = answered.and_then(|id| self.unanswered.remove(id));
        let (news, limit) = (self.news.clone(), self.write_limit);
        let write = self.transport.send(message);
        async move {
            let _until_written = place;
            let mut write = std::pin::pin!(write);
            if let Some(limit) = limit {
                if let Ok(written) = tokio::time::timeout(limit, &mut write).await {
                    return written;
                }
                let _ = news.stalled_for.set(limit);
                news.ended.cancel();
            }
            write.await
        }
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        let ended = self.news.ended.clone();
        let next = async {
            loop {
                let place = self.room.clone().acquire_owned().await.ok()?;
                let message = self.transport.receive().await?;
                if self.admit(&message, place) {
                    return Some(message);
                }
            }
        };
        let message = ended.run_until_cancelled(next).await.flatten();
        if message.is_none() {
            ended.cancel();
        }
        message
    }

    async fn close(&mut self) -> Result<(), T::Error> {
        self.transport.close().await
    }
}
