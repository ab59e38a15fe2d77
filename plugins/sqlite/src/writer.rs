//! The one connection that writes. Changes that arrive while it is at work share its next
//! transaction, and are applied in the order of their arrival.
//!
//! It borrows a thread from tokio's blocking pool only while there is work. So an idle store has
//! no thread, and a paused clock stands still during a commit.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use parking_lot::Mutex;
use rusqlite::Connection;
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::error::is_damage;
use crate::open::FORMAT;

/// Further callers wait for room.
const QUEUED_CHANGES: usize = 4096;
const CHANGES_IN_A_GROUP: usize = 1024;
/// With fewer changes, most of a transaction's cost is in the pages that every one rewrites.
const WORTHWHILE_GROUP: usize = 48;
const LONGEST_GATHERING: Duration = Duration::from_millis(2);

/// Dropping it ends the writer's wait for more changes.
struct GoAhead(mpsc::SyncSender<()>);

impl Drop for GoAhead {
    fn drop(&mut self) {
        let _ = self.0.try_send(());
    }
}

pub(crate) struct Writer {
    connection: Mutex<Connection>,
    queue: Mutex<Queue>,
    room: Arc<Semaphore>,
    /// Once the file is found damaged, nothing more is written to it.
    damage: OnceLock<String>,
}

#[derive(Default)]
struct Queue {
    changes: VecDeque<Box<dyn Change>>,
    is_served: bool,
    once_worthwhile: Option<GoAhead>,
}

trait Change: Send {
    /// Runs again if its transaction is rolled back for another change's sake.
    fn apply(&mut self, connection: &Connection) -> anyhow::Result<()>;
    fn finish(self: Box<Self>, committed: anyhow::Result<()>, go_ahead: Option<GoAhead>);
}

struct Request<F, T> {
    change: F,
    value: Option<T>,
    reply: oneshot::Sender<(anyhow::Result<T>, Option<GoAhead>)>,
    _room: OwnedSemaphorePermit,
}

impl<F: FnMut(&Connection) -> anyhow::Result<T> + Send, T: Send> Change for Request<F, T> {
    fn apply(&mut self, connection: &Connection) -> anyhow::Result<()> {
        self.value = Some((self.change)(connection)?);
        Ok(())
    }

    fn finish(self: Box<Self>, committed: anyhow::Result<()>, go_ahead: Option<GoAhead>) {
        drop(self.change);
        let value = self.value.context("the change was not applied");
        let _ = self.reply.send((committed.and(value), go_ahead));
    }
}

impl Writer {
    pub(crate) fn new(connection: Connection) -> Arc<Self> {
        let (connection, room) = (Mutex::new(connection), Semaphore::new(QUEUED_CHANGES).into());
        Arc::new(Self { connection, queue: Mutex::default(), room, damage: OnceLock::new() })
    }

