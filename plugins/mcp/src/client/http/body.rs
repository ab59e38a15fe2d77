//! A response's body as messages, with the same limits as a line on stdio.

use std::{num::NonZeroUsize, sync::Arc};

use bytes::Bytes;
use futures::Stream;
use reqwest::Response;
use rmcp::model::{ErrorData, RequestId, ServerJsonRpcMessage};
use serde_json::json;
use sse_core::{SseDecoder, SseEvent};
use sse_stream::Sse;

use super::endpoint::{Endpoint, root_cause};
use crate::{MAX_LINE_BYTES, client::MAX_VALUES};

const EVENT_BYTES: NonZeroUsize = NonZeroUsize::new(MAX_LINE_BYTES).unwrap();
/// A server cannot have its stream reopened faster than this.
const LEAST_RETRY_MS: u32 = 100;

/// A whole body, or what the server did wrong.
pub(super) async fn text(endpoint: &Endpoint, mut response: Response) -> Result<String, String> {
    let broken = |error| format!("broke off its answer: {}", root_cause(error));
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(broken)? {
        if body.len() + chunk.len() > MAX_LINE_BYTES {
            return Err(format!("answered with more than {MAX_LINE_BYTES} bytes"));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(endpoint.hide_token(String::from_utf8_lossy(&body).into_owned()))
}

/// `text`, or an error under its id if it is not safe to parse.
pub(super) fn checked(text: String) -> String {
    String::from_utf8(crate::lines::check(text.into_bytes(), MAX_VALUES)).unwrap_or_default()
}

/// The events of a stream. One that is too large becomes an error for `request`.
pub(super) fn events(
    endpoint: Arc<Endpoint>,
    response: Response,
    request: Option<RequestId>,
) -> impl Stream<Item = Result<Sse, sse_stream::Error>> + Send {
    let decoder = SseDecoder::with_limit(EVENT_BYTES);
    let events = Events { endpoint, response, request, decoder, unread: Bytes::new() };
    futures::stream::try_unfold(events, async |mut events| {
        Ok(events.next().await?.map(|event| (event, events)))
    })
}

struct Events {
    endpoint: Arc<Endpoint>,
    response: Response,
    request: Option<RequestId>,
    decoder: SseDecoder,
    unread: Bytes,
}

impl Events {
    async fn next(&mut self) -> Result<Option<Sse>, sse_stream::Error> {
        let mut sse = Sse::default();
        loop {
            // A fast server must not keep the task from being interrupted.
            tokio::task::coop::consume_budget().await;
            match self.decoder.next(&mut self.unread) {
                Some(Ok(SseEvent::Message(event))) => {
                    sse.event = Some(event.event.into_owned());
                    sse.id = event.last_event_id.map(|id| id.to_string());
                    sse.data = Some(checked(self.endpoint.hide_token(event.data)));
                }
                Some(Ok(SseEvent::Retry(ms))) => sse.retry = Some(ms.max(LEAST_RETRY_MS).into()),
                Some(Err(_)) => {
                    let message = format!("its answer has more than {MAX_LINE_BYTES} bytes");
                    let error = ErrorData::invalid_request(message, None);
                    let error = ServerJsonRpcMessage::error(error, self.request.clone());
                    sse.data = Some(json!(error).to_string());
                }
                None => {
                    let broken = |error| sse_stream::Error::Body(root_cause(error).into());
                    let Some(chunk) = self.response.chunk().await.map_err(broken)? else {
                        return Ok(None);
                    };
                    self.unread = chunk;
                    continue;
                }
            }
            return Ok(Some(sse));
        }
    }
}
