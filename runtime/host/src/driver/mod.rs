//! Floor 7: the async code that drives a session's state: it waits, stores, and then takes one
//! transition.

mod conversation;
mod delivery;
mod events;
mod observer;
mod query;
mod saving;
pub(crate) mod trace;
mod wakes;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use scopetree::Scope;
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

pub use self::delivery::Receipt;
pub(crate) use self::delivery::Watch;
pub use self::events::Events;
pub(crate) use self::observer::{Heir, Observer};
pub use self::query::Query;
use self::trace::Trace;
use crate::base::{Error, Monitor, SessionId};
use crate::data::{Event, Usage};
use crate::env::{Env, Lane};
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
    /// The session that this one runs under, as a subagent.
    pub(crate) parent: Option<Arc<SessionCore>>,
    /// Orders the writes of its record, its conversation and its wakes.
    pub(crate) lane: Lane,
    /// The length of the stored conversation. It changes only at the front of the lane.
    pub(crate) length: AtomicU64,
    pub(crate) trace: Trace,
    pub(crate) wakes_edited: Notify,
    /// The refused jobs whose records are still being taken back.
    pub(crate) refused_jobs: TaskTracker,
}

impl SessionCore {
    /// The top-level session of its tree, which may be itself.
    pub(crate) fn top(self: &Arc<Self>) -> &Arc<Self> {
        self.ancestors().last().unwrap_or(self)
    }

    /// The sessions that it runs under, from its parent up.
    pub(crate) fn ancestors(&self) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::successors(self.parent.as_ref(), |core| core.parent.as_ref())
    }

    pub(crate) fn add_usage(self: &Arc<Self>, usage: Usage) {
        let in_turn = self.state.update(|state| {
            state.add_own_usage(usage);
            state.is_in_turn()
        });
        for ancestor in self.ancestors() {
            ancestor.state.update(|state| state.add_usage_of_tree(usage));
        }
        // A turn saves it with its next message, or at its end.
        if !in_turn {
            self.save_soon();
        }
    }

    pub(crate) fn count_model_call(&self, ending: fn(&mut State, Error)) -> Result<(), Error> {
        let of_tree =
            self.ancestors().try_for_each(|it| it.state.update(State::count_call_of_tree));
        self.state.update(|state| state.count_model_call(of_tree, ending))
    }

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
