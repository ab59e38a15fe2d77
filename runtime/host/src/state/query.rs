//! A session's running query: what the hold is told, and what becomes of its decisions.
//!
//! It lives under the session's lock, so the hold sees a job's end, its notice and a turn's end in
//! their true order (invariants 7 and 9).

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::hold::{Action, Signal, Timer, Verdict};
use super::jobs::not_followed;
use super::timed_hold::TimedHold;
use super::tree::{Aftermath, Fate};
use super::{SharedQueue, State, ToStop};
use crate::base::{Error, ErrorCode, millis};
use crate::data::{
    AnswerFormat, Ceiling, Event, HoldInfo, JobKind, Outcome, QueryOptions, Released, Usage,
};

pub(super) struct ActiveQuery {
    hold: TimedHold,
    queue: SharedQueue,
    /// Until its prompt is taken, turns belong to earlier prompts.
    pub(super) prompt_taken: bool,
    /// Set once its end is decided.
    aftermath: Option<Aftermath>,
    /// Set by an interrupt, which ends the query but not the background jobs.
    spares_tasks: bool,
    closes_session: bool,
    pub(super) ends_on_store_failure: bool,
    /// Those of the session and of all its subagents (rule 4).
    pub(super) model_calls: u32,
    pub(super) usage: Usage,
    format: Option<AnswerFormat>,
}

impl ActiveQuery {
    pub(super) fn is_stopping(&self) -> bool {
        self.aftermath.is_some()
    }

    pub(super) fn stops_tasks(&self) -> bool {
        self.is_stopping() && !self.spares_tasks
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
            return (!earlier.is_stopping()).then(|| Err(Error::new(ErrorCode::Busy, message)));
        }
        if let Some(error) = self.overdue_write().filter(|_| !self.closing) {
            return Some(Err(error));
        }
        if let Err(error) = self.admit_prompt(prompt.to_owned(), options.images.clone(), true) {
            return Some(Err(error));
        }
        self.turn.model_calls = 0;
        let queue = SharedQueue::default();
        self.query = Some(ActiveQuery {
            hold: TimedHold::new(options),
            queue: queue.clone(),
            prompt_taken: false,
            aftermath: None,
            spares_tasks: false,
            closes_session: options.closes_session,
            ends_on_store_failure: options.ends_on_store_failure,
            model_calls: 0,
            usage: Usage::default(),
            format: options.format.clone(),
        });
        self.emit(Event::Started { session: self.setup.session.clone() });
        for warning in self.jobs.unfollowed.iter().map(not_followed).collect::<Vec<_>>() {
            self.warn(warning);
        }
        self.tasks_changed();
        Some(Ok(queue))
    }

    /// The running query's queue.
    pub(crate) fn queue(&self) -> Option<&SharedQueue> {
        self.query.as_ref().map(|query| &query.queue)
    }

    /// The running query's ceiling, or else the default.
    pub(crate) fn ceiling(&self) -> Ceiling {
        self.query.as_ref().map(|query| query.hold.ceiling).unwrap_or_default()
    }

    pub(crate) fn answer_format(&self) -> Option<AnswerFormat> {
        self.query.as_ref()?.format.clone()
    }

    pub(crate) fn is_holding(&self) -> bool {
        self.query.as_ref().is_some_and(|query| query.hold.is_holding())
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
            Some(query) if query.is_stopping() => Outlook::Stopping,
            Some(query) => Outlook::Open(query.hold.next_deadline()),
        }
    }

    /// Ends the query with its turn and its tasks.
    pub(crate) fn cancel_query(&mut self, queue: &SharedQueue) {
        if self.query_of(queue).is_some() {
            self.signal(Signal::Interrupted);
        }
    }

    /// Ends the query as `ended`, with `error` in place of any answer (rule 1).
    pub(crate) fn fail_query(&mut self, error: Error) {
        self.signal(Signal::Failed(error));
    }

    /// Ends the query as `ended`, with `error` beside the answer that is held.
    pub(crate) fn end_query(&mut self, error: Error) {
        self.signal(Signal::Ended(Some(error)));
    }

    /// Ends the hold as if its ceiling had run out.
    pub(crate) fn end_hold(&mut self) {
        self.signal(Signal::Elapsed(Timer::Ceiling));
    }

    /// Ends the query, but not its tasks.
    pub(super) fn interrupt_query(&mut self) {
        if let Some(query) = self.query.as_mut().filter(|query| !query.is_stopping()) {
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
            self.signal(match timer {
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
            Some(Action::Stop) => self.decide_end(),
            Some(Action::Finish(verdict)) => self.finish_query(verdict),
        }
        // No timer could fire before the next turn starts.
        if self.is_holding() && self.ceiling() == Ceiling::After(Duration::ZERO) {
            self.end_hold();
        }
    }

    /// Notes what the query's end cuts off, before any of it is stopped.
    fn decide_end(&mut self) {
        let Some(query) = self.query.as_ref().filter(|query| !query.is_stopping()) else { return };
        // In the same step, so that a prompt is either answered or refused (rule 5).
        self.closing |= query.closes_session;
        let fate = Fate { held_query: true, tasks_stop: !query.spares_tasks, closes: self.closing };
        let mut aftermath = Aftermath::default();
        self.survey(fate, &mut aftermath);
        aftermath.drop_repeats();
        if let Some(query) = &mut self.query {
            query.aftermath = Some(aftermath);
        }
        self.inbox.withdraw_query_prompt();
    }

    fn finish_query(&mut self, mut verdict: Verdict) {
        self.decide_end();
        let Some(query) = self.query.take() else { return };
        let unknown = self.jobs.unfollowed.iter().find(|job| job.status.kind == JobKind::Task);
        if let Some(job) = unknown.filter(|_| verdict.released == Released::Settled) {
            // Waiting would not help, but the answer is not final either (rule 1).
            verdict.released = Released::Ended;
            verdict.error = Some(Error::new(ErrorCode::Unsupported, not_followed(job)));
        }
        let lacks_value = query.format.is_some() && verdict.terminal.value.is_none();
        if lacks_value && verdict.released == Released::Settled && !verdict.terminal.is_error {
            verdict.released = Released::Ended;
            verdict.error = Some(Error::invalid("the answer does not fit the schema"));
        }
        let aftermath = query.aftermath.unwrap_or_default();
        let event = Event::Result(Box::new(Outcome {
            session: self.setup.session.clone(),
            text: verdict.terminal.text,
            value: verdict.terminal.value,
            is_error: verdict.terminal.is_error,
            released: verdict.released,
            abandoned: aftermath.abandoned,
            stopped: aftermath.stopped,
            left_running: aftermath.left_running,
            unapproved: aftermath.unapproved,
            usage: query.usage,
            code: verdict.error.as_ref().map(Error::code),
            error: verdict.error.as_ref().map(Error::to_string),
        }));
        query.queue.update(|queue| queue.push(event.clone()));
        self.log.push(event);
    }

    fn query_of(&self, queue: &SharedQueue) -> Option<&ActiveQuery> {
        self.query.as_ref().filter(|query| Arc::ptr_eq(&query.queue, queue))
    }
}
