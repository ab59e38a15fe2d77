//! Floor 6: everything about a session that changes, under one lock.
//!
//! The fields are private to this folder, and each transition is one named method. Nothing here
//! waits, uses the store or runs outside code: a transition returns what must be stopped or
//! dropped, and its caller does that after the lock is released.
//!
//! The order of locks is a session, then its subagents' sessions, then a job or a query's queue.

mod approvals;
mod event_log;
mod handover;
mod hold;
mod inbox;
mod input;
mod jobs;
mod messages;
mod query;
mod queue;
mod saving;
mod screening;
mod spending;
mod storing;
mod timed_hold;
mod tree;
mod turn;
mod updates;
mod wakes;

use std::sync::Arc;

use scopetree::Scope;

use self::approvals::Approvals;
pub use self::event_log::Cursor;
use self::event_log::EventLog;
use self::handover::Handover;
use self::hold::Signal;
use self::inbox::Inbox;
pub(crate) use self::input::Input;
use self::jobs::Jobs;
use self::query::ActiveQuery;
pub(crate) use self::query::Outlook;
pub(crate) use self::queue::{Queue, SharedQueue};
use self::saving::Saved;
pub(crate) use self::screening::{Screening, Unscreened};
use self::spending::Spending;
use self::tree::Subagent;
use self::turn::Turn;
pub(crate) use self::updates::UpdateBatch;
use crate::base::{Error, Limits, SessionId, Suspension};
use crate::data::Budget;
use crate::job::{Control, Job};
use crate::store::own_values::Profile;

pub(crate) struct State {
    setup: Setup,
    closing: bool,
    /// It closes because it was idle.
    reaped: bool,
    /// No turn starts until the first prompt.
    paused: bool,
    turn: Turn,
    jobs: Jobs,
    inbox: Inbox,
    log: EventLog,
    query: Option<ActiveQuery>,
    profile: Profile,
    spending: Spending,
    handover: Handover,
    /// `None` while the session saves no values: it is not loaded, or its store keeps none.
    saved: Option<Saved>,
    subagents: Vec<Subagent>,
    approvals: Approvals,
    /// Why each write to the conversation that is past the store deadline is not stored yet.
    overdue_writes: Vec<Error>,
    /// Tool calls from outside a turn: those in flight, and all that were ever made.
    outside_calls: usize,
    outside_calls_made: u64,
}

/// What the transitions need to know of their session. It never changes.
pub(crate) struct Setup {
    pub(crate) session: SessionId,
    pub(crate) scope: Scope,
    pub(crate) limits: Limits,
    pub(crate) has_backend: bool,
    pub(crate) max_turns: Option<u32>,
    pub(crate) budget_of_agent: Budget,
    pub(crate) suspension: Suspension,
}

/// What a transition has cut off, for its caller to stop.
#[derive(Default)]
pub(crate) struct ToStop {
    pub(crate) connection: Option<Scope>,
    pub(crate) jobs: Vec<Job>,
}

/// Changes with anything that the session does, however briefly.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Activity(u64, u64);

impl State {
    pub(crate) fn new(setup: Setup, profile: Profile, paused: bool, now_ms: u64) -> Self {
        Self {
            log: EventLog::new(now_ms, setup.limits.replay_events),
            setup,
            closing: false,
            reaped: false,
            paused,
            turn: Turn::default(),
            jobs: Jobs::default(),
            inbox: Inbox::default(),
            query: None,
            profile,
            spending: Spending::default(),
            handover: Handover::default(),
            saved: None,
            subagents: Vec::new(),
            approvals: Approvals::default(),
            overdue_writes: Vec::new(),
            outside_calls: 0,
            outside_calls_made: 0,
        }
    }

    pub(crate) fn outside_call_started(&mut self) {
        self.outside_calls += 1;
        self.outside_calls_made += 1;
    }

    pub(crate) fn outside_call_ended(&mut self) {
        self.outside_calls -= 1;
    }

    /// If the session is idle, what it has done so far.
    pub(crate) fn idle_after(&self) -> Option<Activity> {
        let has_input = self.inbox.owes_turn() || self.inbox.wants_turn();
        let owes_turn = self.setup.has_backend && !self.paused && has_input;
        let works = self.turn.running || self.outside_calls > 0 || self.query.is_some();
        let has_jobs = !self.jobs.live.is_empty() || !self.turn.backend_tasks.is_empty();
        let activity = Activity(self.outside_calls_made, self.log.own_events());
        (!has_jobs && !works && !owes_turn).then_some(activity)
    }

    /// Starts to close if nothing has happened since `seen`, and says whether it is closing.
    /// So a prompt or a job is either seen here or refused.
    pub(crate) fn reap(&mut self, seen: Activity) -> bool {
        if !self.closing && self.idle_after() == Some(seen) {
            self.reaped = true;
            self.closing = true;
        }
        self.closing
    }

    pub(crate) fn was_reaped(&self) -> bool {
        self.reaped
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.closing || self.setup.scope.is_closing()
    }

    /// From here on, prompts and jobs are refused.
    pub(crate) fn begin_close(&mut self) -> ToStop {
        self.closing = true;
        self.signal(Signal::Interrupted);
        ToStop { connection: self.turn.connection.clone(), jobs: self.jobs.live.clone() }
    }

    /// Ends the query and the event log. Returns what may hold the session, which would
    /// otherwise never be freed.
    pub(crate) fn finish_close(&mut self) -> (Vec<Job>, Option<Arc<dyn Control>>) {
        // A query that began during the close may not have its result yet.
        self.signal(Signal::Stopped);
        self.log.end();
        let mut jobs = self.inbox.take_jobs();
        jobs.extend(self.jobs.recent.drain(..));
        (jobs, self.turn.control.take())
    }

    fn refuse_if_closing(&self) -> Result<(), Error> {
        if self.is_closing() {
            return Err(Error::closed(format_args!("session {}", self.setup.session)));
        }
        Ok(())
    }

    /// Whether new turns and jobs are refused.
    fn is_halting(&self) -> bool {
        self.closing || self.query.as_ref().is_some_and(ActiveQuery::stops_tasks)
    }
}
