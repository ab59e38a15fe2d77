//! The events that a session keeps for replay.

use std::collections::VecDeque;
use std::num::ParseIntError;

use serde::{Deserialize, Serialize};

use super::{Queue, Signal, State};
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

pub(super) struct EventLog {
    events: VecDeque<Event>,
    /// Numbers start from the time of opening, so a cursor from before a resume reads as a gap.
    origin: u64,
    first: u64,
    bytes: usize,
    capacity: usize,
    /// Counts the events that are not about the location.
    own_events: u64,
    followers: usize,
    ended: bool,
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

    pub(super) fn push(&mut self, event: Event) {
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

    pub(super) fn own_events(&self) -> u64 {
        self.own_events
    }

    /// No event follows.
    pub(super) fn end(&mut self) {
        self.ended = true;
    }

    fn next_number(&self) -> u64 {
        self.first + self.events.len() as u64
    }
}

impl State {
    /// Sends an event to the replay log and to the query.
    pub(crate) fn emit(&mut self, event: Event) {
        if self.query.is_some() {
            self.signal(Signal::Message(event.clone()));
        }
        self.log.push(event);
    }

    pub(crate) fn warn(&mut self, message: impl Into<String>) {
        self.emit(Event::warning(&self.setup.session, message));
    }

    /// For news of the location: only a session that is being listened to keeps it.
    pub(crate) fn emit_if_followed(&mut self, event: &Event) {
        if self.is_followed() {
            self.emit(event.clone());
        }
    }

    pub(crate) fn is_followed(&self) -> bool {
        match self.queue() {
            Some(queue) => queue.read(Queue::has_capacity),
            None => self.log.followers > 0,
        }
    }

    pub(crate) fn add_follower(&mut self) {
        self.log.followers += 1;
    }

    pub(crate) fn remove_follower(&mut self) {
        self.log.followers -= 1;
    }

    /// The cursor after the latest event.
    pub(crate) fn cursor(&self) -> Cursor {
        Cursor(self.log.next_number())
    }

    /// `None` if there is nothing yet, and `Some(None)` if there never will be.
    pub(crate) fn event_after(&self, cursor: Cursor) -> Option<Option<(Cursor, Event)>> {
        let log = &self.log;
        let next = if cursor == Cursor::START { log.origin } else { cursor.0 };
        if !(log.first..=log.next_number()).contains(&next) {
            return Some(Some((Cursor(log.first), Event::Gap {})));
        }
        match log.events.get((next - log.first) as usize) {
            Some(event) => Some(Some((Cursor(next + 1), event.clone()))),
            None => log.ended.then_some(None),
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.log.ended
    }
}
