//! The held one-shot query.

mod active;
mod drive;
mod hold;

use std::pin::Pin;
use std::str::FromStr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::stream::{BoxStream, Stream, StreamExt};
use serde::{Deserialize, Serialize};

pub(crate) use self::active::{ActiveQuery, Queue};
pub(crate) use self::hold::{Signal, Timer};
use crate::monitor::Monitor;
use crate::{Error, Event, Outcome, Session, Task, parse_duration};

/// One question's events, ending with exactly one [`Event::Result`].
///
/// A fiber drives the query, so its ceiling fires although nobody polls. A consumer that falls a
/// MiB behind pauses the backend. Dropping the stream stops the turn and the session's tasks; the
/// next query, or closing the session, waits for that.
#[must_use = "dropping a query stops it"]
pub struct Query {
    events: BoxStream<'static, Event>,
    session: Session,
    queue: Arc<Monitor<Queue>>,
    outcome: Option<Outcome>,
}

impl Query {
    fn new(session: Session, queue: Arc<Monitor<Queue>>) -> Self {
        let source = queue.clone();
        let events = async_stream::stream! {
            loop {
                let event = source.update_when(Queue::pop).await;
                let last = matches!(event, Event::Result(_));
                yield event;
                if last {
                    break;
                }
            }
        };
        Self { events: events.boxed(), session, queue, outcome: None }
    }

    /// The next event, or `None` after the terminal. Cancel safe.
    pub async fn next(&mut self) -> Option<Event> {
        StreamExt::next(self).await
    }

    /// Skips to the terminal.
    pub async fn outcome(mut self) -> Outcome {
        loop {
            match self.outcome.take() {
                Some(outcome) => return outcome,
                None => drop(self.next().await),
            }
        }
    }

    /// Stops the turn and the tasks, as dropping does, but still yields the terminal.
    pub fn request_cancel(&self) {
        self.session.cancel_query(&self.queue);
    }
}

impl Stream for Query {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Event>> {
        let event = std::task::ready!(self.events.poll_next_unpin(context));
        if let Some(Event::Result(outcome)) = &event {
            self.outcome = Some(Outcome::clone(outcome));
        }
        Poll::Ready(event)
    }
}

impl Drop for Query {
    fn drop(&mut self) {
        self.queue.update(|queue| queue.abandoned = true);
        self.request_cancel();
    }
}

impl std::fmt::Debug for Query {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Query").field(self.session.id()).finish()
    }
}

/// How long an answer may be held, counted from the first one that is. It never restarts.
///
/// It parses from a [duration](parse_duration) or `none`. The default is 10 minutes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ceiling {
    /// This long. Zero does not wait.
    After(Duration),
    /// For as long as it takes.
    Unlimited,
}

impl Default for Ceiling {
    fn default() -> Self {
        Self::After(Duration::from_secs(600))
    }
}

impl From<Duration> for Ceiling {
    fn from(limit: Duration) -> Self {
        Self::After(limit)
    }
}

impl FromStr for Ceiling {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(Self::Unlimited);
        }
        parse_duration(text).map(Self::After)
    }
}

/// How long a query holds its answer.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct QueryOptions {
    ceiling: Ceiling,
    drain_grace: Option<Duration>,
}

impl QueryOptions {
    /// A ceiling of 10 minutes, and no drain grace.
    pub fn new() -> Self {
        Self::default()
    }

    /// When this runs out, the turn and the tasks are stopped and the held answer is released.
    pub fn ceiling(mut self, ceiling: impl Into<Ceiling>) -> Self {
        self.ceiling = ceiling.into();
        self
    }

    /// Ends the hold when the tasks have drained and no turn has begun for this long.
    pub fn drain_grace(mut self, grace: Duration) -> Self {
        self.drain_grace = Some(grace);
        self
    }
}

/// What keeps a query open although it has an answer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HoldInfo {
    /// The live tasks. If there are none, it waits for a turn.
    pub tasks: Vec<Task>,
    /// How long the ceiling has left, if there is one.
    pub ceiling_left_ms: Option<u64>,
}
