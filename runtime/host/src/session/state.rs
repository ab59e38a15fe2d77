//! Everything about a session that changes, under one lock.
//!
//! 1. A job leaves `live` and enters the inbox in one step, after its end is stored. So a query
//!    always sees a live task or an owed turn until the agent has heard of the ending.
//! 2. Nothing here runs plugin code or waits. The order of locks is session, then job or queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use scopetree::Scope;

use super::events::EventLog;
use super::inbox::Inbox;
use crate::backend::Control;
use crate::base::JobId;
use crate::data::{Event, Task, Usage};
use crate::job::Job;
use crate::query::{ActiveQuery, Signal};

pub(crate) struct State {
    pub(crate) closing: bool,
    /// It closes because it was idle.
    pub(super) reaped: bool,
    /// No turn starts until the first prompt.
    pub(crate) paused: bool,
    pub(crate) inbox: Inbox,
    pub(crate) log: EventLog,
    pub(crate) query: Option<ActiveQuery>,
    pub(crate) usage: Usage,

    pub(crate) live: Vec<Job>,
    /// Ended, but perhaps with something left behind.
    pub(crate) lingering: Vec<Job>,
    pub(crate) recent: VecDeque<Job>,
    /// Calls from outside a turn.
    pub(crate) calls: usize,
    pub(crate) calls_made: u64,

    /// The scope in which the backend runs.
    pub(crate) connection: Option<Scope>,
    pub(crate) control: Option<Arc<dyn Control>>,
    pub(crate) quiet_time: Option<Duration>,
    /// Tasks that the backend runs itself.
    pub(crate) backend_tasks: Vec<Task>,
    pub(crate) in_turn: bool,
    /// The backend has said that it owes nothing, and has done nothing since.
    pub(crate) backend_idle: bool,
    /// Model calls since the last prompt.
    pub(crate) steps: u32,
}

impl State {
    pub(super) fn new(paused: bool, log: EventLog) -> Self {
        Self {
            closing: false,
            reaped: false,
            paused,
            inbox: Inbox::default(),
            log,
            query: None,
            usage: Usage::default(),
            live: Vec::new(),
            lingering: Vec::new(),
            recent: VecDeque::new(),
            calls: 0,
            calls_made: 0,
            connection: None,
            control: None,
            quiet_time: None,
            backend_tasks: Vec::new(),
            in_turn: false,
            backend_idle: false,
            steps: 0,
        }
    }

    /// Whether new turns and jobs are refused.
    pub(crate) fn is_halting(&self) -> bool {
        self.closing
            || self.query.as_ref().is_some_and(|query| query.stopping && !query.spare_tasks)
    }

    /// Whether a turn may take input. One that is being cut off would never answer it.
    pub(super) fn gives_input(&self) -> bool {
        !self.is_halting() && !self.connection.as_ref().is_some_and(Scope::is_closing)
    }

    pub(crate) fn wants_turn(&self) -> bool {
        let stopping = self.closing || self.query.as_ref().is_some_and(|query| query.stopping);
        !stopping && !self.paused && self.inbox.wants_turn()
    }

    pub(super) fn is_idle(&self, has_backend: bool) -> bool {
        let owes_turn =
            has_backend && !self.paused && (self.inbox.owes_turn() || self.inbox.wants_turn());
        let works = self.in_turn || self.calls > 0 || self.query.is_some();
        self.live.is_empty() && self.backend_tasks.is_empty() && !works && !owes_turn
    }

    /// Changes with anything that the session does, however briefly.
    pub(super) fn activity(&self) -> (u64, u64) {
        (self.calls_made, self.log.own_events)
    }

    /// Sends an event to the replay log and to the query.
    pub(crate) fn emit(&mut self, event: Event) {
        if self.query.is_some() {
            self.signal(Signal::Message(event.clone()));
        }
        self.log.push(event);
    }

    pub(crate) fn signal(&mut self, signal: Signal<Event>) {
        self.advance_query(Some(signal));
    }

    pub(crate) fn fire_timers(&mut self) {
        self.advance_query(None);
    }

    fn advance_query(&mut self, signal: Option<Signal<Event>>) {
        let Some(query) = &mut self.query else { return };
        if !query.prompt_taken && matches!(signal, Some(Signal::Terminal(_))) {
            return;
        }
        let made = query.feed(signal, self.quiet_time, || self.inbox.owes_turn());
        if query.stopping && !query.prompt_taken {
            self.inbox.withdraw_query_prompt();
        }
        if let Some(Event::Result(_)) = made {
            self.query = None;
        }
        self.log.extend(made);
    }

    /// Ends the query, but not its tasks.
    pub(crate) fn interrupt_query(&mut self) {
        if let Some(query) = self.query.as_mut().filter(|query| !query.stopping) {
            query.spare_tasks = true;
        }
        self.signal(Signal::Interrupted);
    }

    /// Tells the query whether a turn is owed, if the backend is waiting for one.
    pub(crate) fn confirm(&mut self) {
        if self.backend_idle {
            self.signal(if self.inbox.owes_turn() { Signal::Owed } else { Signal::Idle });
        }
    }

    pub(crate) fn tasks(&self) -> Vec<Task> {
        let own = self.live.iter().filter(|job| job.is_task());
        own.map(|job| Task::new(job.id().clone(), job.label()))
            .chain(self.backend_tasks.clone())
            .collect()
    }

    pub(crate) fn tasks_changed(&mut self) {
        if self.query.is_some() {
            let own = self.live.iter().filter(|job| job.is_task()).map(Job::id);
            let ids = own.chain(self.backend_tasks.iter().map(|task| &task.id));
            self.signal(Signal::Tasks(Some(ids.cloned().collect())));
        }
    }

    pub(crate) fn add_usage(&mut self, usage: Usage) {
        self.usage += usage;
        if let Some(query) = &mut self.query {
            query.usage += usage;
        }
    }

    pub(super) fn job(&self, id: &JobId) -> Option<Job> {
        let mut known =
            self.live.iter().chain(&self.lingering).chain(&self.recent).chain(self.inbox.jobs());
        known.find(|job| job.id() == id).cloned()
    }

    /// Returns the job that this pushes out, to be dropped outside the lock.
    pub(super) fn remember(&mut self, job: Job, limit: usize) -> Option<Job> {
        self.recent.push_back(job);
        (self.recent.len() > limit).then(|| self.recent.pop_front()).flatten()
    }
}
