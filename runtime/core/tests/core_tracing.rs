//! Spans and logs. A subscriber affects the whole process, so this is a test binary of its own.

#![cfg(not(scopetree_loom))]

use std::sync::{Arc, Mutex};

use scopetree::Scope;

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Log {
    fn take(&self) -> String {
        String::from_utf8(std::mem::take(&mut self.0.lock().unwrap())).unwrap()
    }
}

#[tokio::test]
async fn spans_follow_the_tree_and_unjoined_failures_are_logged_once_and_at_once() {
    let log = Log::default();
    let writer = log.clone();
    tracing_subscriber::fmt()
        .without_time()
        .with_ansi(false)
        .with_writer(move || writer.clone())
        .init();

    let root = Scope::root("app");
    let child = root.child("child");
    let fiber = child.fork("fiber", async |scope| {
        scope.defer(async |_| {
            tracing::info!("in the finalizer");
            Ok(())
        })?;
        tracing::info!("in the body");
        Ok(())
    });
    fiber.join().await.unwrap();
    let spans = r#"scope{name="app"}:scope{name="child"}:scope{name="fiber"}"#;
    assert_eq!(log.take().matches(spans).count(), 2);

    let failing = || child.fork("failing", async |_| Err::<(), _>(anyhow::anyhow!("boom")));
    failing().join().await.unwrap_err();
    assert_eq!(log.take(), "");

    let closed = failing().scope().closed();
    closed.await;
    let logged = log.take();
    assert!(
        logged.starts_with("ERROR") && logged.contains("boom (in app/child/failing"),
        "{logged}"
    );

    let held = failing();
    held.scope().closed().await;
    assert!(log.take().starts_with(" WARN"));

    drop(held);
    child.request_close();
    child.closed().await;
    assert_eq!(log.take(), "");
    assert_eq!(root.close().await.unwrap_err().reasons().len(), 2);

    // Spans hold their parents, so they must not be freed from the top of a deep tree down.
    let root = Scope::root("deep");
    (0..20_000).fold(root.clone(), |scope, _| scope.child("level"));
    root.close().await.unwrap();
}
