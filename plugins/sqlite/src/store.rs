use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use rusqlite::Connection;
use scopetree_host::store::{
    Claim, JobQuery, JobRecord, Retention, SessionQuery, SessionRecord, Store, ValueQuery,
    ValueRecord, Write,
};
use scopetree_host::util::create_private_dir;
use scopetree_host::{HostId, JobId, Message, SessionId, Wake, async_trait};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::liveness::Hosts;
use crate::prune::Pruning;
use crate::writer::Writer;
use crate::{OpenError, SqliteOptions, open, read, values, write};

/// A store in the file `store.db` of a directory. Clones share their connections.
///
/// Any number of processes on one machine may open the same directory. No call blocks the async
/// runtime, and reads never wait for a writer.
#[derive(Clone)]
pub struct SqliteStore {
    path: Arc<Path>,
    database_bytes: u64,
    hosts: Arc<Hosts>,
    // Dropped first, so that the writer decides whether closing checkpoints.
    reader: Arc<Mutex<Connection>>,
    writer: Arc<Writer>,
}

impl SqliteStore {
    /// Opens the store in `dir` with the default options, and creates both if need be.
    pub async fn open(dir: impl AsRef<Path>) -> Result<Self, OpenError> {
        Self::open_with(dir, SqliteOptions::new()).await
    }

    /// Opens the store in `dir`, and creates both if need be, readable only by this user.
    ///
    /// A file in an older format is upgraded. A newer, foreign or damaged one is refused.
    pub async fn open_with(
        dir: impl AsRef<Path>,
        options: SqliteOptions,
    ) -> Result<Self, OpenError> {
        let (dir, owned) = (dir.as_ref(), dir.as_ref().to_owned());
        let opened = spawn_blocking(move || Self::open_blocking(owned, &options)).await;
        opened.map_err(|error| OpenError::unavailable(dir, error))?
    }

    /// The database file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn open_blocking(dir: PathBuf, options: &SqliteOptions) -> Result<Self, OpenError> {
        // Absolute, so that neither a change of directory nor a name like `file:x` moves it.
        let created = create_private_dir(&dir).and_then(|()| std::path::absolute(&dir));
        let dir = created.map_err(|error| OpenError::unavailable(dir, error))?;
        let path = dir.join("store.db");
        let (writer, reader) = open::open(&path, options)?;
        Ok(Self {
            path: path.into(),
            database_bytes: options.database_bytes,
            hosts: Hosts::new(dir.join("hosts")).into(),
            reader: Mutex::new(reader).into(),
            writer: Writer::new(writer),
        })
    }

    async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let reader = self.reader.clone().lock_owned().await;
        let found = spawn_blocking(move || query(&reader)).await?;
        let found = found.inspect_err(|error| self.writer.note_damage(error));
        found.with_context(|| format!("cannot read {}", self.path.display()))
    }

    async fn write<T: Send + 'static>(
        &self,
        change: impl FnMut(&Connection) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let written = self.writer.transact(change).await;
        written.with_context(|| format!("cannot write to {}", self.path.display()))
    }
}

#[async_trait]
impl Store for SqliteStore {
    async fn join(&self, host: &HostId) -> anyhow::Result<()> {
        let (hosts, host) = (self.hosts.clone(), host.clone());
        let joined = spawn_blocking(move || hosts.join(&host)).await?;
        joined.with_context(|| format!("cannot lock a file beside {}", self.path.display()))
    }

    async fn leave(&self, host: &HostId) -> anyhow::Result<()> {
        let (hosts, writer, host) = (self.hosts.clone(), self.writer.clone(), host.clone());
        let left = spawn_blocking(move || {
            hosts.leave(&host)?;
            writer.checkpoint()
        });
        left.await?.with_context(|| format!("cannot close {}", self.path.display()))
    }

    async fn commit(&self, writes: &[Write]) -> anyhow::Result<()> {
        // Freed here and not by the writer, which would contend for this thread's heap.
        let copy: Arc<[Write]> = writes.into();
        let writes = copy.clone();
        self.write(move |db| writes.iter().try_for_each(|one| write::apply(db, one))).await
    }

    async fn claim(&self, session: &SessionId, host: &HostId) -> anyhow::Result<Claim> {
        let (hosts, session, host) = (self.hosts.clone(), session.clone(), host.clone());
        self.write(move |db| write::claim(db, &hosts, &session, &host)).await
    }

    async fn session(&self, id: &SessionId) -> anyhow::Result<Option<SessionRecord>> {
        let (hosts, id) = (self.hosts.clone(), id.clone());
        self.read(move |db| read::session(db, &hosts, &id)).await
    }

    async fn sessions(&self, query: &SessionQuery) -> anyhow::Result<Vec<SessionRecord>> {
        let (hosts, query) = (self.hosts.clone(), query.clone());
        self.read(move |db| read::sessions(db, &hosts, &query)).await
    }

    async fn messages(&self, session: &SessionId, from: u64) -> anyhow::Result<Vec<Message>> {
        let session = session.clone();
        self.read(move |db| read::messages(db, &session, from)).await
    }

    async fn job(&self, id: &JobId) -> anyhow::Result<Option<JobRecord>> {
        let id = id.clone();
        self.read(move |db| read::job(db, &id)).await
    }

    async fn jobs(&self, query: &JobQuery) -> anyhow::Result<Vec<JobRecord>> {
        let query = query.clone();
        self.read(move |db| read::jobs(db, &query)).await
    }

    async fn wakes(&self, session: &SessionId) -> anyhow::Result<Vec<Wake>> {
        let session = session.clone();
        self.read(move |db| read::wakes(db, &session)).await
    }

    async fn due_wakes(&self, cwd: &Path, by_ms: u64) -> anyhow::Result<Vec<Wake>> {
        let cwd = cwd.to_owned();
        self.read(move |db| read::due_wakes(db, &cwd, by_ms)).await
    }

    fn keeps_values(&self) -> bool {
        true
    }

    async fn values(&self, query: &ValueQuery) -> anyhow::Result<Vec<ValueRecord>> {
        let query = query.clone();
        self.read(move |db| values::select(db, &query)).await
    }

    async fn prune(&self, retention: &Retention, now_ms: u64) -> anyhow::Result<Vec<JobId>> {
        let pruning =
            Pruning { retention: retention.clone(), database_bytes: self.database_bytes, now_ms };
        let mut files = Vec::new();
        loop {
            let (pruning, hosts) = (pruning.clone(), self.hosts.clone());
            let step = self.write(move |db| pruning.step(db, &hosts)).await?;
            files.extend(step.files);
            if step.is_last {
                return Ok(files);
            }
        }
    }
}

impl std::fmt::Debug for SqliteStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SqliteStore").field(&self.path).finish()
    }
}
