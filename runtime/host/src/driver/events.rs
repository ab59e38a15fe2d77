use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::stream::{BoxStream, Stream, StreamExt};

use super::SessionCore;
use crate::data::Event;
use crate::state::{Cursor, State};

/// A session's events, each with the cursor that follows it. It ends when the session has closed.
///
/// A slow reader delays nothing, and gets an [`Event::Gap`] where it fell too far behind.
#[must_use = "streams do nothing unless polled"]
pub struct Events {
    stream: BoxStream<'static, (Cursor, Event)>,
    core: Arc<SessionCore>,
}

impl Events {
    pub(crate) fn new(core: &Arc<SessionCore>, mut cursor: Cursor) -> Self {
        core.state.update(State::add_follower);
        let state = core.state.clone();
        let stream = async_stream::stream! {
            while let Some((next, event)) = state.find(|state| state.event_after(cursor)).await {
                cursor = next;
                yield (next, event);
            }
        };
        Self { stream: stream.boxed(), core: core.clone() }
    }

    /// The next event. Cancel safe.
    pub async fn next(&mut self) -> Option<(Cursor, Event)> {
        self.stream.next().await
    }
}

impl Stream for Events {
    type Item = (Cursor, Event);

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.stream.poll_next_unpin(context)
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.core.state.update(State::remove_follower);
    }
}

impl std::fmt::Debug for Events {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Events").field(&self.core.id).finish()
    }
}
