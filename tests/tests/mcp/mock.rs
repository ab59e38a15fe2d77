//! An MCP server over HTTP that answers as a test tells it to.

use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, routing::post};
use serde_json::{Value, json};
use tokio::sync::oneshot;

type Seen = Arc<Mutex<Vec<(HeaderMap, Value)>>>;

/// It has a runtime of its own, so that a test's host is not blamed for its tasks.
pub(crate) struct Mock {
    pub(crate) url: String,
    seen: Seen,
    stop: Option<(oneshot::Sender<()>, std::thread::JoinHandle<()>)>,
}

impl Mock {
    /// Where `answer` gives nothing, it acts as an older server with the tool `poke`.
    pub(crate) fn start(
        answer: impl Fn(&Value) -> Option<Response> + Send + Sync + 'static,
    ) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("http://{}/mcp", listener.local_addr().unwrap());
        let (seen, answer) = (Seen::default(), Arc::new(answer));
        let log = seen.clone();
        let handle = move |headers: HeaderMap, Json(request): Json<Value>| async move {
            let accepted = headers["accept"].to_str().unwrap();
            assert!(accepted.contains("application/json") && accepted.contains("event-stream"));
            log.lock().unwrap().push((headers, request.clone()));
            answer(&request).unwrap_or_else(|| usual(&request))
        };
        let routes = Router::new().route("/mcp", post(handle));
        let (stop, stopped) = oneshot::channel();
        let serve = async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            tokio::select! {
                served = axum::serve(listener, routes) => served.unwrap(),
                _ = stopped => {}
            }
        };
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
        let thread = std::thread::spawn(move || runtime().unwrap().block_on(serve));
        Self { url, seen, stop: Some((stop, thread)) }
    }

    pub(crate) fn headers(&self) -> Vec<HeaderMap> {
        self.seen.lock().unwrap().iter().map(|seen| seen.0.clone()).collect()
    }

    /// The params of each request of `method` so far, without `_meta`.
    pub(crate) fn params(&self, method: &str) -> Vec<Value> {
        let seen = self.seen.lock().unwrap();
        let requests = seen.iter().filter(|seen| seen.1["method"] == method);
        let params = requests.map(|seen| seen.1["params"].as_object().unwrap().clone());
        params.map(|params| params.into_iter().filter(|it| it.0 != "_meta").collect()).collect()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        let (stop, thread) = self.stop.take().unwrap();
        drop(stop);
        thread.join().unwrap();
    }
}

fn usual(request: &Value) -> Response {
    match request["method"].as_str().unwrap_or_default() {
        _ if request.get("id").is_none() => StatusCode::ACCEPTED.into_response(),
        "initialize" => greeting(request, json!({ "tools": {} })),
        "tools/list" => reply(request, json!({ "tools": [{ "name": "poke", "inputSchema": {} }] })),
        "tools/call" => reply(request, text("ouch")),
        _ => (StatusCode::BAD_REQUEST, "initialize first").into_response(),
    }
}

pub(crate) fn greeting(request: &Value, capabilities: Value) -> Response {
    let info = json!({ "name": "mock", "version": "1" });
    let hello = json!({ "protocolVersion": "2025-06-18", "capabilities": capabilities, "serverInfo": info });
    reply(request, hello)
}

pub(crate) fn text(text: &str) -> Value {
    json!({ "content": [{ "type": "text", "text": text }] })
}

pub(crate) fn response(request: &Value, result: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": request["id"], "result": result })
}

pub(crate) fn reply(request: &Value, result: Value) -> Response {
    Json(response(request, result)).into_response()
}

pub(crate) fn events(messages: &[Value]) -> Response {
    let events: String = messages.iter().map(|message| format!("data: {message}\n\n")).collect();
    ([("content-type", "text/event-stream")], events).into_response()
}

/// A body that never ends: `piece` again and again, or with an empty one, silence.
pub(crate) fn endless(media_type: &'static str, piece: &'static str) -> Response {
    let pieces = futures::stream::unfold(piece.repeat(1 << 14), async |piece| {
        if piece.is_empty() {
            std::future::pending::<()>().await;
        }
        Some((std::io::Result::Ok(piece.clone()), piece))
    });
    ([("content-type", media_type)], axum::body::Body::from_stream(pieces)).into_response()
}
