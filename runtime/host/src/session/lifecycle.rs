//! Opening, reaping and closing a session.
//!
//! A session's scope holds these, and closes them in reverse:
//! 1. a finalizer that frees the session in the store,
//! 2. `jobs`, with one scope a job,
//! 3. `work`: the backend with its turn, the query's fiber, outside calls and the timers,
//! 4. a finalizer that stops the turn and the jobs, and waits until their endings are stored.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use scopetree::{Scope, ScopeOptions};
use serde_json::Value;
use tokio::sync::Semaphore;

use super::events::EventLog;
use super::inbox::Scheduled;
use super::{Inner, Session, SessionOptions, State};
use crate::base::{Error, ErrorCode, Monitor, SessionId, shorten};
use crate::data::Wake;
use crate::job::Stop;
use crate::job::recovery;
use crate::location::Location;
use crate::query::Signal;
use crate::store::{Claim, SessionRecord, Write};

pub(crate) enum Origin {
    New,
    Stored(SessionId),
    /// Opened only to record what has become of its jobs.
    Inspected(SessionId),
    /// Stored or not: its host may have died before it got that far.
    Subagent {
        id: SessionId,
        parent: Session,
    },
}

impl Session {
    /// Opens a session under `owner`. If this fails or is dropped, the session closes again.
    pub(crate) async fn open(
        location: &Location,
        owner: &Scope,
        origin: Origin,
        options: SessionOptions,
    ) -> Result<Self, Error> {
        struct CloseOnDrop(Option<Scope>);
        impl Drop for CloseOnDrop {
            fn drop(&mut self) {
                self.0.iter().for_each(Scope::request_close);
            }
        }
        let session = Self::assemble(location, owner, &origin, options)?;
        let mut unfinished = CloseOnDrop(Some(session.0.scope.clone()));
        if let Err(error) = session.load(&origin).await {
            let _ = session.close().await;
            return Err(error);
        }
        session.start_fibers();
        unfinished.0 = None;
        Ok(session)
    }

    fn assemble(
        location: &Location,
        owner: &Scope,
        origin: &Origin,
        options: SessionOptions,
    ) -> Result<Self, Error> {
        let host = location.host();
        let (id, parent) = match origin {
            Origin::New => (SessionId::random(), None),
            Origin::Stored(id) | Origin::Inspected(id) => (id.clone(), None),
            Origin::Subagent { id, parent } => (id.clone(), Some(parent)),
        };
        let scope = owner.child(format!("session {}", shorten(id.as_str(), 64)));
        // The last finalizer is registered first, before there is a session for it to hold.
        let (hand_over, handed) = tokio::sync::oneshot::channel::<Self>();
        scope.defer(async move |_| {
            if let Ok(session) = handed.await {
                session.release().await;
            }
            Ok(())
        })?;
        let subagents =
            || Arc::new(Semaphore::new(host.limits.subagents.min(Semaphore::MAX_PERMITS)));
        let log = EventLog::new(host.clock.now_ms(), host.limits.replay_events);
        let session = Self(Arc::new(Inner {
            id,
            parent: parent.map(|parent| parent.id().clone()),
            depth: parent.map_or(0, |parent| parent.0.depth + 1),
            location: location.clone(),
            jobs_scope: scope.child_with("jobs", ScopeOptions::new().parallel()),
            work_scope: scope.child("work"),
            attached: OnceLock::new(),
            scope: scope.clone(),
            subagents: parent.map_or_else(subagents, |parent| parent.0.subagents.clone()),
            state: Monitor::new(State::new(options.paused, log)),
            options,
            length: tokio::sync::Mutex::new(0),
            extensions: Mutex::default(),
        }));
        location.register(&session, &scope).inspect_err(|_| scope.request_close())?;
        if hand_over.send(session.clone()).is_err() {
            location.unregister(session.id());
        }
        let closing = session.clone();
        scope.defer(async move |_| {
            closing.wind_down().await;
            Ok(())
        })?;
        Ok(session)
    }

