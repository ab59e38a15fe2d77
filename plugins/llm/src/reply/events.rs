//! One HTTP exchange as server-sent events, with a bound on every size and wait.

use std::num::NonZeroUsize;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{Response, StatusCode};
use sse_core::{SseDecoder, SseEvent};
use tokio::time::{Instant, timeout};

use crate::codec::Request;
use crate::endpoint::root_cause;
use crate::failure::Failure;
use crate::model::Settings;

const EVENT_MIB: usize = 16;
const EVENT_BYTES: NonZeroUsize = NonZeroUsize::new(EVENT_MIB << 20).unwrap();
/// These bound a server that streams, or sends pings, for ever.
const STREAM_MIB: usize = 64;
const STREAM_TIME: Duration = Duration::from_secs(2 * 60 * 60);
const ERROR_BYTES: usize = 64 << 10;
const ERROR_TIME: Duration = Duration::from_secs(10);
/// For the end of the body after the end of the reply.
const LINGER: Duration = Duration::from_millis(50);

pub(super) struct Events<'a> {
    settings: &'a Settings,
    response: Response,
    decoder: SseDecoder,
    unread: Bytes,
    started: Instant,
    bytes: usize,
    bytes_since_event: usize,
    has_event: bool,
}

impl<'a> Events<'a> {
    pub(super) async fn open(settings: &'a Settings, request: Request) -> Result<Self, Failure> {
        let endpoint = &settings.endpoint;
        let sending = (endpoint.client.post(endpoint.url.clone()))
            .header(ACCEPT, "text/event-stream")
            .headers(request.headers)
            .body(request.body)
            .send();
        let response = unless_stalled(settings, sending).await?;
        let mut response = response.map_err(|error| Failure::unanswered(settings, &error))?;
        if response.status() != StatusCode::OK {
            let body = read_some(&mut response, ERROR_TIME.min(settings.stall_timeout)).await;
            return Err(Failure::refused(settings, response.status(), response.headers(), &body));
        }
        settings.has_answered.store(true, Ordering::Relaxed);
        Ok(Self {
            settings,
            response,
            decoder: SseDecoder::with_limit(EVENT_BYTES),
            unread: Bytes::new(),
            started: Instant::now(),
            bytes: 0,
            bytes_since_event: 0,
            has_event: false,
        })
    }

    /// The next event's data, or `None` at the end of the body.
    pub(super) async fn next(&mut self) -> Result<Option<String>, Failure> {
        loop {
            // A fast server must not keep the task from being interrupted.
            tokio::task::coop::consume_budget().await;
            match self.decoder.next(&mut self.unread) {
                Some(Ok(SseEvent::Message(event))) if !event.data.trim().is_empty() => {
                    self.has_event = true;
                    self.bytes_since_event = 0;
                    return Ok(Some(event.data));
                }
                Some(Ok(_)) => {}
                Some(Err(_)) => return Err(self.event_too_large()),
                None if self.read().await? => {}
                None if self.has_event || self.is_event_stream() => return Ok(None),
                None => {
                    let address = &self.settings.endpoint.address;
                    let message = format!("{address} answered without an event stream");
                    return Err(Failure::fatal(message));
                }
            }
        }
    }

    /// Reads past the end of the reply, so that the connection can be used again.
    pub(super) async fn close(mut self) {
        read_some(&mut self.response, LINGER).await;
    }

    /// Whether there was more to read.
    async fn read(&mut self) -> Result<bool, Failure> {
        let settings = self.settings;
        if self.bytes_since_event > EVENT_BYTES.get() {
            return Err(self.event_too_large());
        }
        if self.bytes > STREAM_MIB << 20 {
            return Err(Failure::cut_off(settings, &format!("its stream passed {STREAM_MIB} MiB")));
        }
        if self.started.elapsed() > STREAM_TIME {
            return Err(Failure::cut_off(settings, &format!("it took more than {STREAM_TIME:?}")));
        }
        let chunk = unless_stalled(settings, self.response.chunk()).await?;
        let chunk = chunk.map_err(|error| Failure::broken(settings, &root_cause(&error)))?;
        let Some(chunk) = chunk else { return Ok(false) };
        self.bytes += chunk.len();
        self.bytes_since_event += chunk.len();
        self.unread = chunk;
        Ok(true)
    }

    fn is_event_stream(&self) -> bool {
        let content_type = self.response.headers().get(CONTENT_TYPE);
        content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"))
    }

    fn event_too_large(&self) -> Failure {
        Failure::cut_off(self.settings, &format!("an event passed {EVENT_MIB} MiB"))
    }
}

async fn unless_stalled<T>(
    settings: &Settings,
    step: impl Future<Output = T>,
) -> Result<T, Failure> {
    let limit = settings.stall_timeout;
    timeout(limit, step).await.map_err(|_| {
        let address = &settings.endpoint.address;
        Failure::fatal(format!("timed out: {address} sent nothing for {limit:?}"))
    })
}

/// The start of what is left of a body.
async fn read_some(response: &mut Response, limit: Duration) -> String {
    let mut body = Vec::new();
    let read = async {
        while body.len() < ERROR_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk[..chunk.len().min(ERROR_BYTES - body.len())]);
        }
    };
    let _ = timeout(limit, read).await;
    String::from_utf8_lossy(&body).into_owned()
}
