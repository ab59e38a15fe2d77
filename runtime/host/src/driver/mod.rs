//! Floor 7: the async code that drives a session's state: it waits, stores, and then takes one
//! transition.

mod conversation;
mod delivery;
mod events;
mod observer;
mod orphans;
mod query;
mod wakes;

use std::sync::Arc;

use scopetree::Scope;

pub use self::delivery::Receipt;
pub(crate) use self::delivery::Watch;
pub use self::events::Events;
pub(crate) use self::observer::Observer;
pub(crate) use self::orphans::left_under;
pub use self::query::Query;
use crate::base::{Monitor, SessionId};
use crate::data::Event;
use crate::env::Env;
use crate::state::{Queue, State};

/// The part of a session that the drivers need. It knows nothing of plugins, tools or backends.
pub(crate) struct SessionCore {
    pub(crate) id: SessionId,
    pub(crate) env: Arc<Env>,
    pub(crate) state: Arc<Monitor<State>>,
    pub(crate) scope: Scope,
    /// Holds one scope per job, and closes after `work_scope`.
    pub(crate) jobs_scope: Scope,
    /// Holds the backend, the query's fiber, outside calls and the timers.
    pub(crate) work_scope: Scope,
    /// The length of the stored conversation. Whoever appends holds this.
    pub(crate) length: tokio::sync::Mutex<u64>,
}

impl SessionCore {
    /// Waits until the query's consumer, if there is one, can take more events.
    pub(crate) async fn wait_for_capacity(&self) {
        match self.state.read(|state| state.queue().cloned()) {
            Some(queue) => queue.until(Queue::has_capacity).await,
            None => tokio::task::coop::consume_budget().await,
        }
    }

    pub(crate) async fn emit(&self, event: Event) {
        self.wait_for_capacity().await;
        self.state.update(|state| state.emit(event));
    }
}

impl std::fmt::Debug for SessionCore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Session").field(&self.id).finish()
    }
}
