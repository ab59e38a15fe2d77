//! An axum orchestrator that streams sessions over SSE, and is redeployed in the middle of one.
//!
//! The host owns the sessions, so a client that drops stops nothing: it returns with
//! `Last-Event-ID`. `main` plays such a client. `scopetree tree --state DIR` shows the host.

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Result, Sse, sse};
use axum::routing::{get, post};
use futures::StreamExt;
use scopetree::Scope;
use scopetree_host::testing::ScriptedModel;
use scopetree_host::{Agent, AgentSpec, Approval, Budget, Cursor, Error, ErrorCode};
use scopetree_host::{Host, Location, ModelReply, SessionOptions};
use scopetree_sqlite::SqliteStore;
use scopetree_tools::{Permissions, Shell};
use serde_json::{Value, json};
use std::time::Duration;

fn options() -> SessionOptions {
    SessionOptions::new().approvals_by_id().idle_limit(Duration::from_secs(600))
}

fn refusal(error: Error) -> (StatusCode, String) {
    let status = match error.code() {
        ErrorCode::InvalidArgument => StatusCode::BAD_REQUEST,
        ErrorCode::UnknownSession => StatusCode::NOT_FOUND,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, error.to_string())
}

async fn create(app: State<Location>, Path(agent): Path<String>, prompt: String) -> Result<String> {
    let options = options().agent(agent).budget(Budget::new().tokens(100_000));
    let session = app.open(options).await.map_err(refusal)?;
    session.enqueue(prompt).await.map_err(refusal)?;
    Ok(session.id().to_string())
}

async fn allow(app: State<Location>, Path(id): Path<String>, approval: String) -> Result<()> {
    let session = app.resume(&id.into(), options()).await.map_err(refusal)?;
    Ok(session.answer_approval(&approval, Approval::Allow).await.map_err(refusal)?)
}

async fn events(
    app: State<Location>,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    // This returns the open session, or brings back one that was reaped.
    let session = app.resume(&id.into(), options()).await.map_err(refusal)?;
    let seen = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
    let events = session.events(seen.unwrap_or(Cursor::START));
    let events = events.map(|(at, it)| sse::Event::default().id(at.to_string()).json_data(it));
    Ok(Sse::new(events).keep_alive(sse::KeepAlive::default()))
}

/// Starts a host that goes on with whatever the last one left, and returns it with its URL.
async fn deploy(scope: &Scope, state: &std::path::Path) -> anyhow::Result<(Host, String)> {
    let model = ScriptedModel::new()
        .call("shell", json!({ "command": "echo built" }))
        .otherwise(|_| ModelReply::text("The build is done."));
    let builder = AgentSpec::new("builder").backend(Agent::new(model)).tools(["shell"]);
    // The host is added after the server's scope, so it closes first and ends the streams.
    let (server, store) = (scope.child("server"), SqliteStore::open(state).await?);
    let host = Host::builder().parent(scope).store(store).state_dir(state);
    let host = host.agent(builder).build().await?;
    scopetree_control::serve(host.scope(), host.clone(), state)?;
    let location = host.location(".")?;
    location.activate([Permissions::new().into(), Shell::new().into()]).await?;
    for (id, resumed) in location.take_over(options()).await? {
        println!("taking over {id}: {resumed:?}");
    }

    let routes = axum::Router::new()
        .route("/agents/{name}", post(create))
        .route("/sessions/{id}", get(events).post(allow));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    let serve = axum::serve(listener, routes.with_state(location));
    server.fork_graceful("http", Duration::from_secs(10), async |_, stop| {
        Ok(serve.with_graceful_shutdown(stop.cancelled_owned()).await?)
    });
    Ok((host, url))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (state, http) = (tempfile::tempdir()?, reqwest::Client::builder().no_proxy().build()?);
    Ok(scopetree::scoped("orchestrator", async |scope| {
        let (old, url) = deploy(&scope, state.path()).await?;
        let created = http.post(format!("{url}/agents/builder")).body("Build it.").send().await?;
        let path = format!("/sessions/{}", created.text().await?);
        let approval = next_of("approval", &http, &(url + &path)).await?["id"].take();
        old.suspend().await?;

        let url = deploy(&scope, state.path()).await?.1 + &path;
        http.post(&url).body(approval.as_str().unwrap_or_default().to_owned()).send().await?;
        assert_eq!(next_of("tool_result", &http, &url).await?["output"]["text"], "built\n");
        assert_eq!(
            scopetree_control::Client::new(state.path())?.hosts(Duration::MAX).await?.len(),
            1
        );
        Ok(())
    })
    .await?)
}

/// Hangs up after every event, and still sees each one once.
async fn next_of(kind: &str, http: &reqwest::Client, url: &str) -> anyhow::Result<Value> {
    let mut seen = Cursor::START.to_string();
    loop {
        let mut stream = http.get(url).header("last-event-id", seen).send().await?;
        let chunk = String::from_utf8(stream.chunk().await?.unwrap_or_default().into())?;
        let field = |name| chunk.lines().find_map(|line| line.strip_prefix(name));
        let event: Value = serde_json::from_str(field("data: ").unwrap_or_default())?;
        seen = field("id: ").unwrap_or_default().to_owned();
        println!("{seen} {event}");
        if event["type"] == kind {
            return Ok(event);
        }
    }
}
