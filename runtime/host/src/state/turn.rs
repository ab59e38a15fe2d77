//! The backend's runs, and the turns within them.

use std::sync::Arc;
use std::time::Duration;

use scopetree::Scope;

use super::inbox::Marks;
use super::query::ActiveQuery;
use super::{Signal, State};
use crate::base::{Error, ErrorCode, JobId};
use crate::data::{Event, Task, Terminal};
use crate::job::Control;

/// The model calls of one agent, where no limit was set.
const DEFAULT_MAX_TURNS: u32 = 500;

#[derive(Default)]
pub(super) struct Turn {
    /// The scope in which the backend runs.
    pub(super) connection: Option<Scope>,
    /// The inbox as it was when that run began.
    marks: Marks,
    pub(super) control: Option<Arc<dyn Control>>,
    pub(super) quiet_time: Option<Duration>,
    /// Tasks that the backend runs itself.
    pub(super) backend_tasks: Vec<Task>,
    pub(super) running: bool,
    /// The backend has said that it owes nothing, and has done nothing since.
    pub(super) backend_idle: bool,
    /// Model calls since the count last started.
    pub(super) model_calls: u32,
    /// Why the host has closed this run, if that was not on request.
    failure: Option<Error>,
    /// The error that the last turn ended with, which the run may then end with too.
    last_error: Option<String>,
}

impl State {
    pub(crate) fn is_in_turn(&self) -> bool {
        self.turn.running
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.turn.connection.is_some()
    }

    pub(crate) fn wants_turn(&self) -> bool {
        let stopping = self.closing || self.query.as_ref().is_some_and(ActiveQuery::is_stopping);
        let waits = self.paused || self.handover.winds_up;
        !stopping && !waits && self.overdue_writes.is_empty() && self.inbox.wants_turn()
    }

    pub(crate) fn expects_another_turn(&self) -> bool {
        self.wants_turn() || !self.task_ids().is_empty()
    }

    /// Opens the scope for a run of the backend under `parent`, if there is input for one.
    pub(crate) fn connect(&mut self, parent: &Scope) -> Option<Scope> {
        self.wants_turn().then(|| {
            self.turn.marks = self.inbox.marks();
            self.turn.connection.insert(parent.child("backend")).clone()
        })
    }

    /// The backend's run is over. Returns its control, to be dropped outside the lock.
    pub(crate) fn disconnect(
        &mut self,
        error: Option<Error>,
        stopped_by_host: bool,
    ) -> Option<Arc<dyn Control>> {
        let error = error.filter(|_| !stopped_by_host);
        let is_news = |error: &Error| self.turn.last_error != Some(error.to_string());
        if self.turn.running || error.as_ref().is_some_and(is_news) {
            self.turn.running = false;
            self.close_turn();
            let why = self.turn.failure.as_ref().or(error.as_ref());
            let text = why.map_or("the turn was cut off".into(), Error::to_string);
            let session = self.setup.session.clone();
            self.log.push(Event::TurnEnded { session, text, is_error: true });
        }
        let in_query = self.query.as_ref().is_some_and(|query| query.prompt_taken);
        if stopped_by_host {
            // An interrupt from before this query has closed the run that took its prompt.
            if in_query {
                self.interrupt_query();
            }
        } else if in_query || !self.inbox.has_prompt_since(self.turn.marks) {
            let waits_for_store = error.as_ref().is_some_and(|it| it.code() == ErrorCode::Store);
            // A run that is being cut off gets no input, through no fault of its own (rule 5).
            let had_its_chance = !waits_for_store && !self.is_halting();
            self.signal(Signal::Ended(error));
            // Or a backend that cannot start would be restarted for ever.
            if had_its_chance && !self.inbox.has_delivered_since(self.turn.marks) {
                self.inbox.defer_all();
            }
        }
        let control = self.turn.control.take();
        self.turn = Turn { model_calls: self.turn.model_calls, ..Turn::default() };
        self.tasks_changed();
        self.inbox.take_back_wakes();
        control
    }

