//! Floor 4: what all parts of a host use.

mod files;
mod retry;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use scopetree::Scope;

pub(crate) use self::files::JobFiles;
use crate::base::{Clock, Deadlines, HostId, Limits, SessionId};
use crate::store::Store;

/// Holding it does not keep the host open.
#[derive(Debug)]
pub(crate) struct Env {
    pub(crate) id: HostId,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) files: JobFiles,
    pub(crate) clock: Clock,
    pub(crate) limits: Limits,
    pub(crate) deadlines: Deadlines,
    /// Opened first and closed last.
    pub(crate) services: Scope,
    pub(crate) observers: Scope,
    /// The open sessions of all locations. A store's claim only keeps other hosts out.
    pub(crate) sessions: Mutex<HashMap<SessionId, Scope>>,
}
