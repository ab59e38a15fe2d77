use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use scopetree::{CloseError, Fiber, Scope, ScopeOptions};

use crate::host::Shared;
use crate::plugin::{Lease, Plugins, Registry};
use crate::session::Origin;
use crate::store::{JobFilter, JobQuery, JobRecord};
use crate::text::shorten;
use crate::{Error, ErrorCode, Event, Job, Output, PluginEntry, PluginInfo, Rebuild, Runner};
use crate::{JobStatus, Session, SessionId, SessionOptions, ToolSpec};

/// One working directory's plugins and sessions. Nothing that happens in one touches another.
#[derive(Clone)]
pub struct Location(Arc<Inner>);

struct Inner {
    host: Arc<Shared>,
    cwd: PathBuf,
    scope: Scope,
    /// Closes before the plugins do.
    sessions_scope: Scope,
    plugins: Plugins,
    sessions: Mutex<HashMap<SessionId, Session>>,
    /// Held while a session is resumed, so that nobody gets it half recovered.
    resuming: Mutex<HashMap<SessionId, Arc<tokio::sync::Mutex<()>>>>,
    /// The fibers that will bring reaped sessions back.
    alarms: Mutex<HashMap<SessionId, Fiber<()>>>,
}

impl Location {
    pub(crate) fn new(host: Arc<Shared>, parent: &Scope, cwd: PathBuf) -> Result<Self, Error> {
        let parallel = || ScopeOptions::new().parallel();
        let scope = parent.child(format!("location {}", cwd.display()));
        let (plugins, rebuilds) = Plugins::new(scope.child_with("plugins", parallel()));
        let (hand_over, handed) = tokio::sync::oneshot::channel::<Self>();
        scope.defer(async move |_| {
            let Ok(location) = handed.await else { return Ok(()) };
            location.host().forget_location(&location);
            location.0.plugins.shut_down(&location).await
        })?;
        let rebuilder = scope.child("rebuilds");
        let sessions_scope = scope.child_with("sessions", parallel());
        let (sessions, resuming, alarms) = Default::default();
        let location = Self(Arc::new(Inner {
            host,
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
        rebuilder.fork("rebuild", async move |_| {
            served.0.plugins.serve(&served, rebuilds).await;
            Ok(())
        });
        Ok(location)
    }

    /// The working directory, with links resolved.
    pub fn cwd(&self) -> &Path {
        &self.0.cwd
    }

    /// Makes `list` the active plugins, and reports what that took.
    ///
    /// The longest prefix whose ids and revisions match is kept. The rest close last to first, and
    /// the new ones start first to last. A plugin that fails is no error here: see the report.
    /// Jobs and their notices are not affected.
    ///
    /// The rebuild finishes although this future is dropped. Called from a tool, a hook or an
    /// activation, it is only [queued](Rebuild::queued). A tool must not wait for a fiber that
    /// calls this: the rebuild would wait for the tool until the deadline for calls.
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

    /// The tools on offer, once any rebuild has finished.
    pub async fn tools(&self) -> Vec<ToolSpec> {
        self.registry().await.specs()
    }

    /// Opens a new session.
    pub async fn open(&self, options: SessionOptions) -> Result<Session, Error> {
        Session::open(self, &self.0.sessions_scope, Origin::New, options).await
    }

    /// Opens a stored session, or returns it if it is open here. Activate the plugins first.
    ///
    /// A dead host's jobs become `lost`, except detached and remote ones and subagents, which are
    /// taken up again. Notices from before wait for the next turn, and start none. A session that
    /// another live host has open, or whose close is overdue, is [`Busy`](ErrorCode::Busy).
    pub async fn resume(&self, id: &SessionId, options: SessionOptions) -> Result<Session, Error> {
        let _turn = self.turn_to_open(id).await;
        if let Some(session) = self.session(id).filter(|session| !session.is_closing()) {
            return Ok(session);
        }
        let host = self.host();
        if let Some(record) = host.retry_briefly(|| host.store.session(id)).await?
            && record.cwd != self.cwd()
        {
            let (theirs, ours) = (record.cwd.display(), self.cwd().display());
            return Err(Error::invalid(format!("session {id} belongs to {theirs}, not to {ours}")));
        }
        // It is closing: here, or with the location that this one has replaced.
        let closing = host.sessions.lock().get(id).cloned().filter(|_| !self.is_closing());
        if let Some(scope) = closing
            && tokio::time::timeout(host.deadlines.close, scope.closed()).await.is_err()
        {
            return Err(Error::new(ErrorCode::Busy, format!("session {id} is still closing")));
        }
        Session::open(self, &self.0.sessions_scope, Origin::Stored(id.clone()), options).await
    }

    async fn turn_to_open(&self, id: &SessionId) -> tokio::sync::OwnedMutexGuard<()> {
        let turn = {
            let mut resuming = self.0.resuming.lock();
            resuming.retain(|_, turn| Arc::strong_count(turn) > 1);
            resuming.entry(id.clone()).or_default().clone()
        };
        turn.lock_owned().await
    }

    /// An open session.
    pub fn session(&self, id: &SessionId) -> Option<Session> {
        self.0.sessions.lock().get(id).cloned()
    }

    /// The open sessions, subagents included, in no order.
    pub fn sessions(&self) -> Vec<Session> {
        self.0.sessions.lock().values().cloned().collect()
    }

    /// From now on, resumes with `options` each of this location's sessions whose wake is due and
    /// that no host has open. It looks once a second. Call it once, after activating the plugins.
    pub fn resume_for_wakes(&self, options: SessionOptions) {
        let location = self.clone();
        self.0.sessions_scope.fork("resume for wakes", async move |_| -> anyhow::Result<()> {
            loop {
                let host = location.host();
                let due = host.store.due_wakes(location.cwd(), host.clock.now_ms()).await;
                for wake in due
                    .unwrap_or_default()
                    .iter()
                    .filter(|wake| location.session(&wake.session).is_none())
                {
                    location.resume_for_wake(&wake.session, &options).await;
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
    }

    /// Brings the record of this location's abandoned jobs up to date, without running a turn.
    ///
    /// A job whose host is gone becomes `lost`; a detached one that has ended gets its true exit.
    /// Their notices wait for their sessions to be resumed. Returns the detached jobs that still run.
    pub async fn settle_abandoned_jobs(&self) -> Result<Vec<JobStatus>, Error> {
        let mut alive = Vec::new();
        let (host, running) = (self.host(), JobQuery::new(JobFilter::Running));
        let jobs = host.retry_briefly(|| host.store.jobs(&running)).await?;
        for id in jobs.into_iter().map(|job| job.session).collect::<HashSet<_>>() {
            let record = host.retry_briefly(|| host.store.session(&id)).await?;
            if record.is_some_and(|record| record.owner.is_none() && record.cwd == self.cwd()) {
                alive.extend(self.settle(id).await?);
            }
        }
        Ok(alive)
    }

    /// Any session's job: the live one if it runs here, or else as it is stored, to be read only.
    pub async fn job(&self, id: &str) -> Result<Job, Error> {
        let (host, key) = (self.host(), id.trim().into());
        let unknown =
            || Error::new(ErrorCode::UnknownJob, format!("there is no job {:?}", shorten(id, 64)));
        let record = host.retry_briefly(|| host.store.job(&key)).await?.ok_or_else(unknown)?;
        match self.session(&record.session) {
            Some(session) => session.job(id).await,
            None => Ok(self.stored_job(record).await),
        }
    }

    /// Closes its sessions and then its plugins. See [`Session::close`].
    pub async fn close(&self) -> Result<(), CloseError> {
        self.0.scope.close_within(self.host().deadlines.close).await
    }

    async fn settle(&self, id: SessionId) -> Result<Vec<JobStatus>, Error> {
        let _turn = self.turn_to_open(&id).await;
        match Session::open(
            self,
            &self.0.sessions_scope,
            Origin::Inspected(id),
            SessionOptions::new(),
        )
        .await
        {
            Ok(session) => {
                let mut alive: Vec<_> = session.live_jobs().iter().map(Job::status).collect();
                alive.retain(|status| !status.state.has_ended());
                session.close().await.map_err(|error| Error::new(ErrorCode::Failed, error))?;
                Ok(alive)
            }
            Err(error) if error.code() == ErrorCode::Busy => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    /// Brings a reaped session back for its next wake, unless someone else has by then.
    pub(crate) fn resume_at(&self, due_ms: u64, reaped: &Session) {
        let (location, id, options) = (self.clone(), reaped.id().clone(), reaped.options().clone());
        // Locked first, so that a fiber whose wake is already due finds itself listed.
        let mut alarms = self.0.alarms.lock();
        let fiber = self.0.sessions_scope.fork(format!("wake {id}"), async move |_| {
            location.host().clock.sleep_until(due_ms).await;
            // Taken out first, or resuming would interrupt this very fiber.
            location.0.alarms.lock().remove(&id);
            location.resume_for_wake(&id, &options).await;
            Ok(())
        });
        alarms.insert(reaped.id().clone(), fiber);
    }

    async fn resume_for_wake(&self, id: &SessionId, options: &SessionOptions) {
        let options = SessionOptions { paused: false, ..options.clone() };
        if let Err(error) = self.resume(id, options).await
            && !matches!(error.code(), ErrorCode::Busy | ErrorCode::Closed)
        {
            tracing::warn!(session = %id, "cannot resume the session for its wake: {error}");
        }
    }

    pub(crate) fn host(&self) -> &Shared {
        &self.0.host
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.0.scope.is_closing()
    }

    pub(crate) async fn lease(&self) -> Lease {
        self.0.plugins.gate.enter().await
    }

    pub(crate) async fn registry(&self) -> Arc<Registry> {
        self.0.plugins.gate.registry().await
    }

    pub(crate) async fn runner(&self, name: &str) -> Option<Arc<dyn Runner>> {
        self.registry().await.runners.get(name).cloned()
    }

    pub(crate) async fn stored_job(&self, record: JobRecord) -> Job {
        let output = self.stored_output(&record).await;
        Job::stored(record, self.host().clock.now_ms(), output)
    }

    pub(crate) async fn stored_output(&self, record: &JobRecord) -> Option<Arc<dyn Output>> {
        let runner = self.runner(record.runner.as_deref()?).await?;
        let dir = self.host().files.path(&record.status.job)?;
        let open = async |_| runner.output(record, &dir).await;
        self.0.sessions_scope.timeout(self.host().deadlines.hook, open).await.ok()?
    }

    /// An open session keeps its own time.
    pub(crate) fn cancel_alarm(&self, id: &SessionId) {
        if let Some(alarm) = self.0.alarms.lock().remove(id) {
            alarm.request_interrupt();
        }
    }

    pub(crate) fn register(&self, session: &Session, scope: &Scope) -> Result<(), Error> {
        let mut in_host = self.host().sessions.lock();
        let (mut sessions, limit) = (self.0.sessions.lock(), self.host().limits.sessions);
        if in_host.contains_key(session.id()) {
            return Err(Error::new(
                ErrorCode::Busy,
                format!("session {} is already open", session.id()),
            ));
        }
        if sessions.len() >= limit {
            return Err(Error::limit("open sessions", limit, "close one first"));
        }
        in_host.insert(session.id().clone(), scope.clone());
        sessions.insert(session.id().clone(), session.clone());
        Ok(())
    }

    pub(crate) fn unregister(&self, id: &SessionId) {
        let _session = self.0.sessions.lock().remove(id);
        self.host().sessions.lock().remove(id);
    }

    pub(crate) fn broadcast(&self, event: &Event) {
        self.sessions()
            .iter()
            .filter(|session| session.parent().is_none())
            .for_each(|session| session.mention(event));
    }
}

impl std::fmt::Debug for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Location").field(&self.0.cwd).finish()
    }
}