    pub(crate) fn turn_started(&mut self) {
        self.turn.backend_idle = false;
        self.inbox.resumes_turn = false;
        if !std::mem::replace(&mut self.turn.running, true) {
            self.log.push(Event::TurnStarted { session: self.setup.session.clone() });
        }
        self.signal(Signal::TurnStarted);
    }

    pub(crate) fn turn_ended(&mut self, terminal: Terminal) {
        self.note_end_of_turn(&terminal);
        self.signal(Signal::Terminal(terminal));
    }

    pub(super) fn note_end_of_turn(&mut self, terminal: &Terminal) {
        self.close_turn();
        self.withdraw_unclaimed_approvals();
        self.turn.running = false;
        self.turn.last_error = terminal.is_error.then(|| terminal.text.clone());
        self.turn.backend_idle = false;
        self.log.push(Event::TurnEnded {
            session: self.setup.session.clone(),
            text: terminal.text.clone(),
            is_error: terminal.is_error,
        });
    }

    pub(crate) fn backend_went_idle(&mut self) {
        self.turn.backend_idle = true;
        self.confirm();
    }

    /// Counts one of this session's model calls, or refuses it and ends the query by `ending` (rule 4).
    /// `of_tree` is the answer of the sessions above it, if it is a subagent.
    pub(crate) fn count_model_call(
        &mut self,
        of_tree: Result<(), Error>,
        ending: fn(&mut Self, Error),
    ) -> Result<(), Error> {
        let limit = self.setup.max_turns.unwrap_or(DEFAULT_MAX_TURNS);
        let counted = of_tree
            .and_then(|()| self.count_call_of_tree())
            .and_then(|()| count(&mut self.turn.model_calls, limit));
        counted.inspect_err(|error| ending(self, error.clone()))
    }

    /// Holds a model call of this session's tree against its budget, and against its query if a
    /// limit was set.
    pub(crate) fn count_call_of_tree(&mut self) -> Result<(), Error> {
        self.check_budget()?;
        match (&mut self.query, self.setup.max_turns) {
            (Some(query), Some(limit)) => count(&mut query.model_calls, limit),
            _ => Ok(()),
        }
    }

    /// Ends the query, and a running turn, for a reason that the backend cannot see.
    pub(crate) fn fail_turn(&mut self, error: Error) {
        if let Some(connection) = self.turn.connection.as_ref().filter(|_| self.turn.running) {
            connection.request_close();
            self.turn.failure = Some(error.clone());
        }
        self.fail_query(error);
    }

    /// Ends the query but not its tasks, and closes a backend that has no finer control.
    /// Returns the run whose turn must end, if one is running.
    pub(crate) fn interrupt(&mut self) -> Option<(Scope, Option<Arc<dyn Control>>)> {
        self.interrupt_query();
        let connection = self.turn.connection.clone().filter(|_| self.turn.running)?;
        if self.turn.control.is_none() {
            connection.request_close();
        }
        Some((connection, self.turn.control.clone()))
    }

    /// Returns the control that this replaces, to be dropped outside the lock.
    pub(crate) fn set_control(&mut self, control: Arc<dyn Control>) -> Option<Arc<dyn Control>> {
        self.turn.control.replace(control)
    }

    pub(crate) fn set_quiet_time(&mut self, quiet_time: Option<Duration>) {
        self.turn.quiet_time = quiet_time;
    }

    pub(crate) fn set_backend_tasks(&mut self, tasks: Vec<Task>) {
        self.turn.backend_tasks = tasks;
        self.tasks_changed();
    }

    /// The way to stop `task`, if it is one of the backend's.
    pub(crate) fn control_of(&self, task: &JobId) -> Option<Arc<dyn Control>> {
        let known = self.turn.backend_tasks.iter().any(|live| live.id == *task);
        self.turn.control.clone().filter(|_| known)
    }
}

fn count(calls: &mut u32, limit: u32) -> Result<(), Error> {
    if *calls >= limit {
        let turns = if limit == 1 { "turn" } else { "turns" };
        return Err(Error::limit(turns, limit as usize, "the answer is not finished"));
    }
    *calls += 1;
    Ok(())
}
