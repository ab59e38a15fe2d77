//! What the host writes to the CLI, and the replies that it waits for.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parking_lot::Mutex;
use scopetree::Scope;
use scopetree_process::InputPipe;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};

use crate::message::text;

const QUEUED_LINES: usize = 4096;

/// A queue in front of the CLI's stdin. Sending never waits, so the reader of its stdout can
/// send, and the two never block each other.
#[derive(Clone)]
pub(crate) struct Input {
    /// `None` closes stdin.
    lines: mpsc::Sender<Option<Value>>,
    requests: Arc<Mutex<Requests>>,
}

#[derive(Default)]
struct Requests {
    sent: u64,
    waiting: HashMap<String, oneshot::Sender<Result<Value, String>>>,
}

impl Input {
    pub(crate) fn open(scope: &Scope, mut stdin: InputPipe) -> Self {
        let (lines, mut queue) = mpsc::channel::<Option<Value>>(QUEUED_LINES);
        scope.fork("stdin", async move |_| {
            while let Some(Some(line)) = queue.recv().await {
                // The CLI has gone, and its exit says more than a broken pipe does.
                if stdin.write_all(format!("{line}\n").as_bytes()).await.is_err() {
                    break;
                }
            }
            Ok(())
        });
        Self { lines, requests: Arc::default() }
    }

    /// Each image is a media type and its data.
    pub(crate) fn prompt(&self, text: &str, images: &[(String, Vec<u8>)]) -> anyhow::Result<()> {
        let text = (!text.is_empty()).then(|| json!({ "type": "text", "text": text }));
        let images = images.iter().map(|(media_type, data)| {
            let data = BASE64_STANDARD.encode(data);
            let source = json!({ "type": "base64", "media_type": media_type, "data": data });
            json!({ "type": "image", "source": source })
        });
        let message = json!({ "role": "user", "content": images.chain(text).collect::<Value>() });
        self.send(
            json!({ "type": "user", "session_id": "", "parent_tool_use_id": null, "message": message }),
        )
    }

    /// Sends a control request now, and gives its reply later.
    pub(crate) fn request(
        &self,
        request: Value,
    ) -> impl Future<Output = anyhow::Result<Value>> + Send + use<> {
        let (reply, replied) = oneshot::channel();
        let subtype = text(&request, "subtype").to_owned();
        let mut requests = self.requests.lock();
        requests.sent += 1;
        let id = format!("req_{}", requests.sent);
        requests.waiting.retain(|_, reply| !reply.is_closed());
        requests.waiting.insert(id.clone(), reply);
        let sent =
            self.send(json!({ "type": "control_request", "request_id": id, "request": request }));
        async move {
            sent?;
            let reply = replied.await.context("Claude Code ended before it replied")?;
            reply.map_err(|error| anyhow!("Claude Code refused `{subtype}`: {error}"))
        }
    }

    /// Hands the body of a `control_response` to whoever waits for it.
    pub(crate) fn replied(&self, response: &Value) {
        if let Some(reply) = self.requests.lock().waiting.remove(text(response, "request_id")) {
            let _ = reply.send(match text(response, "subtype") {
                "error" => Err(text(response, "error").into()),
                _ => Ok(response["response"].clone()),
            });
        }
    }

    /// Answers one of the CLI's own requests.
    pub(crate) fn answer(&self, id: &str, answer: Result<Value, String>) -> anyhow::Result<()> {
        let response = match answer {
            Ok(body) => json!({ "subtype": "success", "request_id": id, "response": body }),
            Err(error) => json!({ "subtype": "error", "request_id": id, "error": error }),
        };
        self.send(json!({ "type": "control_response", "response": response }))
    }

    /// Closes stdin after what is queued, and fails the requests that still wait.
    pub(crate) fn close(&self) {
        let _ = self.lines.try_send(None);
        self.requests.lock().waiting.clear();
    }

    fn send(&self, line: Value) -> anyhow::Result<()> {
        if let Err(TrySendError::Full(_)) = self.lines.try_send(Some(line)) {
            bail!("Claude Code has left {QUEUED_LINES} lines of its input unread");
        }
        Ok(())
    }
}
