use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use indexmap::IndexMap;
use indexmap::map::Entry;
use parking_lot::Mutex;

use super::{
    Claim, JobFilter, JobQuery, JobRecord, Retention, SessionQuery, SessionRecord, Store, ValueKey,
    ValueQuery, ValueRecord, Write,
};
use crate::base::{HostId, JobId, SessionId, WakeId, millis};
use crate::data::{Message, Wake};

/// A store that ends with the process. Clones share their contents, so two hosts can use one.
#[derive(Debug, Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Tables>>);

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }
}

#[derive(Debug, Default)]
struct Tables {
    hosts: HashSet<HostId>,
    sessions: HashMap<SessionId, StoredSession>,
    /// In the order of arrival.
    jobs: IndexMap<JobId, Box<JobRecord>>,
    wakes: BTreeMap<WakeId, Wake>,
    values: BTreeMap<ValueKey, ValueRecord>,
}

#[derive(Debug)]
struct StoredSession {
    record: SessionRecord,
    messages: Vec<Message>,
    jobs: Vec<JobId>,
}

impl Tables {
    fn apply(&mut self, write: Write) -> Option<()> {
        match write {
            Write::CreateSession(record) => {
                let (id, messages, jobs) = (record.id.clone(), Vec::new(), Vec::new());
                self.sessions.entry(id).or_insert(StoredSession { record, messages, jobs });
            }
            Write::ReleaseSession { session, host, now_ms } => {
                let record = &mut self.sessions.get_mut(&session)?.record;
                record.owner.take_if(|owner| *owner == host)?;
                record.used_ms = now_ms;
            }
            Write::SetBackendState { session, state } => {
                self.sessions.get_mut(&session)?.record.backend_state = state;
            }
            Write::Append { session, number, message } => {
                let session = self.sessions.get_mut(&session)?;
                if number >= session.record.messages {
                    session.messages.push(message);
                    session.record.messages += 1;
                }
            }
            Write::PutJob(job) => match self.jobs.entry(job.status.job.clone()) {
                Entry::Occupied(stored) if stored.get().status.state.has_ended() => {}
                Entry::Occupied(mut stored) => drop(stored.insert(job)),
                Entry::Vacant(place) => {
                    self.sessions.get_mut(&job.session)?.jobs.push(place.key().clone());
                    place.insert(job);
                }
            },
            Write::RemoveJob(id) => {
                let job = self.jobs.shift_remove(&id)?;
                self.sessions.get_mut(&job.session)?.jobs.retain(|other| *other != id);
            }
            Write::Acknowledge(id) => {
                let job = self.jobs.get_mut(&id)?;
                job.acknowledged = job.status.state.has_ended();
            }
            Write::PutWake(wake) => drop(self.wakes.insert(wake.id.clone(), wake)),
            Write::RemoveWake(id) => drop(self.wakes.remove(&id)),
            Write::PutValue(record) => {
                if record.key.session.as_ref().is_none_or(|id| self.sessions.contains_key(id)) {
                    self.values.insert(record.key.clone(), record);
                }
            }
            Write::RemoveValue(key) => drop(self.values.remove(&key)),
        }
        Some(())
    }

    fn session(&self, id: &SessionId) -> Option<SessionRecord> {
        let mut record = self.sessions.get(id)?.record.clone();
        record.owner.take_if(|owner| !self.hosts.contains(owner));
        Some(record)
    }

    fn wakes(&self, wanted: impl Fn(&Wake) -> bool) -> Vec<Wake> {
        let mut wakes: Vec<_> = self.wakes.values().filter(|wake| wanted(wake)).cloned().collect();
        wakes.sort_by_key(|wake| wake.due_ms);
        wakes
    }

    fn root_of<'a>(&'a self, mut id: &'a SessionId) -> &'a SessionId {
        while let Some(parent) = self.sessions.get(id).and_then(|s| s.record.parent.as_ref()) {
            id = parent;
        }
        id
    }