    async fn load(&self, origin: &Origin) -> Result<(), Error> {
        let (host, id) = (self.host(), self.id());
        if matches!(origin, Origin::New | Origin::Subagent { .. }) {
            let record = SessionRecord {
                id: id.clone(),
                cwd: self.cwd().to_owned(),
                parent: self.parent().cloned(),
                owner: Some(host.id.clone()),
                used_ms: host.clock.now_ms(),
                messages: 0,
                backend_state: Value::Null,
            };
            host.commit_or_refuse(&[Write::CreateSession(record)]).await?;
        }
        if matches!(origin, Origin::New) {
            return Ok(());
        }
        let record = match self.claim(origin).await? {
            Claim::Granted(record) => record,
            Claim::HeldBy(other) => {
                return Err(Error::new(
                    ErrorCode::Busy,
                    format!("session {id} is open in another host, {other}"),
                ));
            }
            Claim::Unknown => return Err(Error::unknown_session(id)),
        };
        *self.0.length.lock().await = record.messages;
        let wakes = host.retry_briefly(|| host.store.wakes(id)).await?;
        // An overdue wake is marked now, or a first query might end before the timer has run.
        let now_ms = host.clock.now_ms();
        let restore = |wake: Wake| Scheduled { due: wake.due_ms <= now_ms, ..Scheduled::new(wake) };
        self.state().update(|state| state.inbox.wakes.extend(wakes.into_iter().map(restore)));
        recovery::recover(self, matches!(origin, Origin::Inspected(_))).await
    }

    /// Waits a moment for another host, which may only be inspecting the session.
    async fn claim(&self, origin: &Origin) -> Result<Claim, Error> {
        let host = self.host();
        let mut tries_left = if matches!(origin, Origin::Inspected(_)) { 0 } else { 10 };
        loop {
            match host.retry_briefly(|| host.store.claim(self.id(), &host.id)).await? {
                Claim::HeldBy(_) if tries_left > 0 => tries_left -= 1,
                claim => return Ok(claim),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    fn start_fibers(&self) {
        if let Some(backend) = self.options().backend.clone() {
            self.location().cancel_alarm(self.id());
            let (driver, timer) = (self.clone(), self.clone());
            self.work_scope().fork("driver", async move |scope| {
                crate::backend::drive(&driver, &scope, &*backend).await
            });
            self.work_scope().fork("wakes", async move |_| timer.keep_time().await);
        }
        if let Some(limit) = self.options().idle_limit {
            let session = self.clone();
            self.work_scope().fork("reaper", async move |_| {
                session.reap_when_idle(limit).await;
                Ok(())
            });
        }
    }

    async fn reap_when_idle(&self, limit: Duration) {
        let has_backend = self.options().backend.is_some();
        loop {
            let seen = self
                .state()
                .find(|state| state.is_idle(has_backend).then(|| state.activity()))
                .await;
            let undisturbed =
                |state: &State| state.is_idle(has_backend) && state.activity() == seen;
            let disturbed = self.state().until(|state| !undisturbed(state));
            if tokio::time::timeout(limit, disturbed).await.is_ok() {
                continue;
            }
            // Decided under the lock, so a prompt or a job is either seen here or refused.
            if self.state().update(|state| {
                state.reaped = !state.closing && undisturbed(state);
                state.closing |= state.reaped;
                state.closing
            }) {
                break;
            }
        }
        self.0.scope.request_close();
    }

    async fn wind_down(&self) {
        let (connection, jobs) = self.state().update(|state| {
            state.closing = true;
            state.signal(Signal::Interrupted);
            (state.connection.clone(), state.live.clone())
        });
        if let Some(connection) = &connection {
            connection.request_close();
        }
        for job in &jobs {
            job.stop_or_leave(Stop::quiet(self.host().deadlines.grace, "its session was closed"));
        }
        self.state().until(|state| state.live.is_empty()).await;
    }

    async fn release(&self) {
        let host = self.host();
        let release = Write::ReleaseSession {
            session: self.id().clone(),
            host: host.id.clone(),
            now_ms: host.clock.now_ms(),
        };
        if let Err(error) = host.commit_or_refuse(&[release]).await {
            tracing::warn!(session = %self.id(), "the session stays claimed until this host closes: {error}");
        }
        // Only now are the wakes final: one may have been on its way to the store.
        let comes_back = self.options().backend.is_some() && self.state().read(|s| s.reaped);
        if comes_back && let Some(wake) = self.wakes().first() {
            self.location().resume_at(wake.due_ms, self);
        }
        self.location().unregister(self.id());
        let _extensions = std::mem::take(&mut *self.0.extensions.lock());
        let _jobs = self.state().update(|state| {
            // The query's fiber has gone with `work`; its terminal must not.
            state.signal(Signal::Interrupted);
            state.signal(Signal::Stopped);
            state.log.ended = true;
            // A job's output may hold this session, which would then never be freed.
            (std::mem::take(&mut state.recent), state.inbox.take_jobs(), state.control.take())
        });
    }
}
