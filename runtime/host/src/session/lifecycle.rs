//! Opening, reaping and closing a session.
//!
//! A session's scope holds these, and closes them in reverse:
//! 1. a finalizer that frees the session in the store,
//! 2. `jobs`, with one scope a job,
//! 3. `work`: the backend with its turn, the query's fiber, outside calls and the timers,
//! 4. a finalizer that stops the turn and the jobs, and waits until their endings are stored.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use scopetree::{Cause, Schedule, Scope, ScopeOptions};
use serde_json::Value;
use tokio::sync::Semaphore;

use super::{Inner, Role, Session, SessionOptions, recovery};
use crate::base::{Error, ErrorCode, Monitor, SessionId, dispose, shorten};
use crate::data::Message;
use crate::driver::SessionCore;
use crate::driver::trace::{Trace, outside_any_span};
use crate::job::Stop;
use crate::location::Location;
use crate::state::{Setup, State, ToStop};
use crate::store::{Claim, SessionRecord, ValueQuery, Write, own_values};

pub(crate) enum Origin {
    New,
    Fork(Fork),
    Stored(Lineage),
    /// Opened only to record what has become of its jobs.
    Inspected(Lineage),
    /// Stored or not: its host may have died before it got that far.
    Subagent {
        id: SessionId,
        parent: Session,
        role: Box<Role>,
    },
}

/// A new session that starts with another's messages.
pub(crate) struct Fork {
    pub(crate) of: SessionId,
    pub(crate) messages: Vec<Message>,
}

/// A stored session's place among subagents.
pub(crate) struct Lineage {
    pub(crate) id: SessionId,
    pub(crate) parent: Option<SessionId>,
    pub(crate) depth: usize,
}

impl Origin {
    fn lineage(&self) -> Lineage {
        let (id, parent, depth) = match self {
            Self::New | Self::Fork(_) => (SessionId::random(), None, 0),
            Self::Stored(it) | Self::Inspected(it) => (it.id.clone(), it.parent.clone(), it.depth),
            Self::Subagent { id, parent, .. } => {
                (id.clone(), Some(parent.id().clone()), parent.0.depth + 1)
            }
        };
        Lineage { id, parent, depth }
    }
}

impl Session {
    /// Opens a session under `owner`. If this fails or is dropped, the session closes again.
    pub(crate) async fn open(
        location: &Location,
        owner: &Scope,
        origin: Origin,
        mut options: SessionOptions,
    ) -> Result<Self, Error> {
        struct CloseOnDrop(Option<Scope>);
        impl Drop for CloseOnDrop {
            fn drop(&mut self) {
                self.0.iter().for_each(Scope::request_close);
            }
        }
        let role = Role::cast(location, &origin, &mut options).await?;
        let session = Self::assemble(location, owner, &origin, options, role)?;
        let mut unfinished = CloseOnDrop(Some(session.core().scope.clone()));
        if let Err(error) = session.load(&origin).await {
            let _ = session.close().await;
            return Err(error);
        }
        if !matches!(origin, Origin::Inspected(_)) {
            location.gate().session_opened(&session).await;
        }
        outside_any_span(|| session.start_fibers());
        unfinished.0 = None;
        Ok(session)
    }

