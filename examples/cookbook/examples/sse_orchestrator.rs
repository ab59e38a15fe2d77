//! An axum orchestrator that streams sessions over SSE.
//!
//! The host owns the sessions, so a client that drops stops nothing. It returns with
//! `Last-Event-ID`, and gets what it missed. `main` plays such a client, on loopback.

use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::routing::{get, post};
use futures::{Stream, StreamExt};
use scopetree_host::testing::ScriptedModel;
use scopetree_host::{
    Agent, Cursor, Error, ErrorCode, Host, Location, ModelReply, PluginEntry, SessionOptions,
};
use scopetree_tools::Shell;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::{TcpListener, TcpStream};

type Refusal = (StatusCode, String);

#[derive(Clone)]
struct App {
    location: Location,
    options: SessionOptions,
}

fn refusal(error: Error) -> Refusal {
    let status = match error.code() {
        ErrorCode::InvalidArgument => StatusCode::BAD_REQUEST,
        ErrorCode::UnknownSession => StatusCode::NOT_FOUND,
        ErrorCode::LimitReached => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, error.to_string())
}

async fn create(State(app): State<App>, prompt: String) -> Result<String, Refusal> {
    let session = app.location.open(app.options).await.map_err(refusal)?;
    session.send(prompt).map_err(refusal)?;
    Ok(format!("{}\n", session.id()))
}

async fn events(
    State(app): State<App>,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Result<Sse<impl Stream<Item = Result<sse::Event, axum::Error>>>, Refusal> {
    // This returns the open session, or brings back one that was reaped.
    let session = app.location.resume(&id.into(), app.options).await.map_err(refusal)?;
    let seen = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
    let events = session.events(seen.unwrap_or(Cursor::START));
    let events =
        events.map(|(cursor, event)| sse::Event::default().id(cursor.to_string()).json_data(event));
    Ok(Sse::new(events).keep_alive(KeepAlive::default()))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = ScriptedModel::new()
        .call("shell", json!({ "command": "sleep 0.3; echo built", "background": true }))
        .otherwise(|messages| {
            let heard = messages.iter().any(|message| !message.ended_jobs().is_empty());
            ModelReply::text(if heard { "The build is done." } else { "Building." })
        });
    scopetree::scoped("orchestrator", async |scope| {
        // The host is added after the server's scope, so it closes first and ends the streams.
        let server = scope.child("server");
        let host = Host::builder().parent(&scope).build().await?;
        let location = host.location(".")?;
        location.activate([PluginEntry::new(Shell::default())]).await?;
        let options =
            SessionOptions::new().backend(Agent::new(model)).idle_limit(Duration::from_secs(600));

        let routes = axum::Router::new()
            .route("/sessions", post(create))
            .route("/sessions/{id}/events", get(events));
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let serve = axum::serve(listener, routes.with_state(App { location, options }));
        server.fork_graceful("http", Duration::from_secs(10), async |_, stop| {
            Ok(serve.with_graceful_shutdown(stop.cancelled_owned()).await?)
        });

        flaky_client(address).await
    })
    .await?;
    Ok(())
}

/// Hangs up after every event, and still sees each one once.
async fn flaky_client(address: SocketAddr) -> anyhow::Result<()> {
    let mut reply = request(address, "POST /sessions", "Content-Length: 5", "Build").await?;
    let id = format!("ses_{}", line_after(&mut reply, "ses_").await?);
    let (mut cursor, mut types) = ("0".to_owned(), Vec::new());
    loop {
        let path = format!("GET /sessions/{id}/events");
        let mut stream = request(address, &path, &format!("Last-Event-ID: {cursor}"), "").await?;
        cursor = line_after(&mut stream, "id: ").await?;
        let event: Value = serde_json::from_str(&line_after(&mut stream, "data: ").await?)?;
        println!("{cursor} {event}");
        types.push(event["type"].clone());
        if event["text"] == "The build is done." {
            assert_eq!(types.iter().filter(|kind| *kind == "notice").count(), 1);
            return Ok(());
        }
    }
}

type Reply = Lines<BufReader<TcpStream>>;

async fn request(
    address: SocketAddr,
    target: &str,
    header: &str,
    body: &str,
) -> anyhow::Result<Reply> {
    let mut socket = TcpStream::connect(address).await?;
    socket.write_all(format!("{target} HTTP/1.0\r\n{header}\r\n\r\n{body}").as_bytes()).await?;
    Ok(BufReader::new(socket).lines())
}

async fn line_after(reply: &mut Reply, prefix: &str) -> anyhow::Result<String> {
    while let Some(line) = reply.next_line().await? {
        if let Some(rest) = line.strip_prefix(prefix) {
            return Ok(rest.to_owned());
        }
    }
    anyhow::bail!("the reply ended without {prefix:?}")
}
