//! A store that has outages, and that checks each write which gets through.

use std::path::Path;
use std::sync::OnceLock;

use async_trait::async_trait;
use tokio::time::Instant;

use super::checks;
use super::world::Life;
use crate::base::{HostId, JobId, SessionId};
use crate::data::{Message, Wake};
use crate::store::{
    Claim, JobQuery, JobRecord, Retention, SessionRecord, Store, ValueQuery, ValueRecord, Write,
};

#[derive(Debug, Clone, Copy)]
pub(super) struct Outage {
    pub(super) kind: OutageKind,
    pub(super) until: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum OutageKind {
    /// Writes fail and reads work, as on a full disk.
    Full,
    /// Every call fails.
    Down,
    /// Writes are applied, and then reported as failed.
    LosesReplies,
    /// Calls return when the outage ends.
    Stalls,
    /// Calls never return.
    Hangs,
    Panics,
}

pub(super) struct FaultyStore {
    life: Life,
    host: OnceLock<HostId>,
}

impl FaultyStore {
    pub(super) fn new(life: &Life) -> Self {
        Self { life: life.clone(), host: OnceLock::new() }
    }

    async fn call<T>(
        &self,
        writes: bool,
        call: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let life = &self.life;
        if life.faults.store && life.one_in(8) {
            life.dawdle().await;
        }
        let outage = life.ledger().outage.filter(|outage| outage.until > Instant::now());
        let kind = outage.filter(|_| !life.has_crashed()).map(|outage| (outage.kind, outage.until));
        match kind {
            Some((OutageKind::Full, _)) if writes => anyhow::bail!("the disk is full"),
            Some((OutageKind::Down, _)) => anyhow::bail!("the store is down"),
            Some((OutageKind::Stalls, until)) => tokio::time::sleep_until(until).await,
            Some((OutageKind::Hangs, _)) => std::future::pending().await,
            Some((OutageKind::Panics, _)) => std::panic::resume_unwind(Box::new("a store's bug")),
            _ => {}
        }
        anyhow::ensure!(!life.has_crashed(), "this host has crashed");
        let result = call.await?;
        let is_lost = writes && matches!(kind, Some((OutageKind::LosesReplies, _)));
        anyhow::ensure!(!is_lost, "the connection was reset");
        Ok(result)
    }
}

#[async_trait]
impl Store for FaultyStore {
    async fn join(&self, host: &HostId) -> anyhow::Result<()> {
        self.host.get_or_init(|| host.clone());
        self.call(false, self.life.store.join(host)).await
    }

    async fn leave(&self, host: &HostId) -> anyhow::Result<()> {
        self.call(false, self.life.store.leave(host)).await
    }

    async fn commit(&self, writes: &[Write]) -> anyhow::Result<()> {
        let commit = async {
            self.life.store.commit(writes).await?;
            for write in writes {
                checks::write(&self.life, self.host.get(), write);
                super::team::note_write(&self.life, write);
            }
            Ok(())
        };
        self.call(true, commit).await
    }

    async fn claim(&self, session: &SessionId, host: &HostId) -> anyhow::Result<Claim> {
        let claim = async {
            let claim = self.life.store.claim(session, host).await?;
            if matches!(claim, Claim::Granted(_)) {
                self.life.ledger().owners.insert(session.clone(), host.clone());
            }
            Ok(claim)
        };
        self.call(true, claim).await
    }

    async fn session(&self, id: &SessionId) -> anyhow::Result<Option<SessionRecord>> {
        self.call(false, self.life.store.session(id)).await
    }

    async fn messages(&self, session: &SessionId, from: u64) -> anyhow::Result<Vec<Message>> {
        self.call(false, self.life.store.messages(session, from)).await
    }

    async fn job(&self, id: &JobId) -> anyhow::Result<Option<JobRecord>> {
        self.call(false, self.life.store.job(id)).await
    }

    async fn jobs(&self, query: &JobQuery) -> anyhow::Result<Vec<JobRecord>> {
        self.call(false, self.life.store.jobs(query)).await
    }

    async fn wakes(&self, session: &SessionId) -> anyhow::Result<Vec<Wake>> {
        self.call(false, self.life.store.wakes(session)).await
    }

    async fn due_wakes(&self, cwd: &Path, by_ms: u64) -> anyhow::Result<Vec<Wake>> {
        self.call(false, self.life.store.due_wakes(cwd, by_ms)).await
    }

    fn keeps_values(&self) -> bool {
        self.life.keeps_values
    }

    async fn values(&self, query: &ValueQuery) -> anyhow::Result<Vec<ValueRecord>> {
        self.call(false, self.life.store.values(query)).await
    }

    async fn prune(&self, retention: &Retention, now_ms: u64) -> anyhow::Result<Vec<JobId>> {
        self.call(true, self.life.store.prune(retention, now_ms)).await
    }
}
