//! Shuts a server down in the right order: stop accepting, let requests finish, close the database.
//!
//! There is no shutdown code to keep in step. A scope closes what it owns last in, first out, so the
//! order in which things are opened says it all.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use scopetree::{CancellationToken, Scope};
use tokio::sync::mpsc;

#[derive(Clone, Default)]
struct Journal(Arc<Mutex<Vec<String>>>);

impl Journal {
    fn write(&self, line: impl Into<String>) {
        let line = line.into();
        println!("{line}");
        self.0.lock().unwrap().push(line);
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let journal = Journal::default();
    let app = Scope::root("app");

    // A real server calls `app.close_on_signal()`, which the `signal` feature provides.
    let shutdown = CancellationToken::new();
    app.close_on(shutdown.clone());

    // Opened first, so closed last.
    let connection = journal.clone();
    let database = app
        .acquire(async { Ok(connection) }, async |database, _exit| {
            database.write("database closed");
            Ok(())
        })
        .await?;

    let requests = app.child("requests");
    let (incoming, mut queue) = mpsc::channel::<u32>(8);
    let (began, mut in_flight) = mpsc::channel(1);

    // Forked last, so stopped first.
    let (listener_journal, stopping) = (journal.clone(), requests.token());
    app.fork("listener", async move |scope| {
        scope.defer(async move |_exit| {
            listener_journal.write("stopped accepting");
            Ok(())
        })?;
        while let Some(order) = queue.recv().await {
            let (database, began, stopping) = (database.clone(), began.clone(), stopping.clone());
            requests.fork(format!("order {order}"), async move |scope| {
                // A fiber is stopped at any `.await`, but a write must not be left half done.
                let write = scope.uninterruptible(async move {
                    began.send(()).await?;
                    // Stands in for a write so slow that the shutdown overtakes it.
                    stopping.cancelled().await;
                    database.write(format!("order {order} saved"));
                    Ok(())
                });
                Ok(write.await?)
            });
        }
        Ok(())
    });

    incoming.send(1).await?;
    in_flight.recv().await;
    println!("{}\n", app.snapshot());
    shutdown.cancel();

    app.closing().await;
    // Past the deadline, the error would name what still runs and where it was started.
    app.close_within(Duration::from_secs(30)).await?;

    let lines = journal.0.lock().unwrap();
    assert_eq!(*lines, ["stopped accepting", "order 1 saved", "database closed"]);
    Ok(())
}