    /// Applies `change` in a transaction. Once queued, it runs although this future is dropped.
    pub(crate) async fn transact<T: Send + 'static>(
        self: &Arc<Self>,
        change: impl FnMut(&Connection) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let room = self.room.clone().acquire_owned().await?;
        let (reply, replied) = oneshot::channel();
        let was_served = {
            let mut queue = self.queue.lock();
            queue.changes.push_back(Box::new(Request { change, value: None, reply, _room: room }));
            if queue.changes.len() >= WORTHWHILE_GROUP {
                queue.once_worthwhile = None;
            }
            std::mem::replace(&mut queue.is_served, true)
        };
        if !was_served {
            let shift = Shift { writer: self.clone(), finished: false };
            tokio::task::spawn_blocking(move || shift.serve());
        }
        replied.await.context("the store's writer was stopped")?.0
    }

    /// Syncs the log, and copies it into the database as far as readers allow. It blocks.
    pub(crate) fn checkpoint(&self) -> anyhow::Result<()> {
        if self.damage.get().is_none() {
            self.connection.lock().execute_batch("PRAGMA wal_checkpoint(PASSIVE)")?;
        }
        Ok(())
    }

    pub(crate) fn note_damage(&self, error: &anyhow::Error) {
        if error.downcast_ref().is_some_and(is_damage) {
            let _ = self.damage.set(format!("{error:#}"));
        }
    }

    /// The last of the group's callers gets `go_ahead`, and drops it when it runs again.
    fn commit_group(
        &self,
        connection: &Connection,
        mut group: Vec<Box<dyn Change>>,
        mut go_ahead: Option<GoAhead>,
    ) {
        let applied = self
            .begin(connection)
            .map(|()| group.iter_mut().try_for_each(|change| change.apply(connection)));
        let committed = match applied {
            Ok(Ok(())) => execute(connection, "COMMIT"),
            // One change must not fail its neighbours.
            Ok(Err(error)) if group.len() > 1 => {
                self.note_damage(&error);
                roll_back(connection);
                return group
                    .into_iter()
                    .for_each(|one| self.commit_group(connection, vec![one], None));
            }
            Ok(Err(error)) | Err(error) => Err(error),
        };
        if let Err(error) = &committed {
            self.note_damage(error);
            roll_back(connection);
        }
        let last = group.len() - 1;
        for (place, change) in group.into_iter().enumerate() {
            let committed = committed.as_ref().copied().map_err(|error| anyhow!("{error:#}"));
            change.finish(committed, go_ahead.take_if(|_| place == last));
        }
    }

    /// Commits, and lets several callers follow up before the next transaction begins. A writer
    /// that ran ahead of them would commit a few changes at a time, and write far more.
    fn commit_and_gather(&self, group: Vec<Box<dyn Change>>) {
        if group.len() == 1 {
            return self.commit_group(&self.connection.lock(), group, None);
        }
        let (sender, go_ahead) = mpsc::sync_channel(1);
        self.commit_group(&self.connection.lock(), group, Some(GoAhead(sender.clone())));
        let mut queue = self.queue.lock();
        if queue.changes.len() < WORTHWHILE_GROUP {
            queue.once_worthwhile = Some(GoAhead(sender));
            drop(queue);
            let _ = go_ahead.recv_timeout(LONGEST_GATHERING);
        }
    }

    fn begin(&self, connection: &Connection) -> anyhow::Result<()> {
        if let Some(damage) = self.damage.get() {
            return Err(anyhow!("it is damaged, and is no longer written to: {damage}"));
        }
        // SQLite would go on writing to a file that nobody can open again.
        let is_deleted = |path| matches!(std::fs::exists(path), Ok(false));
        ensure!(!connection.path().is_some_and(is_deleted), "it has been deleted or moved");
        execute(connection, "BEGIN IMMEDIATE")?;
        let format: i64 =
            connection.prepare_cached("PRAGMA user_version")?.query_row([], |row| row.get(0))?;
        ensure!(format == FORMAT, "a newer version of scopetree has changed it to format {format}");
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let keep_log = self.damage.get().is_some();
        let _ = self.connection.lock().set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, keep_log);
    }
}

/// One thread's turn at serving the queue.
struct Shift {
    writer: Arc<Writer>,
    finished: bool,
}

impl Shift {
    fn serve(mut self) {
        while !self.finished {
            let group: Vec<_> = {
                let mut queue = self.writer.queue.lock();
                let count = queue.changes.len().min(CHANGES_IN_A_GROUP);
                (queue.is_served, self.finished) = (count > 0, count == 0);
                queue.changes.drain(..count).collect()
            };
            if !group.is_empty() {
                self.writer.commit_and_gather(group);
            }
        }
    }
}

/// A runtime that shuts down drops a shift unserved. Its callers get an error, and the store still
/// works from another runtime.
impl Drop for Shift {
    fn drop(&mut self) {
        if !self.finished {
            roll_back(&self.writer.connection.lock());
            let _unserved = std::mem::take(&mut *self.writer.queue.lock());
        }
    }
}

fn execute(connection: &Connection, sql: &str) -> anyhow::Result<()> {
    connection.prepare_cached(sql)?.execute([])?;
    Ok(())
}

/// Fails only if there is no transaction, as after some errors.
fn roll_back(connection: &Connection) {
    let _ = execute(connection, "ROLLBACK");
}
