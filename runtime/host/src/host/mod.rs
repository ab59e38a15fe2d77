//! Floor 9: the host, which assembles the rest.

mod abandoned_logs;
mod models;
mod retention;
mod sessions;
mod snapshot;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use scopetree::{CloseError, RootScope, Scope, ScopeOptions};

use self::retention::prune;
pub use self::snapshot::{Blocker, HostSnapshot, LocationSnapshot, SessionSnapshot};
use crate::base::{
    Blocking, Clock, Deadlines, Error, ErrorCode, HostId, Limits, SessionId, contain,
};
use crate::env::{Env, JobFiles};
use crate::location::{Location, Locations};
use crate::session::{AgentSpec, Roster};
use crate::store::{MemoryStore, Retention, Store};

const PRUNE_EVERY: Duration = Duration::from_secs(60);

/// The root of the runtime. It owns every [`Location`], plugin, session, job and process.
///
/// Call [`close`](Self::close) to stop them and wait until they have ended. Dropping the last clone
/// starts the same close without waiting, even if [`Location`] or [`Session`](crate::Session)
/// handles remain.
#[derive(Debug, Clone)]
pub struct Host {
    env: Arc<Env>,
    owner: Arc<Owner>,
}

#[derive(Debug)]
struct Owner {
    scope: Scope,
    locations: Arc<Locations>,
    retention: Retention,
    /// Whether `Host::close` has done the work of the scope's finalizer.
    closed_in_order: Arc<AtomicBool>,
    _root: Option<RootScope>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.scope.request_close();
    }
}

/// Closes the locations and then the services, each within the close deadline (rule 2). Closing the
/// services ends the retries that the locations may be waiting for.
async fn close_in_order(env: &Env, locations: &Scope) -> Result<(), CloseError> {
    let Deadlines { close, grace, stop, .. } = env.deadlines;
    // A store that has been failing has had part of its time. Jobs still get theirs.
    let outage = env.outage_began().map(|began| began.elapsed()).unwrap_or_default();
    let limit = close.saturating_sub(outage).max(grace.saturating_add(stop).min(close));
    let closed = locations.close_within(limit).await;
    closed.and(env.services.close_within(close).await)
}

impl Host {
    /// Starts to configure a host.
    pub fn builder() -> HostBuilder {
        HostBuilder {
            store: Arc::new(MemoryStore::new()),
            state_dir: None,
            parent: None,
            clock: Clock::System,
            blocking: Blocking::Pool,
            limits: Limits::new(),
            deadlines: Deadlines::new(),
            retention: Retention::new(),
            traces_content: false,
            agents: Vec::new(),
        }
    }

    /// Names this run of the host, as the owner of its sessions.
    pub fn id(&self) -> &HostId {
        &self.env.id
    }

    /// The scope that holds all of it, for a snapshot of the tree.
    pub fn scope(&self) -> &Scope {
        &self.owner.scope
    }

    /// Its store, to read records from.
    pub fn store(&self) -> &dyn Store {
        &*self.env.store
    }

    /// The location for a directory, opened without plugins on first use.
    ///
    /// It looks the directory up on the calling thread, which can block. In a server, prefer
    /// [`location_async`](Self::location_async).
    pub fn location(&self, cwd: impl AsRef<Path>) -> Result<Location, Error> {
        self.owner.locations.open(working_directory(cwd.as_ref())?)
    }

    /// Like [`location`](Self::location), but looks the directory up on a blocking thread.
    pub async fn location_async(&self, cwd: impl AsRef<Path>) -> Result<Location, Error> {
        let cwd = cwd.as_ref().to_owned();
        let found = self.env.blocking.run(move || working_directory(&cwd)).await;
        self.owner.locations.open(found.ok_or_else(|| Error::closed("the runtime"))??)
    }

    /// The location of a stored session, even if its directory has since been deleted or moved.
    pub async fn location_of(&self, session: &SessionId) -> Result<Location, Error> {
        let record = self.env.retry_briefly(|| self.env.store.session(session)).await?;
        self.owner.locations.open(record.ok_or_else(|| Error::unknown_session(session))?.cwd)
    }

    /// The open locations, in no order.
    pub fn locations(&self) -> Vec<Location> {
        self.owner.locations.list()
    }

    /// Applies the retention now. The host also does so when it starts, and once a minute.
    pub async fn prune(&self) -> Result<(), Error> {
        prune(&self.env, &self.owner.retention).await
    }

    /// Closes every location and then the host's own services, each within the [close
    /// deadline](crate::Deadlines::close).
    ///
    /// On `Ok`, every job's result is stored, and no process is left except those of detached jobs.
    /// An error names what failed or is still running. The close continues if this future is
    /// dropped.
    ///
    /// When called from inside the host, such as from a tool, a hook or a job, it only requests the
    /// close and returns `Ok` at once, because it would otherwise wait for its own caller.
    pub async fn close(&self) -> Result<(), CloseError> {
        struct CloseAll<'a>(&'a Scope);
        impl Drop for CloseAll<'_> {
            fn drop(&mut self) {
                self.0.request_close();
            }
        }
        let Owner { scope, locations, closed_in_order, .. } = &*self.owner;
        let _all = CloseAll(scope);
        if scope.is_inside() {
            return Ok(());
        }
        let closed = close_in_order(&self.env, locations.scope()).await;
        closed_in_order.store(true, Ordering::Relaxed);
        closed?;
        scope.close_within(self.env.deadlines.close).await
    }
}

