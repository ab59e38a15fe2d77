//! Floor 8: one working directory's plugins and sessions.

mod agents;
mod alarms;
mod continuing;
mod open;
mod stored;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use scopetree::{CloseError, Fiber, Scope, ScopeOptions};

pub(crate) use self::open::Locations;
use crate::base::{Error, ErrorCode, SessionId, within};
use crate::data::{Event, Offer, PluginInfo, Rebuild, ToolSpec};
use crate::env::Env;
use crate::plugin::{Demand, Gate, PluginEntry, Plugins, Registry, Reload, owners};
use crate::session::{Lineage, Origin, Runner, Session, SessionOptions};
use crate::state::State;
use crate::store::{JobFilter, JobQuery};

/// The plugins and sessions of one working directory. Locations are independent of each other.
#[derive(Clone)]
pub struct Location(Arc<Inner>);

struct Inner {
    env: Arc<Env>,
    cwd: PathBuf,
    scope: Scope,
    /// Closes before the plugins do.
    sessions_scope: Scope,
    plugins: Plugins,
    sessions: Mutex<BTreeMap<SessionId, Session>>,
    /// Held while a session is resumed, so that nobody gets it half recovered.
    resuming: Mutex<HashMap<SessionId, Arc<tokio::sync::Mutex<()>>>>,
    /// The fibers that will bring reaped sessions back.
    alarms: Mutex<HashMap<SessionId, Fiber<()>>>,
}

impl Location {
    fn new(env: Arc<Env>, all: Arc<Locations>, cwd: PathBuf) -> Result<Self, Error> {
        let parallel = || ScopeOptions::new().parallel();
        let scope = all.scope().child(format!("location {}", cwd.display()));
        let (plugins, rebuilds) =
            Plugins::new(scope.child_with("plugins", parallel()), &env.deadlines);
        let (hand_over, handed) = tokio::sync::oneshot::channel::<Self>();
        scope.defer(async move |_| {
            let Ok(location) = handed.await else { return Ok(()) };
            all.forget(location.cwd());
            location.0.plugins.shut_down(&location).await
        })?;
        let rebuilder = scope.child("rebuilds");
        let sessions_scope = scope.child_with("sessions", parallel());
        let (sessions, resuming, alarms) = Default::default();
        let location = Self(Arc::new(Inner {
            env,
            cwd,
            scope,
            sessions_scope,
            plugins,
            sessions,
            resuming,
            alarms,
        }));
        let _ = hand_over.send(location.clone());
        let served = location.clone();
        rebuilder.fork("rebuild", async move |scope| {
            served.0.plugins.serve(&served, &scope, rebuilds).await;
            Ok(())
        });
        Ok(location)
    }

    /// The working directory, with links resolved.
    pub fn cwd(&self) -> &Path {
        &self.0.cwd
    }

    /// Makes `list` the active plugins, and reports which were kept, closed and started. This is
    /// called a rebuild.
    ///
    /// By [default](Self::set_reload), the longest prefix of the list whose ids and revisions are
    /// unchanged keeps running. The other plugins close, last to first, and the new ones start,
    /// first to last. A plugin that fails is listed in the report, and does not make this an error.
    /// Jobs, their notices and the calls of kept plugins are not disturbed.
    ///
    /// The rebuild finishes even if this future is dropped. When called from a tool, a hook, an
    /// activation or a fiber in one of their scopes, it is only [queued](Rebuild::queued).
    pub async fn activate(
        &self,
        list: impl IntoIterator<Item = PluginEntry>,
    ) -> Result<Rebuild, Error> {
        self.0.plugins.activate(list.into_iter().collect()).await
    }

    /// The listed plugins, in order.
    pub fn plugins(&self) -> Vec<PluginInfo> {
        self.0.plugins.infos()
    }

    /// Chooses which plugins later rebuilds restart.
    pub fn set_reload(&self, reload: Reload) {
        self.0.plugins.set_reload(reload);
    }

    /// All the tools, denied ones too, once any rebuild has finished.
    pub async fn tools(&self) -> Vec<ToolSpec> {
        self.gate().look(|_| Demand::default().awaits_all_if(true)).await.specs()
    }

    /// A consistent snapshot of the tools to show an agent and of the plugins' instructions.
    ///
    /// It waits for a rebuild only if that restarts a guard, or a plugin that contributes to the
    /// snapshot.
    pub async fn offer(&self) -> Offer {
        Arc::unwrap_or_clone(self.shared_offer().await)
    }

    pub(crate) async fn shared_offer(&self) -> Arc<Offer> {
        let demand =
            |plugins: &Registry| Demand::default().awaits(plugins.offering()).awaits_guards();
        self.gate().look(demand).await.offer()
    }

    /// Whether a plugin has a `before_call` hook. It waits for a rebuild that restarts one.
    pub async fn has_call_hooks(&self) -> bool {
        let demand = |plugins: &Registry| {
            Demand::default().awaits(owners(&plugins.before_call)).awaits_guards()
        };
        !self.gate().look(demand).await.before_call.is_empty()
    }

    /// Opens a new session.
    pub async fn open(&self, options: SessionOptions) -> Result<Session, Error> {
        Session::open(self, &self.0.sessions_scope, Origin::New, options).await
    }

