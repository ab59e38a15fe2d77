//! The HTTP requests under rmcp's streamable HTTP transport.
//!
//! rmcp's own client parses a body whatever it holds, quotes error pages in its log, and cannot be
//! stopped during the handshake.

mod body;
mod endpoint;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{StreamExt, stream::BoxStream};
use reqwest::{
    Method, RequestBuilder, Response, StatusCode,
    header::{ACCEPT, CONTENT_TYPE, HeaderName, HeaderValue},
};
use rmcp::{
    model::{
        ClientJsonRpcMessage, ClientNotification, JsonRpcMessage, RequestId, ServerJsonRpcMessage,
    },
    transport::{
        DynamicTransportError, StreamableHttpClientTransport,
        common::client_side_sse::ExponentialBackoff,
        streamable_http_client::{
            StreamableHttpClient, StreamableHttpClientTransportConfig, StreamableHttpError,
            StreamableHttpPostResponse,
        },
    },
};
use serde_json::json;
use sse_stream::Sse;
use tokio_util::sync::CancellationToken;

pub(super) use self::endpoint::{Endpoint, parse_url};
use super::inbound::News;
use crate::clip;

const SESSION_ID: &str = "mcp-session-id";
const EVENT_STREAM: &str = "text/event-stream";
/// A slow call keeps its request open, and must not hold up the hooks.
const MAX_REQUESTS: usize = 1024;
const LONGEST_RECONNECT_DELAY: Duration = Duration::from_secs(30);

type Failure = StreamableHttpError<Problem>;
type Headers = HashMap<HeaderName, HeaderValue>;
type Events = BoxStream<'static, Result<Sse, sse_stream::Error>>;

/// What the server did, in words that follow its name.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Problem(String);

fn problem(words: String) -> Failure {
    StreamableHttpError::Client(Problem(words))
}

/// What went wrong with a request, if it was one over HTTP.
pub(super) fn explain(error: &DynamicTransportError) -> Option<String> {
    Some(match error.error.downcast_ref::<Failure>()? {
        StreamableHttpError::Client(Problem(words)) => words.clone(),
        other => format!("failed: {other}"),
    })
}

/// Every request and stream ends when `closed` is cancelled.
pub(super) fn transport(
    endpoint: Arc<Endpoint>,
    news: Arc<News>,
    closed: CancellationToken,
) -> StreamableHttpClientTransport<Client> {
    // The URL may hold a key, so rmcp is not told it.
    let mut config =
        StreamableHttpClientTransportConfig::with_uri("").max_concurrent_requests(MAX_REQUESTS);
    let mut reconnects = ExponentialBackoff::default();
    reconnects.max_delay = Some(LONGEST_RECONNECT_DELAY);
    config.retry_config = Arc::new(reconnects);
    let client = Client { endpoint, news, closed, had_session: Arc::default() };
    StreamableHttpClientTransport::with_client(client, config)
}

#[derive(Clone)]
pub(super) struct Client {
    endpoint: Arc<Endpoint>,
    news: Arc<News>,
    closed: CancellationToken,
    had_session: Arc<AtomicBool>,
}

impl Client {
    async fn unless_closed<T>(
        &self,
        exchange: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let finished = self.closed.run_until_cancelled(exchange).await;
        finished.unwrap_or(Err(StreamableHttpError::TransportChannelClosed))
    }

    /// Deals with the statuses whose bodies are of no use.
    async fn send(
        &self,
        mut request: RequestBuilder,
        session: Option<Arc<str>>,
        headers: Headers,
    ) -> Result<Response, Failure> {
        if let Some(session) = &session {
            request = request.header(SESSION_ID, &**session);
        }
        let request = request.header(ACCEPT, "application/json, text/event-stream");
        let response = request.headers(headers.into_iter().collect()).send().await;
        let response = response.map_err(|error| problem(self.endpoint.unreachable(error)))?;
        match response.status() {
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                Err(problem(self.endpoint.unauthorized(status)))
            }
            StatusCode::NOT_FOUND if session.is_some() => Err(StreamableHttpError::SessionExpired),
            status if status.is_redirection() => Err(problem(format!(
                "redirects (HTTP {status}); only a 307 or 308 within its origin is followed, so \
                 give the final `url`"
            ))),
            _ => Ok(response),
        }
    }

    async fn read(
        &self,
        response: Response,
        request: Option<RequestId>,
    ) -> Result<StreamableHttpPostResponse, Failure> {
        let (status, session) = (response.status(), header(&response, SESSION_ID));
        if status.is_success() && (request.is_none() || status == StatusCode::ACCEPTED) {
            return Ok(StreamableHttpPostResponse::Accepted);
        }
        if is_event_stream(&response) {
            return Ok(StreamableHttpPostResponse::Sse(self.events(response, request), session));
        }
        let text = body::text(&self.endpoint, response).await.map_err(problem)?;
        let start = clip(text.trim(), 200);
        let message = match serde_json::from_str(&body::checked(text)) {
            // An error from in front of the server does not know the request's id.
            Ok(ServerJsonRpcMessage::Error(error)) if request.is_some() => {
                ServerJsonRpcMessage::error(error.error, request)
            }
            Ok(message) if status.is_success() => message,
            _ => return Err(problem(format!("answered HTTP {status} with no MCP: {start:?}"))),
        };
        Ok(StreamableHttpPostResponse::Json(message, session))
    }

    fn events(&self, response: Response, request: Option<RequestId>) -> Events {
        let events = body::events(self.endpoint.clone(), response, request);
        events.take_until(self.closed.clone().cancelled_owned()).boxed()
    }

    /// rmcp replaces an expired session by itself, and the new one may have other tools.
    fn note_new_session(&self, message: &ClientJsonRpcMessage) {
        if let JsonRpcMessage::Notification(message) = message
            && matches!(message.notification, ClientNotification::InitializedNotification(_))
            && self.had_session.swap(true, Ordering::Relaxed)
        {
            self.news.tools_changed();
        }
    }
}

impl StreamableHttpClient for Client {
    type Error = Problem;

    async fn post_message(
        &self,
        _: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse, Failure> {
        self.note_new_session(&message);
        let post = self.endpoint.request(Method::POST).header(CONTENT_TYPE, "application/json");
        let post = post.body(json!(message).to_string());
        let request = message.into_request().map(|(_, id)| id);
        let exchange = async { self.read(self.send(post, session, headers).await?, request).await };
        self.unless_closed(exchange).await
    }

    async fn get_stream(
        &self,
        _: Arc<str>,
        session: Option<Arc<str>>,
        last_event_id: Option<String>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<Events, Failure> {
        let mut get = self.endpoint.request(Method::GET);
        if let Some(id) = last_event_id {
            get = get.header("last-event-id", id);
        }
        let response = self.unless_closed(self.send(get, session, headers)).await?;
        match response.status() {
            _ if is_event_stream(&response) => Ok(self.events(response, None)),
            StatusCode::METHOD_NOT_ALLOWED => Err(StreamableHttpError::ServerDoesNotSupportSse),
            status => Err(problem(format!("answered HTTP {status} with no event stream"))),
        }
    }

    async fn delete_session(
        &self,
        _: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<(), Failure> {
        let delete = self.endpoint.request(Method::DELETE);
        self.unless_closed(self.send(delete, Some(session), headers)).await.map(drop)
    }
}

fn header(response: &Response, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}

fn is_event_stream(response: &Response) -> bool {
    let media_type = header(response, CONTENT_TYPE.as_str()).unwrap_or_default();
    response.status().is_success() && media_type.to_ascii_lowercase().starts_with(EVENT_STREAM)
}