    fn assemble(
        location: &Location,
        owner: &Scope,
        origin: &Origin,
        options: SessionOptions,
        role: Role,
    ) -> Result<Self, Error> {
        let env = location.env();
        let Lineage { id, parent, depth } = origin.lineage();
        let runs_under = match origin {
            Origin::Subagent { parent, .. } => Some(parent),
            _ => None,
        };
        let scope = owner.child(format!("session {}", shorten(id.as_str(), 64)));
        // The last finalizer is registered first, before there is a session for it to hold.
        let (hand_over, handed) = tokio::sync::oneshot::channel::<Self>();
        scope.defer(async move |_| {
            let Ok(session) = handed.await else { return Ok(()) };
            Ok(session.release().await?)
        })?;
        let subagents =
            || Arc::new(Semaphore::new(env.limits.subagents.min(Semaphore::MAX_PERMITS)));
        let setup = Setup {
            session: id.clone(),
            scope: scope.clone(),
            limits: env.limits.clone(),
            has_backend: options.backend.is_some(),
            max_turns: options.max_turns,
            budget_of_agent: role.budget_of_agent(),
            suspension: env.suspension.clone(),
        };
        let state = State::new(setup, role.profile.clone(), options.paused, env.clock.now_ms());
        let core = Arc::new(SessionCore {
            parent: runs_under.map(|parent| parent.core().clone()),
            lane: env.lanes.of(&id),
            trace: Trace::new(id.clone(), env.traces_content),
            id,
            env: env.clone(),
            state: Arc::new(Monitor::new(state)),
            scope: scope.clone(),
            jobs_scope: scope.child_with("jobs", ScopeOptions::new().parallel()),
            work_scope: scope.child("work"),
            length: AtomicU64::new(0),
            wakes_edited: Default::default(),
            refused_jobs: Default::default(),
        });
        let session = Self(Arc::new(Inner {
            core,
            parent,
            depth,
            claimed: AtomicBool::new(false),
            location: location.clone(),
            attached: OnceLock::new(),
            subagents: runs_under.map_or_else(subagents, |parent| parent.0.subagents.clone()),
            options,
            role,
            children: Mutex::default(),
            extensions: Mutex::default(),
        }));
        location.register(&session, &scope).inspect_err(|_| scope.request_close())?;
        runs_under.inspect(|parent| parent.adopt(&session));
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

    /// Adds the session to the store, unless that has it.
    pub(crate) async fn store_once(&self) -> Result<(), Error> {
        if self.0.claimed.load(Ordering::SeqCst) {
            return Ok(());
        }
        self.create(&[], true).await
    }

    /// Does nothing to a session that the store has, so only a new one may come `with_values`.
    async fn create(&self, messages: &[Message], with_values: bool) -> Result<(), Error> {
        let record = SessionRecord {
            id: self.id().clone(),
            cwd: self.location().cwd().to_owned(),
            parent: self.parent().cloned(),
            owner: Some(self.env().id.clone()),
            used_ms: self.env().clock.now_ms(),
            messages: 0,
            backend_state: Value::Null,
        };
        let (env, mut create) = (self.env(), vec![Write::CreateSession(record)]);
        let front = env.front_of(&self.core().lane).await?;
        create.extend((0..).zip(messages).map(|(number, message)| Write::Append {
            session: self.id().clone(),
            number,
            message: message.clone(),
        }));
        if with_values && env.keeps_values {
            create.extend(self.state().update(|state| state.begin_saving(messages.len() as u64)));
        }
        // A session that stays open may try again, and must then still be this host's.
        let mut undo = Vec::new();
        if !self.options().stored_with_first_job {
            let presence = own_values::key(self.id(), own_values::OPEN);
            undo.extend(env.keeps_values.then_some(Write::RemoveValue(presence)));
            undo.push(env.release(self.id()));
        }
        env.commit_or_refuse(front, create, undo).await?;
        self.0.claimed.store(true, Ordering::SeqCst);
        Ok(())
    }

    async fn load(&self, origin: &Origin) -> Result<(), Error> {
        let (env, id) = (self.env(), self.id());
        let is_put_off = self.options().stored_with_first_job && self.options().backend.is_none();
        match origin {
            Origin::New if is_put_off => return Ok(()),
            Origin::New => return self.store_once().await,
            Origin::Fork(fork) => return self.store_fork(fork).await,
            Origin::Subagent { .. } => self.create(&[], false).await?,
            Origin::Stored(_) | Origin::Inspected(_) => {}
        }
        let record = self.claim(origin).await?;
        self.0.claimed.store(true, Ordering::SeqCst);
        self.core().length.store(record.messages, Ordering::SeqCst);
        if env.keeps_values && !matches!(origin, Origin::Inspected(_)) {
            self.load_values().await?;
            if self.core().parent.is_none() {
                self.load_budgets_of_ancestors().await?;
            }
        }
        let wakes = env.retry_briefly(|| env.store.wakes(id)).await?;
        // An overdue wake is marked now, or a first query might end before the timer has run.
        self.state().update(|state| {
            state.wakes_stored(wakes);
            state.mark_wakes_due(env.clock.now_ms());
        });
        recovery::recover(self, matches!(origin, Origin::Inspected(_))).await
    }

    async fn store_fork(&self, fork: &Fork) -> Result<(), Error> {
        if self.options().backend.as_ref().is_some_and(|backend| !backend.reads_conversation()) {
            let message = "this backend keeps its conversation itself, so it cannot serve a fork";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        let images = fork.messages.iter().flat_map(Message::images).collect();
        self.env().copy_images(&fork.of, self.id(), images).await?;
        self.create(&fork.messages, true).await?;
        self.core().length.store(fork.messages.len() as u64, Ordering::SeqCst);
        Ok(())
    }

    async fn load_values(&self) -> Result<(), Error> {
        let (env, id) = (self.env(), self.id());
        let values = env.values(&ValueQuery::Prefix(own_values::key(id, ""))).await?;
        let usage = env.values(&ValueQuery::Prefix(self.0.role.profile.usage_key(id))).await?;
        let was_left_open = values.iter().any(|value| value.key.name == own_values::OPEN);
        let last = if was_left_open { self.last_messages(1).await?.pop() } else { None };
        let length = self.message_count();
        self.state().update(|state| state.restore(&values, &usage, length, last.as_ref()))
    }

    /// Waits a moment for another host, which may only be inspecting the session.
    async fn claim(&self, origin: &Origin) -> Result<SessionRecord, Error> {
        let retries = if matches!(origin, Origin::Inspected(_)) { 0 } else { 10 };
        let is_busy = |cause: &Cause| cause.find().map(Error::code) == Some(ErrorCode::Busy);
        let schedule =
            Schedule::spaced(Duration::from_millis(100)).times(retries).while_error(is_busy);
        let id = self.id();
        let claim = move |_| async move {
            match self.env().claim(id).await? {
                Claim::Granted(record) => Ok(record),
                Claim::HeldBy(other) => {
                    let message = format!("session {id} is open in another host, {other}");
                    Err(Error::new(ErrorCode::Busy, message).into())
                }
                Claim::Unknown => Err(Error::unknown_session(id).into()),
            }
        };
        Ok(self.work_scope().retry(schedule, claim).await?)
    }

    fn start_fibers(&self) {
        self.state().update(State::opened);
        // A subagent's values go with its first message.
        if self.core().parent.is_none() {
            self.core().save_soon();
        }
        if let Some(backend) = self.options().backend.clone() {
            self.location().cancel_alarm(self.id());
            let (driver, timer) = (self.clone(), self.clone());
            self.work_scope().fork("driver", async move |scope| {
                crate::backend::drive(&driver, &scope, &*backend).await
            });
            self.work_scope().fork("wakes", async move |_| timer.core().run_wake_timer().await);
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
        loop {
            let seen = self.state().find(State::idle_after).await;
            let disturbed = self.state().until(|state| state.idle_after() != Some(seen));
            if tokio::time::timeout(limit, disturbed).await.is_err()
                && self.state().update(|state| state.reap(seen))
            {
                return self.core().scope.request_close();
            }
        }
    }

    async fn wind_down(&self) {
        let ToStop { connection, jobs } = self.state().update(State::begin_close);
        if let Some(connection) = &connection {
            connection.request_close();
        }
        for job in &jobs {
            job.stop_or_leave(Stop::without_turn(
                self.env().deadlines.grace,
                "its session was closed",
            ));
        }
        self.state().until(|state| !state.has_running_jobs()).await;
    }

    /// An error means that the conversation is not completely stored, or what a suspend hands over.
    async fn release(&self) -> Result<(), Error> {
        let mut handed_over = Ok(());
        if self.0.claimed.load(Ordering::SeqCst) {
            let (core, began) = (self.core().clone(), tokio::time::Instant::now());
            let release = async move {
                let _front = core.lane.front().await;
                // Or a resume might find one of them, and announce it as lost.
                core.refused_jobs.close();
                core.refused_jobs.wait().await;
                let mut writes = core.state.update(State::take_last_unsaved);
                writes.push(core.env.release(&core.id));
                core.env.commit_until_stored(&writes).await
            };
            let released = self.env().wait_or_hand_off(self.env().store_wait(), release).await;
            if released.is_none_or(|released| released.is_err()) {
                tracing::warn!(session = %self.id(), "the store has not freed the session yet");
                if self.env().suspension.has_begun() {
                    handed_over = Err(self.env().store_overdue(began));
                }
            }
        }
        // Only now are the wakes final: one may have been on its way to the store.
        let comes_back = self.options().backend.is_some() && self.state().read(State::was_reaped);
        if comes_back && let Some(wake) = self.wakes().first() {
            self.location().resume_at(wake.due_ms, self);
        }
        self.location().unregister(self.id());
        let extensions = std::mem::take(&mut *self.0.extensions.lock());
        extensions.into_values().for_each(|value| dispose("a session's extension", value));
        dispose("a backend's control", self.state().update(State::finish_close));
        self.state().read(State::overdue_write).map_or(handed_over, Err)
    }
}