/// Configures a [`Host`]. By default it keeps everything in memory, and logs in a temporary directory.
#[derive(Debug)]
#[must_use]
pub struct HostBuilder {
    store: Arc<dyn Store>,
    state_dir: Option<PathBuf>,
    parent: Option<Scope>,
    pub(crate) clock: Clock,
    pub(crate) blocking: Blocking,
    limits: Limits,
    deadlines: Deadlines,
    retention: Retention,
    traces_content: bool,
    agents: Vec<AgentSpec>,
}

impl HostBuilder {
    /// Where sessions, jobs and notices are kept.
    pub fn store(mut self, store: impl Store) -> Self {
        self.store = Arc::new(store);
        self
    }

    /// Keeps jobs' files under `dir`, so that they outlast the host. Hosts that share a store
    /// should share this too.
    pub fn state_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.state_dir = Some(dir.into());
        self
    }

    /// Makes the host a child of `scope`, which then closes it.
    pub fn parent(mut self, scope: &Scope) -> Self {
        self.parent = Some(scope.clone());
        self
    }

    /// Sets the limits on sessions, jobs, messages and the like.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Sets how long the host waits for plugins, hooks, jobs and the store.
    pub fn deadlines(mut self, deadlines: Deadlines) -> Self {
        self.deadlines = deadlines;
        self
    }

    /// Sets how much history the store keeps.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.retention = retention;
        self
    }

    /// Puts prompts, answers, and tools' arguments and results into the `tracing` spans of the
    /// target `scopetree_host::trace`. By default those have only names, ids and counts.
    pub fn trace_content(mut self, enabled: bool) -> Self {
        self.traces_content = enabled;
        self
    }

    /// Adds a named agent, for the sessions and subagents of every location.
    pub fn agent(mut self, agent: AgentSpec) -> Self {
        self.agents.push(agent);
        self
    }

    /// Starts the host's services. It fails if the store does, or if an agent is malformed.
    pub async fn build(self) -> Result<Host, Error> {
        let Self {
            store,
            state_dir,
            parent,
            clock,
            blocking,
            limits,
            deadlines,
            retention,
            traces_content,
            agents,
        } = self;
        let roster = Roster::new(agents)?;
        let state_dir = state_dir.map(std::path::absolute).transpose();
        let state_dir =
            state_dir.map_err(|error| Error::invalid(format!("bad state directory: {error}")))?;
        let (scope, root) = match parent {
            Some(parent) => (parent.child("host"), None),
            None => {
                let root = Scope::root("host");
                (Scope::clone(&root), Some(root))
            }
        };
        let services = scope.child("services");
        services.provide(roster);
        let locations = scope.child_with("locations", ScopeOptions::new().parallel());
        let store_scope = services.child("store");
        let env = Arc::new(Env {
            id: HostId::random(),
            keeps_values: contain("the store", || store.keeps_values()).unwrap_or(false),
            store,
            suspension: Default::default(),
            files: JobFiles::new(state_dir.as_deref()),
            clock,
            blocking,
            limits,
            traces_content,
            deadlines,
            observers: services.child("observers"),
            writers: services.child_with("writers", ScopeOptions::new().parallel()),
            lanes: Default::default(),
            outage: Default::default(),
            services,
            sessions: Default::default(),
        });
        let owner = Arc::new(Owner {
            scope,
            locations: Locations::new(env.clone(), locations.clone()),
            retention: retention.clone(),
            closed_in_order: Arc::default(),
            _root: root,
        });

        let leaving = env.clone();
        store_scope.defer(async move |_| {
            if leaving.files.is_temporary() {
                let env = leaving.clone();
                leaving.blocking.run(move || env.files.remove_temporary()).await;
            }
            let leave = async { leaving.store.leave(&leaving.id).await };
            Ok(leaving.call_store(leaving.store_wait(), leave).await?)
        })?;
        // A parent's close and a drop take the same way as `Host::close`.
        let (closing, done) = (env.clone(), owner.closed_in_order.clone());
        owner.scope.defer(async move |_| {
            if !done.load(Ordering::Relaxed) {
                close_in_order(&closing, &locations).await?;
            }
            Ok(())
        })?;
        env.call_store(env.store_wait(), async { env.store.join(&env.id).await }).await?;
        let pruning = env.clone();
        store_scope.fork("retention", async move |_| -> anyhow::Result<()> {
            loop {
                if let Err(error) = prune(&pruning, &retention).await
                    && !pruning.services.is_closing()
                {
                    tracing::warn!("old history has not been dropped: {error}");
                }
                tokio::time::sleep(PRUNE_EVERY).await;
            }
        });
        Ok(Host { env, owner })
    }
}

fn working_directory(cwd: &Path) -> Result<PathBuf, Error> {
    let refuse = |why: &dyn std::fmt::Display| {
        Error::new(ErrorCode::CwdNotFound, format!("cannot work in {}: {why}", cwd.display()))
    };
    let cwd = cwd.canonicalize().map_err(|error| refuse(&error))?;
    if !cwd.is_dir() {
        return Err(refuse(&"it is not a directory"));
    }
    if cwd.to_str().is_none() {
        return Err(refuse(&"its path is not valid Unicode, so it cannot be stored"));
    }
    Ok(cwd)
}
