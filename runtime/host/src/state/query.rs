//! A session's running query: what the hold is told, and what becomes of its decisions.
//!
//! It lives under the session's lock, so the hold sees a job's end, its notice and a turn's end in
//! their true order (invariants 7 and 9).

use std::sync::Arc;

use tokio::time::Instant;

use super::hold::{Action, Signal, Timer, Verdict};
use super::timed_hold::TimedHold;
use super::{SharedQueue, State, ToStop};
use crate::base::{Error, ErrorCode, millis};
use crate::data::{Event, HoldInfo, Outcome, QueryOptions, Usage};

pub(super) struct ActiveQuery {
    hold: TimedHold,
    queue: SharedQueue,
    /// Until its prompt is taken, turns belong to earlier prompts.
    pub(super) prompt_taken: bool,
    pub(super) stopping: bool,
    /// Set by an interrupt, which ends the query but not the background jobs.
    spares_tasks: bool,
    pub(super) usage: Usage,
}

impl ActiveQuery {
    pub(super) fn stops_tasks(&self) -> bool {
        self.stopping && !self.spares_tasks
    }
}

/// What a query needs from its fiber.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Outlook {
    /// A call of `fire_timers` at this time.
    Open(Option<Instant>),
    /// Its work stopped, and then a call of `query_stopped`.
    Stopping,
    Finished,
}

impl State {
    /// Queues the prompt and starts the hold. `None` while an earlier query is still stopping.
    pub(crate) fn begin_query(
        &mut self,
        prompt: &str,
        options: &QueryOptions,
    ) -> Option<Result<SharedQueue, Error>> {
        if let Some(earlier) = self.query.as_ref().filter(|_| !self.closing) {
            let message = format!("session {} is busy with a query", self.setup.session);
            return (!earlier.stopping).then(|| Err(Error::new(ErrorCode::Busy, message)));
        }
        if let Err(error) = self.admit_prompt(prompt.to_owned(), true) {
            return Some(Err(error));
        }
        let queue = SharedQueue::default();
        self.query = Some(ActiveQuery {
            hold: TimedHold::new(options),
            queue: queue.clone(),
            prompt_taken: false,
            stopping: false,
            spares_tasks: false,
            usage: Usage::default(),
        });
        self.emit(Event::Started { session: self.setup.session.clone() });
        self.tasks_changed();
        Some(Ok(queue))
    }

    /// The running query's queue.
    pub(crate) fn queue(&self) -> Option<&SharedQueue> {
        self.query.as_ref().map(|query| &query.queue)
    }

    pub(crate) fn hold_info(&self) -> Option<HoldInfo> {
        let hold = &self.query.as_ref().filter(|query| query.hold.is_holding())?.hold;
        let left = |at: Instant| millis(at.saturating_duration_since(Instant::now()));
        let ceiling_left_ms = hold.deadline(Timer::Ceiling).map(left);
        Some(HoldInfo { tasks: self.tasks(), ceiling_left_ms })
    }

    pub(crate) fn outlook(&self, queue: &SharedQueue) -> Outlook {
        match self.query_of(queue) {
            None => Outlook::Finished,
            Some(query) if query.stopping => Outlook::Stopping,
            Some(query) => Outlook::Open(query.hold.next_deadline()),
        }
    }

    /// Ends the query with its turn and its tasks.
    pub(crate) fn cancel_query(&mut self, queue: &SharedQueue) {
        if self.query_of(queue).is_some() {
            self.signal(Signal::Interrupted);
        }
    }

    /// Ends the query, but not its tasks.
    pub(super) fn interrupt_query(&mut self) {
        if let Some(query) = self.query.as_mut().filter(|query| !query.stopping) {
            query.spares_tasks = true;
        }
        self.signal(Signal::Interrupted);
    }

    /// What a stopping query must stop, unless it spares its tasks. Nothing can be added to that,
    /// since the session starts no turn or job meanwhile.
    pub(crate) fn work_to_stop(&self, queue: &SharedQueue) -> Option<ToStop> {
        self.query_of(queue).filter(|query| query.stops_tasks())?;
        let tasks = self.jobs.live.iter().filter(|job| job.is_task() && !job.is_detached());
        Some(ToStop { connection: self.turn.connection.clone(), jobs: tasks.cloned().collect() })
    }

    /// Gives the result of a stopping query.
    pub(crate) fn query_stopped(&mut self, queue: &SharedQueue) {
        let Some(query) = self.query_of(queue) else { return };
        if query.stops_tasks() {
            // Prompts and wakes are not this query's work, and still get their turn.
            self.inbox.defer_notices();
        }
        self.signal(Signal::Stopped);
    }

    /// Tells the hold of each timer that has run out.
    pub(crate) fn fire_timers(&mut self) {
        while let Some(timer) = self.query.as_mut().and_then(|query| query.hold.take_due_timer()) {
            self.step_hold(match timer {
                // A quiet backend confirms nothing while there is input that it has yet to take.
                Timer::Quiet | Timer::DrainGrace if self.inbox.owes_turn() => Signal::Owed,
                Timer::Quiet if self.turn.quiet_time.is_some() => Signal::Idle,
                Timer::Quiet => Signal::Overdue,
                timer => Signal::Elapsed(timer),
            });
        }
    }

    /// Tells the hold whether a turn is owed, if the backend is waiting for one.
    pub(super) fn confirm(&mut self) {
        if self.turn.backend_idle {
            self.signal(if self.inbox.owes_turn() { Signal::Owed } else { Signal::Idle });
        }
    }

    pub(super) fn tasks_changed(&mut self) {
        if self.query.is_some() {
            self.signal(Signal::Tasks(Some(self.task_ids())));
        }
    }

    pub(super) fn signal(&mut self, signal: Signal<Event>) {
        self.step_hold(signal);
        self.fire_timers();
    }

    fn step_hold(&mut self, signal: Signal<Event>) {
        let Some(query) = &mut self.query else { return };
        if !query.prompt_taken && matches!(signal, Signal::Terminal(_)) {
            return;
        }
        match query.hold.step(signal, self.turn.quiet_time) {
            None => {}
            Some(Action::Pass(event)) => query.queue.update(|queue| queue.push(event)),
            Some(Action::Held(jobs)) => {
                let event = Event::Held { jobs };
                query.queue.update(|queue| queue.push(event.clone()));
                self.log.push(event);
            }
            Some(Action::Stop) => {
                query.stopping = true;
                self.inbox.withdraw_query_prompt();
            }
            Some(Action::Finish(verdict)) => self.finish_query(verdict),
        }
    }

    fn finish_query(&mut self, verdict: Verdict) {
        let Some(query) = self.query.take() else { return };
        let event = Event::Result(Box::new(Outcome {
            session: self.setup.session.clone(),
            text: verdict.terminal.text,
            is_error: verdict.terminal.is_error,
            released: verdict.released,
            abandoned: verdict.abandoned,
            usage: query.usage,
            error: verdict.error,
        }));
        query.queue.update(|queue| queue.push(event.clone()));
        self.log.push(event);
    }

    fn query_of(&self, queue: &SharedQueue) -> Option<&ActiveQuery> {
        self.query.as_ref().filter(|query| Arc::ptr_eq(&query.queue, queue))
    }
}
