//! Spans and logs. A subscriber affects the whole process, so this is a test binary of its own.

#![cfg(not(scopetree_loom))]

#[path = "support/log.rs"]
mod log;

use std::future::pending;
use std::time::Duration;

use scopetree::{Schedule, Scope, ScopeOptions, scoped};
use tracing::{Instrument, Level, info, info_span};

use crate::log::Log;

async fn boom<T>() -> anyhow::Result<T> {
    anyhow::bail!("boom")
}

async fn hangs_after_failing(scope: Scope) -> anyhow::Result<()> {
    scope.defer(|_| pending())?;
    boom().await
}

async fn idle() {
    tokio::time::sleep(Duration::from_secs(1)).await;
}

#[tokio::test(start_paused = true)]
async fn work_runs_in_its_callers_span_and_only_a_named_block_adds_one() {
    async fn event(scope: Scope) -> anyhow::Result<()> {
        tokio::task::yield_now().await;
        info!("body");
        Ok(scope.defer(async |_| {
            tokio::task::yield_now().await;
            info!("finalizer");
            Ok(())
        })?)
    }
    let ((log, _recording), root) = (Log::record(Level::INFO), Scope::root("app"));
    let request = async {
        root.timeout(Duration::from_secs(1), event).await?;
        root.race(event, |_| pending()).await?;
        root.retry(Schedule::immediate(), event).await?;
        root.fork("fiber", event).join().await?;
        let child = root.child_with("child", ScopeOptions::new().parallel());
        root.uninterruptible(event(child.clone())).await?;
        child.close().await
    };
    request.instrument(info_span!("request")).await.unwrap();
    let logged = log.take();
    assert_eq!(logged.matches(" request: core_tracing: ").count(), 10, "{logged}");

    let block = scoped("block", async |scope| Ok(scope.fork("fiber", event).join().await?));
    block.instrument(info_span!("request")).await.unwrap();
    assert_eq!(log.take().matches(r#" request:scope{name="block"}: "#).count(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_unjoined_failure_is_logged_once_and_at_once() {
    let ((log, _recording), root) = (Log::record(Level::INFO), Scope::root("app"));
    let child = root.child("child");
    let failing = || child.fork("failing", |_| boom::<()>());
    failing().join().await.unwrap_err();
    assert_eq!(log.take(), "");

    drop(failing());
    idle().await;
    let logged = log.take();
    assert!(
        logged.starts_with("ERROR") && logged.contains("boom (in app/child/failing"),
        "{logged}"
    );

    let held = failing();
    idle().await;
    assert!(log.take().starts_with(" WARN"));

    drop(held);
    child.request_close();
    child.closed().await;
    assert_eq!(log.take(), "");
    assert_eq!(root.close().await.unwrap_err().reasons().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_logged_while_its_cleanup_hangs() {
    let ((log, _recording), root) = (Log::record(Level::INFO), Scope::root("app"));
    root.fork("unjoined", hangs_after_failing);
    idle().await;
    assert!(log.take().starts_with("ERROR"));

    let mut awaited = Box::pin(root.scoped("awaited", hangs_after_failing));
    assert!(futures::poll!(&mut awaited).is_pending());
    assert!(log.take().contains("failure that waits for cleanup: boom (in app/awaited"));
    drop(awaited);
    assert!(log.take().starts_with("ERROR"));

    let closing = root.child("closing");
    closing.defer(|_| pending()).unwrap();
    closing.defer(|_| boom()).unwrap();
    closing.request_close();
    idle().await;
    assert!(log.take().contains("boom (in app/closing"));
}

#[tokio::test(start_paused = true)]
async fn a_failure_past_the_limit_is_logged() {
    let ((log, _recording), root) = (Log::record(Level::WARN), Scope::root("app"));
    root.defer(async |_| anyhow::bail!("the last finalizer")).unwrap();
    root.fork("running", async |scope| {
        scope.defer(async |_| anyhow::bail!("at shutdown"))?;
        pending::<anyhow::Result<()>>().await
    });
    (0..64).for_each(|_| drop(root.fork("old", |_| boom::<()>())));
    idle().await;
    log.take();
    assert_eq!(root.close().await.unwrap_err().omitted(), 2);
    let logged = log.take();
    assert!(logged.contains("at shutdown") && logged.contains("the last finalizer"), "{logged}");
}

#[tokio::test(start_paused = true)]
async fn what_is_not_returned_on_purpose_is_logged() {
    let (log, _recording) = Log::record(Level::WARN);
    let root = Scope::root_with("app", ScopeOptions::new().log_failures());
    root.supervise("worker", Schedule::spaced(Duration::from_secs(60)), |_| boom::<()>());
    root.fork_graceful("deaf", Duration::from_secs(1), |_, _| pending::<anyhow::Result<()>>());
    root.fork("client", async |scope| {
        scope.defer(async |_| anyhow::bail!("at shutdown"))?;
        pending::<anyhow::Result<()>>().await
    });
    let closed = Scope::root("closed").clone();
    root.fork("forker", async move |_| Ok(closed.fork("lost", async |_| Ok(())).is_finished()));
    idle().await;
    root.close().await.unwrap();
    let logged = log.take();
    for line in ["run failed: boom", "app/deaf did not stop", "at shutdown", "a fiber never ran"] {
        assert!(logged.contains(line), "no {line:?} in {logged}");
    }
}
