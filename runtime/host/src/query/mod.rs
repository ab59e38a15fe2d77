//! The held one-shot query.

mod active;
mod drive;
mod hold;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::stream::{BoxStream, Stream, StreamExt};

pub(crate) use self::active::{ActiveQuery, Queue};
pub(crate) use self::hold::{Signal, Timer};
use crate::base::Monitor;
use crate::data::{Event, Outcome};
use crate::session::Session;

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
