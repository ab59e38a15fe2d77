//! A store that kills its process at a chosen step.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Signal, getpid, kill_process};
use scopetree_host::store::{
    Claim, JobQuery, JobRecord, Retention, SessionRecord, Store, ValueQuery, ValueRecord, Write,
};
use scopetree_host::{HostId, JobId, Message, SessionId, Wake, async_trait};
use scopetree_sqlite::SqliteStore;
use serde::{Deserialize, Serialize};

/// When to die. Step 0 is the process's start; after it, each write has a step before and after.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Moment {
    pub(crate) step: u64,
    /// How much longer the host runs, so that the kill can land inside anything.
    pub(crate) delay: Duration,
}

impl Moment {
    pub(crate) fn at(step: u64) -> Self {
        Self { step, delay: Duration::ZERO }
    }

    fn reach(self, step: u64) {
        let die = || kill_process(getpid(), Signal::KILL).unwrap();
        if step == self.step && self.delay.is_zero() {
            die();
        } else if step == self.step {
            std::thread::spawn(move || {
                std::thread::sleep(self.delay);
                die();
            });
        }
    }
}

pub(crate) struct FatalStore {
    store: SqliteStore,
    death: Moment,
    next_step: AtomicU64,
}

impl FatalStore {
    pub(crate) async fn open(dir: &Path, death: Moment) -> Self {
        death.reach(0);
        Self { store: SqliteStore::open(dir).await.unwrap(), death, next_step: 1.into() }
    }

    /// Both steps are numbered when the write begins, so that writes which overlap skip none.
    async fn between_steps<T>(&self, write: impl Future<Output = T>) -> T {
        let before = self.next_step.fetch_add(2, Ordering::SeqCst);
        self.death.reach(before);
        let result = write.await;
        self.death.reach(before + 1);
        result
    }
}

#[async_trait]
impl Store for FatalStore {
    async fn commit(&self, writes: &[Write]) -> Result<()> {
        self.between_steps(self.store.commit(writes)).await
    }

    async fn claim(&self, session: &SessionId, host: &HostId) -> Result<Claim> {
        self.between_steps(self.store.claim(session, host)).await
    }

    async fn join(&self, host: &HostId) -> Result<()> {
        self.store.join(host).await
    }

    async fn leave(&self, host: &HostId) -> Result<()> {
        self.store.leave(host).await
    }

    async fn session(&self, id: &SessionId) -> Result<Option<SessionRecord>> {
        self.store.session(id).await
    }

    async fn messages(&self, session: &SessionId, from: u64) -> Result<Vec<Message>> {
        self.store.messages(session, from).await
    }

    async fn job(&self, id: &JobId) -> Result<Option<JobRecord>> {
        self.store.job(id).await
    }

    async fn jobs(&self, query: &JobQuery) -> Result<Vec<JobRecord>> {
        self.store.jobs(query).await
    }

    async fn wakes(&self, session: &SessionId) -> Result<Vec<Wake>> {
        self.store.wakes(session).await
    }

    async fn due_wakes(&self, cwd: &Path, by_ms: u64) -> Result<Vec<Wake>> {
        self.store.due_wakes(cwd, by_ms).await
    }

    fn keeps_values(&self) -> bool {
        true
    }

    async fn values(&self, query: &ValueQuery) -> Result<Vec<ValueRecord>> {
        self.store.values(query).await
    }

    async fn prune(&self, retention: &Retention, now_ms: u64) -> Result<Vec<JobId>> {
        self.store.prune(retention, now_ms).await
    }
}
