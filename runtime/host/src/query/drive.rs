//! Starting a query, and the fiber that keeps its time and stops its work.

use std::sync::Arc;

use tokio::time::Instant;

use super::{ActiveQuery, Query, Queue, Signal, Timer};
use crate::base::{Error, ErrorCode, Monitor, millis, sleep_until};
use crate::data::{Event, HoldInfo, QueryOptions};
use crate::job::Stop;
use crate::session::{Session, State};

type QueryId = Arc<Monitor<Queue>>;

impl Session {
    /// Asks one question, and holds the answer until no task is live and no turn is owed.
    ///
    /// An empty prompt carries on with whatever a resumed session still owes. While another query
    /// runs this is refused as [`Busy`](ErrorCode::Busy).
    pub async fn query(&self, prompt: impl Into<String>) -> Result<Query, Error> {
        self.query_with(prompt, QueryOptions::new()).await
    }

    /// [`query`](Self::query) with a ceiling or a drain grace of your own.
    pub async fn query_with(
        &self,
        prompt: impl Into<String>,
        options: QueryOptions,
    ) -> Result<Query, Error> {
        let prompt = prompt.into();
        let begin = |state: &mut State| match &state.query {
            Some(earlier) if earlier.stopping && !state.closing => None,
            Some(_) if !state.closing => Some(Err(Error::new(
                ErrorCode::Busy,
                format!("session {} is busy with a query", self.id()),
            ))),
            _ => Some(self.admit_prompt(state, prompt.clone(), true).map(|()| {
                let query = state.query.insert(ActiveQuery::new(self.id(), options.clone()));
                let queue = query.queue.clone();
                state.emit(Event::Started { session: self.id().clone() });
                state.tasks_changed();
                queue
            })),
        };
        let queue = self.state().update_when(begin).await?;
        let (session, id) = (self.clone(), queue.clone());
        self.work_scope().fork("query", async move |_| {
            session.drive_query(&id).await;
            Ok(())
        });
        Ok(Query::new(self.clone(), queue))
    }

    /// What holds the running query's answer, if one is held.
    pub fn hold(&self) -> Option<HoldInfo> {
        self.state().read(|state| {
            let query = state.query.as_ref().filter(|query| query.is_holding())?;
            let left = query
                .deadline(Timer::Ceiling)
                .map(|at| millis(at.saturating_duration_since(Instant::now())));
            Some(HoldInfo { tasks: state.tasks(), ceiling_left_ms: left })
        })
    }

    pub(super) fn cancel_query(&self, id: &QueryId) {
        self.state().update(|state| {
            if current(state, id).is_some() {
                state.signal(Signal::Interrupted);
            }
        });
    }

    async fn drive_query(&self, id: &QueryId) {
        let outlook =
            |state: &State| current(state, id).map(|query| (query.stopping, query.next_deadline()));
        loop {
            let seen = self.state().read(outlook);
            match seen {
                None => return,
                Some((true, _)) => break,
                Some((false, deadline)) => tokio::select! {
                    () = self.state().until(|state| outlook(state) != seen) => {}
                    () = sleep_until(deadline) => self.state().update(State::fire_timers),
                },
            }
        }
        self.stop_query_work(id).await;
        self.state().update(|state| {
            if current(state, id).is_some() {
                state.signal(Signal::Stopped);
            }
        });
    }

    async fn stop_query_work(&self, id: &QueryId) {
        let deadlines = &self.host().deadlines;
        let limit = deadlines.grace.saturating_add(deadlines.stop);
        if self.state().read(|state| current(state, id).is_none_or(|query| query.spare_tasks)) {
            let _ = tokio::time::timeout(limit, self.state().until(|state| !state.in_turn)).await;
            return;
        }
        // The rule is stopping, so the session starts no new turn or job (`State::is_halting`).
        let (connection, tasks) = self.state().read(|state| {
            let tasks = state.live.iter().filter(|job| job.is_task() && !job.is_detached());
            (state.connection.clone(), tasks.cloned().collect::<Vec<_>>())
        });
        if let Some(connection) = &connection {
            connection.request_close();
        }
        for task in &tasks {
            task.request_stop(Stop::quiet(deadlines.grace, "its query ended first"));
        }
        let stopped = async {
            self.state().until(|state| state.connection.is_none()).await;
            for task in &tasks {
                task.ended().await;
            }
        };
        if tokio::time::timeout(limit, stopped).await.is_err() {
            self.announce(Event::warning(
                self.id(),
                format!("some work had not stopped after {limit:?}"),
            ));
        }
        // Prompts and wakes are not this query's work, and still get their turn.
        self.state().update(|state| state.inbox.hush_notices());
    }
}

fn current<'a>(state: &'a State, id: &QueryId) -> Option<&'a ActiveQuery> {
    state.query.as_ref().filter(|query| Arc::ptr_eq(&query.queue, id))
}
