//! An axum server with a pool, a supervised worker and blocking work, which drains on SIGTERM.
//!
//! There is no shutdown code. A scope closes what it owns last in, first out, so the order in which
//! things are opened says it all. Try `curl localhost:PORT/orders/5000`, and Ctrl-C meanwhile.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use deadpool::unmanaged::Pool;
use scopetree::{Schedule, Scope, ScopeOptions};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, mpsc};

pub(crate) type Journal = Arc<dyn Fn(String) + Send + Sync>;

/// Stands in for a connection to a database.
struct Connection(Journal);

#[derive(Clone)]
struct Shop {
    pool: Pool<Connection>,
    receipts: mpsc::Sender<u64>,
}

#[tokio::main]
#[cfg_attr(test, allow(dead_code))]
async fn main() -> anyhow::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    run(listener, Duration::from_secs(10), Arc::new(|line| println!("{line}"))).await
}

pub(crate) async fn run(
    listener: TcpListener,
    grace: Duration,
    journal: Journal,
) -> anyhow::Result<()> {
    let app = Scope::root_with("app", ScopeOptions::new().fail_fast());
    app.close_on_signal()?;

    // Opened first, so closed last.
    let connections: Vec<_> = (0..4).map(|_| Connection(journal.clone())).collect();
    let log = journal.clone();
    let release = async move |pool: Arc<Pool<_>>, _exit| {
        pool.close();
        log("pool closed".into());
        Ok(())
    };
    let pool = Pool::clone(&*app.acquire(async { Ok(Pool::from(connections)) }, release).await?);

    // A worker that fails or panics is started again. Its queue outlives each run.
    let (receipts, queue) = mpsc::channel(64);
    let (queue, log) = (Arc::new(Mutex::new(queue)), journal.clone());
    let backoff =
        Schedule::exponential(Duration::from_millis(10)).max_delay(Duration::from_secs(30));
    app.supervise("mailer", backoff, async move |_| {
        while let Some(order) = queue.lock().await.recv().await {
            anyhow::ensure!(order != 13, "the mail server hung up");
            log(format!("receipt {order} sent"));
        }
        Ok(())
    });

    // axum runs handlers on tasks of its own. This scope owns them all the same.
    let options = ScopeOptions::new().log_failures().parallel();
    let routes = axum::Router::new()
        .route("/orders/{millis}", get(order))
        .layer(from_fn_with_state(app.child_with("requests", options), in_scope))
        .with_state(Shop { pool, receipts });

    // Forked last, so told first. Requests get the grace period to finish.
    journal(format!("listening on {}", listener.local_addr()?));
    app.fork_graceful("http", grace, async move |_, stop| {
        let stopping = async move {
            stop.cancelled().await;
            journal("draining".into());
        };
        Ok(axum::serve(listener, routes).with_graceful_shutdown(stopping).await?)
    });

    app.closing().await;
    // Past this deadline, the error would name what still runs and where it was started.
    Ok(app.close_within(grace + Duration::from_secs(30)).await?)
}

/// A request that outlasts the grace period is interrupted here, before the pool closes.
async fn in_scope(State(requests): State<Scope>, request: Request, next: Next) -> Response {
    let response = requests.scoped("request", async |_| Ok(next.run(request).await)).await;
    response
        .unwrap_or_else(|cause| (StatusCode::SERVICE_UNAVAILABLE, cause.summary()).into_response())
}

/// Takes as many milliseconds as the path says, on a blocking thread.
async fn order(State(shop): State<Shop>, Path(millis): Path<u64>) -> Result<String, StatusCode> {
    let request = Scope::current().ok_or(StatusCode::INTERNAL_SERVER_ERROR)?;
    let connection = shop.pool.get().await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    let saved = request.blocking("save", move |stop| {
        connection.0(format!("order {millis} begun"));
        for _ in (0..millis).take_while(|_| !stop.is_cancelled()) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let ending = if stop.is_cancelled() { "rolled back" } else { "saved" };
        connection.0(format!("order {millis} {ending}"));
        Ok(())
    });
    saved.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    shop.receipts.send(millis).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    Ok(format!("order {millis} saved\n"))
}