    /// The sessions to drop: whole families, each under a closed top-level session.
    fn expired_sessions(&self, retention: &Retention, now_ms: u64) -> HashSet<SessionId> {
        let records = || self.sessions.values().map(|session| &session.record);
        let is_older = |s: &SessionRecord, age| s.used_ms.saturating_add(millis(age)) < now_ms;
        let is_abandoned = |s: &SessionRecord| retention.abandoned.is_some_and(|a| is_older(s, a));
        let in_use: HashSet<_> = (records().filter(|s| s.owner.is_some()).map(|s| &s.id))
            .chain(self.wakes.values().map(|wake| &wake.session))
            .map(|id| self.root_of(id))
            .collect();
        let with_results: HashSet<_> = (self.jobs.values().filter(|job| job.keeps_session()))
            .filter(|job| !job.is_unread() || *self.root_of(&job.session) == job.session)
            .map(|job| self.root_of(&job.session))
            .chain(
                self.values.values().filter(|it| it.keeps_session).flat_map(|it| &it.key.session),
            )
            .collect();
        let mut closed: Vec<_> = records()
            .filter(|s| s.parent.is_none() && !in_use.contains(&s.id))
            .filter(|s| !with_results.contains(&s.id) || is_abandoned(s))
            .collect();
        closed.sort_by_key(|record| std::cmp::Reverse(record.used_ms));
        let roots: HashSet<_> = (closed.iter().enumerate())
            .filter(|(rank, s)| {
                *rank >= retention.sessions || is_older(s, retention.age) || is_abandoned(s)
            })
            .map(|(_, record)| &record.id)
            .collect();
        self.sessions.keys().filter(|id| roots.contains(self.root_of(id))).cloned().collect()
    }

