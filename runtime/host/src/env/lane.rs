//! The order of writes.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{MutexGuard, OwnedMutexGuard};

use crate::base::SessionId;

/// A queue for the writes that concern one session or one job. Each waits for the one before,
/// also if that one's caller has given up. Readers never queue, and no caller waits in it for
/// longer than the store deadline.
#[derive(Debug, Clone, Default)]
pub(crate) struct Lane(Arc<tokio::sync::Mutex<()>>);

/// The place at the front of a lane. The next write starts when the last clone is dropped.
pub(crate) type Front = Arc<OwnedMutexGuard<()>>;

impl Lane {
    /// The next write starts when this is dropped.
    pub(crate) async fn front(&self) -> MutexGuard<'_, ()> {
        self.0.lock().await
    }

    pub(super) async fn shared_front(&self) -> Front {
        Arc::new(self.0.clone().lock_owned().await)
    }
}

/// A session's lane outlasts its close while a write is pending, so that a resume queues behind it.
#[derive(Debug, Default)]
pub(crate) struct SessionLanes(Mutex<HashMap<SessionId, Weak<tokio::sync::Mutex<()>>>>);

impl SessionLanes {
    pub(crate) fn of(&self, session: &SessionId) -> Lane {
        let mut lanes = self.0.lock();
        if let Some(lane) = lanes.get(session).and_then(Weak::upgrade) {
            return Lane(lane);
        }
        if lanes.len() == lanes.capacity() {
            lanes.retain(|_, lane| lane.strong_count() > 0);
        }
        let lane = Lane::default();
        lanes.insert(session.clone(), Arc::downgrade(&lane.0));
        lane
    }
}
