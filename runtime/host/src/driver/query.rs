//! A query's stream, and the fiber that keeps its time and stops its work.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::stream::{BoxStream, Stream, StreamExt};
use tracing::Span;

use super::SessionCore;
use super::trace::refused;
use crate::base::{Error, expiry, within};
use crate::data::{Event, Outcome, QueryOptions};
use crate::job::Stop;
use crate::state::{Outlook, Queue, SharedQueue, State, ToStop};

/// The events of one [query](crate::Session::query), ending with exactly one [`Event::Result`].
///
/// The query runs in the background, so its ceiling fires even if this stream is not polled. If the
/// consumer falls 1 MiB behind, the backend is paused. Dropping the stream stops the turn and the
/// session's tasks, and the next query or the session's close waits for that.
#[must_use = "dropping a query stops it"]
pub struct Query {
    events: BoxStream<'static, Event>,
    core: Arc<SessionCore>,
    queue: SharedQueue,
    outcome: Option<Outcome>,
}

impl Query {
    pub(crate) async fn begin(
        core: &Arc<SessionCore>,
        prompt: String,
        options: QueryOptions,
        span: Span,
    ) -> Result<Self, Error> {
        core.trace.record_prompt(&span, &prompt);
        // In the same step, so that the query's first turn finds its span.
        let begin = |state: &mut State| {
            Some(state.begin_query(&prompt, &options)?.inspect(|_| core.trace.query_began(&span)))
        };
        let queue =
            core.state.update_when(begin).await.inspect_err(|error| refused(&span, error))?;
        let query = Self::new(core.clone(), queue.clone());
        let driver = Driver { core: core.clone(), queue, span: span.clone() };
        let _entered = span.enter();
        core.work_scope.fork("query", async move |_| {
            drive(&driver.core, &driver.queue).await;
            if options.closes_session {
                driver.core.scope.request_close();
            }
            drop(driver);
            Ok(())
        });
        Ok(query)
    }

    fn new(core: Arc<SessionCore>, queue: SharedQueue) -> Self {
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
        Self { events: events.boxed(), core, queue, outcome: None }
    }

    /// The next event, or `None` after the [`Event::Result`]. Cancel safe.
    pub async fn next(&mut self) -> Option<Event> {
        StreamExt::next(self).await
    }

    /// Discards the remaining events, and returns how the query ended.
    pub async fn outcome(mut self) -> Outcome {
        loop {
            match self.outcome.take() {
                Some(outcome) => return outcome,
                None => drop(self.next().await),
            }
        }
    }

    /// Stops the turn and the tasks, as dropping does, but the stream still ends with its
    /// [`Event::Result`].
    pub fn request_cancel(&self) {
        self.core.state.update(|state| state.cancel_query(&self.queue));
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
        self.queue.update(Queue::abandon);
        self.request_cancel();
    }
}

impl std::fmt::Debug for Query {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Query").field(&self.core.id).finish()
    }
}

/// Gives the result even if the query's fiber is closed first, however long the rest of the
/// session's close then takes.
struct Driver {
    core: Arc<SessionCore>,
    queue: SharedQueue,
    span: Span,
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.core.state.update(|state| {
            state.cancel_query(&self.queue);
            state.query_stopped(&self.queue);
        });
        self.core.trace.query_ended(&self.span, self.queue.update(Queue::take_outcome).as_deref());
    }
}

async fn drive(core: &SessionCore, queue: &SharedQueue) {
    let outlook = |state: &State| state.outlook(queue);
    while let seen @ Outlook::Open(deadline) = core.state.read(outlook) {
        tokio::select! {
            biased;
            () = core.state.until(|state| outlook(state) != seen) => {}
            () = expiry(deadline) => core.state.update(State::fire_timers),
        }
    }
    if core.state.read(outlook) == Outlook::Stopping {
        stop_work(core, queue).await;
    }
}

async fn stop_work(core: &SessionCore, queue: &SharedQueue) {
    let deadlines = &core.env.deadlines;
    let limit = deadlines.grace.saturating_add(deadlines.stop);
    let Some(ToStop { connection, jobs }) = core.state.read(|state| state.work_to_stop(queue))
    else {
        within(limit, core.state.until(|state| !state.is_in_turn())).await;
        return;
    };
    if let Some(connection) = &connection {
        connection.request_close();
    }
    for job in &jobs {
        job.request_stop(Stop::without_turn(deadlines.grace, "its query ended first"));
    }
    let stopped = async {
        core.state.until(|state| !state.is_connected()).await;
        for job in &jobs {
            // A store that fails has been reported already.
            let _ = job.end_stored().await;
        }
    };
    if within(limit, stopped).await.is_none() {
        core.state.update(|state| state.warn(format!("some work had not stopped after {limit:?}")));
    }
}