    /// Opens a stored session, or returns it if it is already open here. Activate the plugins
    /// first.
    ///
    /// Jobs whose host has died become `lost`, except detached jobs, remote jobs and subagents,
    /// which are recovered. Notices from before the resume do not start a turn, and are delivered
    /// with the next one. The error is [`Busy`](ErrorCode::Busy) if another live host has the
    /// session open, if its close is overdue, or if it is a subagent that goes on only with its parent.
    pub async fn resume(&self, id: &SessionId, options: SessionOptions) -> Result<Session, Error> {
        let _turn = self.turn_to_open(id).await?;
        if let Some(session) = self.session(id).filter(|session| !session.is_closing()) {
            return Ok(session);
        }
        let env = self.env();
        let record = env.retry_briefly(|| env.store.session(id)).await?;
        if let Some(record) = record.as_ref().filter(|record| record.cwd != self.cwd()) {
            let (theirs, ours) = (record.cwd.display(), self.cwd().display());
            return Err(Error::invalid(format!("session {id} belongs to {theirs}, not to {ours}")));
        }
        let lineage = self.lineage(id, record.and_then(|record| record.parent)).await?;
        if let Some(parent) = &lineage.parent {
            self.refuse_if_at_work(id, parent).await?;
        }
        // It is closing: here, or with the location that this one has replaced.
        let closing = env.sessions.lock().get(id).cloned().filter(|_| !self.is_closing());
        if let Some(scope) = closing
            && tokio::time::timeout(env.deadlines.close, scope.closed()).await.is_err()
        {
            return Err(Error::new(ErrorCode::Busy, format!("session {id} is still closing")));
        }
        Session::open(self, &self.0.sessions_scope, Origin::Stored(lineage), options).await
    }

    /// Opened alone, an unfinished subagent's answer would never reach its parent.
    async fn refuse_if_at_work(&self, id: &SessionId, parent: &SessionId) -> Result<(), Error> {
        let (env, running) = (self.env(), JobQuery::new(JobFilter::Running).session(parent));
        let jobs = env.retry_briefly(|| env.store.jobs(&running)).await?;
        if jobs.iter().any(|job| job.subagent_session().as_ref() == Some(id)) {
            let message = format!("session {id} is an unfinished subagent; resume {parent} first");
            return Err(Error::new(ErrorCode::Busy, message));
        }
        Ok(())
    }

    /// Counts a session's ancestors, as far as the limit on depth makes that matter.
    async fn lineage(&self, id: &SessionId, parent: Option<SessionId>) -> Result<Lineage, Error> {
        let (env, mut next, mut depth) = (self.env(), parent.clone(), 0);
        while let Some(ancestor) = next.filter(|_| depth < env.limits.subagent_depth) {
            let record = env.retry_briefly(|| env.store.session(&ancestor)).await?;
            next = record.and_then(|record| record.parent);
            depth += 1;
        }
        Ok(Lineage { id: id.clone(), parent, depth })
    }

    async fn turn_to_open(
        &self,
        id: &SessionId,
    ) -> Result<tokio::sync::OwnedMutexGuard<()>, Error> {
        let turn = {
            let mut resuming = self.0.resuming.lock();
            resuming.retain(|_, turn| Arc::strong_count(turn) > 1);
            resuming.entry(id.clone()).or_default().clone()
        };
        let deadlines = &self.env().deadlines;
        let waited =
            within(deadlines.activation.saturating_add(deadlines.close), turn.lock_owned());
        let busy = || Error::new(ErrorCode::Busy, format!("session {id} is still being opened"));
        waited.await.ok_or_else(busy)
    }

    /// An open session.
    pub fn session(&self, id: &SessionId) -> Option<Session> {
        self.0.sessions.lock().get(id).cloned()
    }

    /// The open sessions, subagents included, in no order.
    pub fn sessions(&self) -> Vec<Session> {
        self.0.sessions.lock().values().cloned().collect()
    }

    /// Closes its sessions and then its plugins. See [`Session::close`].
    pub async fn close(&self) -> Result<(), CloseError> {
        self.0.scope.close_within(self.env().deadlines.close).await
    }

    pub(crate) fn env(&self) -> &Arc<Env> {
        &self.0.env
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.0.scope.is_closing()
    }

    pub(crate) fn plugin_list(&self) -> &Plugins {
        &self.0.plugins
    }

    pub(crate) fn gate(&self) -> &Gate {
        &self.0.plugins.gate
    }

    pub(crate) async fn runner(&self, name: &str) -> Option<Arc<dyn Runner>> {
        let demand = |plugins: &Registry| {
            let owner = plugins.runner(name).map(|runner| &runner.owner);
            Demand::default().awaits(owner).awaits_all_if(owner.is_none())
        };
        self.gate().look(demand).await.runner(name)?.get()
    }

    pub(crate) fn register(&self, session: &Session, scope: &Scope) -> Result<(), Error> {
        let (mut sessions, limit) = (self.0.sessions.lock(), self.env().limits.sessions);
        if sessions.len() >= limit && !sessions.contains_key(session.id()) {
            return Err(Error::limit("open sessions", limit, "close one first"));
        }
        if !self.env().mark_open(session.id(), scope) {
            let message = format!("session {} is already open", session.id());
            return Err(Error::new(ErrorCode::Busy, message));
        }
        sessions.insert(session.id().clone(), session.clone());
        Ok(())
    }

    pub(crate) fn unregister(&self, id: &SessionId) {
        let _session = self.0.sessions.lock().remove(id);
        self.env().mark_closed(id);
    }

    pub(crate) fn broadcast(&self, event: &Event) {
        for session in self.sessions().iter().filter(|session| session.parent().is_none()) {
            // An update wakes all that waits on the session, even if it changes nothing.
            if session.state().read(State::is_followed) {
                session.state().update(|state| state.emit_if_followed(event));
            }
        }
    }
}

impl std::fmt::Debug for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Location").field(&self.0.cwd).finish()
    }
}
