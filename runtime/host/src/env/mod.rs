//! Floor 4: what all parts of a host use.

mod files;
mod images;
mod lane;
mod store_calls;
mod values;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use scopetree::Scope;

pub(crate) use self::files::JobFiles;
use self::lane::SessionLanes;
pub(crate) use self::lane::{Front, Lane};
use crate::base::{Blocking, Clock, Deadlines, HostId, JobId, Limits, SessionId, Suspension};
use crate::store::Store;

/// Holding it does not keep the host open.
#[derive(Debug)]
pub(crate) struct Env {
    pub(crate) id: HostId,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) keeps_values: bool,
    pub(crate) suspension: Suspension,
    pub(crate) files: JobFiles,
    pub(crate) clock: Clock,
    pub(crate) blocking: Blocking,
    pub(crate) limits: Limits,
    pub(crate) deadlines: Deadlines,
    pub(crate) traces_content: bool,
    /// Opened first and closed last.
    pub(crate) services: Scope,
    pub(crate) observers: Scope,
    /// Holds the retries of store calls, and the writes that nobody waits for any more.
    pub(crate) writers: Scope,
    pub(crate) lanes: SessionLanes,
    pub(crate) outage: Mutex<Option<store_calls::Outage>>,
    /// The open sessions of all locations. A store's claim only keeps other hosts out.
    pub(crate) sessions: Mutex<HashMap<SessionId, Scope>>,
}

impl Env {
    pub(crate) async fn size_of_files(self: &Arc<Self>, job: &JobId) -> u64 {
        let (env, job) = (self.clone(), job.clone());
        self.blocking.run(move || env.files.size(&job)).await.unwrap_or_default()
    }

    /// Counts `id` as open in this host, under `scope`, unless it is already (invariant 11).
    pub(crate) fn mark_open(&self, id: &SessionId, scope: &Scope) -> bool {
        let mut sessions = self.sessions.lock();
        !sessions.contains_key(id) && sessions.insert(id.clone(), scope.clone()).is_none()
    }

    pub(crate) fn mark_closed(&self, id: &SessionId) {
        self.sessions.lock().remove(id);
    }
}