    fn prune(&mut self, retention: &Retention, now_ms: u64) -> Vec<JobId> {
        for StoredSession { record, .. } in self.sessions.values_mut() {
            if record.owner.take_if(|owner| !self.hosts.contains(owner)).is_some() {
                record.used_ms = now_ms;
            }
        }
        let cutoff_ms = now_ms.saturating_sub(millis(retention.age));
        let sessions = self.expired_sessions(retention, now_ms);
        let (mut heard, mut dropped, mut with_files) = (0, HashSet::new(), Vec::new());
        for job in self.jobs.values().rev() {
            heard += usize::from(job.acknowledged && !sessions.contains(&job.session));
            let ended_ms = job.started_ms.saturating_add(job.status.duration_ms);
            let expired = job.acknowledged && (heard > retention.jobs || ended_ms < cutoff_ms);
            if expired || sessions.contains(&job.session) {
                dropped.insert(job.status.job.clone());
                // A job that never ended was never measured.
                let has_files = job.file_bytes > 0 || !job.status.state.has_ended();
                with_files.extend(has_files.then(|| job.status.job.clone()));
            }
        }
        self.jobs.retain(|id, _| !dropped.contains(id));
        self.sessions.retain(|id, session| {
            session.jobs.retain(|job| !dropped.contains(job));
            !sessions.contains(id)
        });
        self.values.retain(|key, _| key.session.as_ref().is_none_or(|id| !sessions.contains(id)));

        let mut keepers: Vec<_> =
            self.jobs.values_mut().rev().filter(|j| j.file_bytes > 0).collect();
        keepers.sort_by_key(|job| job.acknowledged);
        let mut total = 0;
        for job in keepers {
            total += job.file_bytes;
            if total > retention.file_bytes {
                job.file_bytes = 0;
                with_files.push(job.status.job.clone());
            }
        }
        with_files
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn join(&self, host: &HostId) -> anyhow::Result<()> {
        self.0.lock().hosts.insert(host.clone());
        Ok(())
    }

    async fn leave(&self, host: &HostId) -> anyhow::Result<()> {
        self.0.lock().hosts.remove(host);
        Ok(())
    }

    async fn commit(&self, writes: &[Write]) -> anyhow::Result<()> {
        // Copied first, since all sessions share the lock.
        let writes = writes.to_vec();
        let mut tables = self.0.lock();
        for write in writes {
            tables.apply(write);
        }
        Ok(())
    }

    async fn claim(&self, session: &SessionId, host: &HostId) -> anyhow::Result<Claim> {
        let mut tables = self.0.lock();
        let owner = tables.session(session).and_then(|record| record.owner);
        Ok(match (owner.filter(|owner| owner != host), tables.sessions.get_mut(session)) {
            (Some(other), _) => Claim::HeldBy(other),
            (None, None) => Claim::Unknown,
            (None, Some(stored)) => {
                stored.record.owner = Some(host.clone());
                Claim::Granted(stored.record.clone())
            }
        })
    }

    async fn session(&self, id: &SessionId) -> anyhow::Result<Option<SessionRecord>> {
        Ok(self.0.lock().session(id))
    }

    async fn sessions(&self, query: &SessionQuery) -> anyhow::Result<Vec<SessionRecord>> {
        let tables = self.0.lock();
        let is_pending = |id: &JobId| tables.jobs.get(id).is_some_and(|job| !job.acknowledged);
        let matching = tables.sessions.values().filter(|StoredSession { record, jobs, .. }| {
            let has_conversation = record.messages > 0 || !record.backend_state.is_null();
            record.parent.is_none()
                && query.cwd.as_ref().is_none_or(|cwd| *cwd == record.cwd)
                && query.has_conversation.is_none_or(|wanted| wanted == has_conversation)
                && query
                    .after
                    .as_ref()
                    .is_none_or(|(ms, id)| (record.used_ms, &record.id) < (*ms, id))
                && (!query.with_pending_jobs || jobs.iter().any(is_pending))
        });
        let mut found: Vec<_> = matching.filter_map(|s| tables.session(&s.record.id)).collect();
        found.sort_by(|a, b| (b.used_ms, &b.id).cmp(&(a.used_ms, &a.id)));
        found.truncate(query.newest.unwrap_or(usize::MAX));
        Ok(found)
    }

    async fn messages(&self, session: &SessionId, from: u64) -> anyhow::Result<Vec<Message>> {
        let (tables, from) = (self.0.lock(), usize::try_from(from)?);
        let messages = tables.sessions.get(session).and_then(|stored| stored.messages.get(from..));
        Ok(messages.unwrap_or_default().to_vec())
    }

    async fn job(&self, id: &JobId) -> anyhow::Result<Option<JobRecord>> {
        Ok(self.0.lock().jobs.get(id).map(|job| JobRecord::clone(job)))
    }

    async fn jobs(&self, query: &JobQuery) -> anyhow::Result<Vec<JobRecord>> {
        let tables = self.0.lock();
        let candidates: Box<dyn DoubleEndedIterator<Item = &Box<JobRecord>>> = match &query.session
        {
            Some(id) => {
                let ids = tables.sessions.get(id).into_iter().flat_map(|s| &s.jobs);
                Box::new(ids.filter_map(|id| tables.jobs.get(id)))
            }
            None => Box::new(tables.jobs.values()),
        };
        let matching = candidates.rev().map(Box::as_ref).filter(|job| match query.filter {
            JobFilter::All => true,
            JobFilter::Running => !job.status.state.has_ended(),
            JobFilter::Unread => job.is_unread(),
        });
        let mut jobs: Vec<_> = matching.take(query.newest.unwrap_or(usize::MAX)).cloned().collect();
        jobs.reverse();
        Ok(jobs)
    }

    async fn wakes(&self, session: &SessionId) -> anyhow::Result<Vec<Wake>> {
        Ok(self.0.lock().wakes(|wake| wake.session == *session))
    }

    async fn due_wakes(&self, cwd: &Path, by_ms: u64) -> anyhow::Result<Vec<Wake>> {
        Ok(self.0.lock().wakes(|wake| wake.cwd == cwd && wake.due_ms <= by_ms))
    }

    fn keeps_values(&self) -> bool {
        true
    }

    async fn values(&self, query: &ValueQuery) -> anyhow::Result<Vec<ValueRecord>> {
        let values = &self.0.lock().values;
        Ok(match query {
            ValueQuery::Exact(key) => values.get(key).into_iter().cloned().collect(),
            ValueQuery::Prefix(start) => (values.range(start..).map(|(_, record)| record))
                .take_while(|ValueRecord { key, .. }| {
                    (&key.namespace, &key.session) == (&start.namespace, &start.session)
                        && key.name.starts_with(&start.name)
                })
                .cloned()
                .collect(),
            ValueQuery::InEverySession(like) => (values.values())
                .filter(|it| it.key.namespace == like.namespace && it.key.name == like.name)
                .cloned()
                .collect(),
        })
    }

    async fn prune(&self, retention: &Retention, now_ms: u64) -> anyhow::Result<Vec<JobId>> {
        Ok(self.0.lock().prune(retention, now_ms))
    }
}
