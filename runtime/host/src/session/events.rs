use std::collections::VecDeque;
use std::num::ParseIntError;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::stream::{BoxStream, Stream, StreamExt};
use serde::{Deserialize, Serialize};

use super::Session;
use crate::data::Event;

const REPLAY_BYTES: usize = 4 << 20;

/// A place in a session's events. It prints and parses as a number, to fit an SSE id.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Cursor(u64);

impl Cursor {
    /// Before the first event since the session was opened or resumed.
    pub const START: Self = Self(0);
}

impl std::fmt::Display for Cursor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::str::FromStr for Cursor {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.parse().map(Self)
    }
}

pub(crate) struct EventLog {
    events: VecDeque<Event>,
    /// Numbers start from the time of opening, so a cursor from before a resume reads as a gap.
    origin: u64,
    first: u64,
    bytes: usize,
    capacity: usize,
    /// Counts the events that are not about the location.
    pub(super) own_events: u64,
    pub(crate) followers: usize,
    pub(super) ended: bool,
}

impl EventLog {
    pub(super) fn new(now_ms: u64, capacity: usize) -> Self {
        let origin = now_ms.saturating_mul(1000);
        Self {
            events: VecDeque::new(),
            origin,
            first: origin,
            bytes: 0,
            capacity,
            own_events: 0,
            followers: 0,
            ended: false,
        }
    }

    pub(crate) fn push(&mut self, event: Event) {
        self.own_events += u64::from(!matches!(event, Event::Plugins(_)));
        self.bytes += event.weight();
        self.events.push_back(event);
        while self.events.len() > 1
            && (self.events.len() > self.capacity || self.bytes > REPLAY_BYTES)
        {
            self.bytes -= self.events.pop_front().map_or(0, |old| old.weight());
            self.first += 1;
        }
    }

    pub(super) fn extend(&mut self, event: Option<Event>) {
        event.into_iter().for_each(|event| self.push(event));
    }

    fn end(&self) -> u64 {
        self.first + self.events.len() as u64
    }

    /// `None` if there is nothing yet, and `Some(None)` if there never will be.
    fn after(&self, cursor: Cursor) -> Option<Option<(Cursor, Event)>> {
        let next = if cursor == Cursor::START { self.origin } else { cursor.0 };
        if !(self.first..=self.end()).contains(&next) {
            return Some(Some((Cursor(self.first), Event::Gap {})));
        }
        match self.events.get((next - self.first) as usize) {
            Some(event) => Some(Some((Cursor(next + 1), event.clone()))),
            None => self.ended.then_some(None),
        }
    }
}

/// A session's events, each with the cursor that follows it. It ends when the session has closed.
///
/// A slow reader delays nothing, and gets an [`Event::Gap`] where it fell too far behind.
#[must_use = "streams do nothing unless polled"]
pub struct Events {
    stream: BoxStream<'static, (Cursor, Event)>,
    session: Session,
}

impl Events {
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
        self.session.state().update(|state| state.log.followers -= 1);
    }
}

impl std::fmt::Debug for Events {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Events").field(self.session.id()).finish()
    }
}

impl Session {
    /// Replays the events after `cursor`, and then follows new ones.
    pub fn events(&self, mut cursor: Cursor) -> Events {
        self.state().update(|state| state.log.followers += 1);
        let session = self.clone();
        let stream = async_stream::stream! {
            while let Some((next, event)) = session.state().find(|state| state.log.after(cursor)).await {
                cursor = next;
                yield (next, event);
            }
        };
        Events { stream: stream.boxed(), session: self.clone() }
    }

    /// The cursor after the latest event.
    pub fn cursor(&self) -> Cursor {
        Cursor(self.state().read(|state| state.log.end()))
    }

    /// Waits until the query's consumer, if there is one, has room for more.
    pub(crate) async fn room(&self) {
        let queue =
            self.state().read(|state| state.query.as_ref().map(|query| query.queue.clone()));
        match queue {
            Some(queue) => queue.until(|queue| queue.has_room()).await,
            None => tokio::task::coop::consume_budget().await,
        }
    }

    pub(crate) async fn emit(&self, event: Event) {
        self.room().await;
        self.announce(event);
    }

    /// Emits without waiting, for events whose number something else bounds.
    pub(crate) fn announce(&self, event: Event) {
        self.state().update(|state| state.emit(event));
    }

    /// For news of the location: only a session that is being listened to keeps it.
    pub(crate) fn mention(&self, event: &Event) {
        let listening = self.state().read(|state| match &state.query {
            Some(query) => query.queue.read(|queue| queue.has_room()),
            None => state.log.followers > 0,
        });
        if listening {
            self.announce(event.clone());
        }
    }
}
