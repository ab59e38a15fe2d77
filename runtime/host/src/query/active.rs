//! The hold rule joined to a clock and to the queue that the stream reads.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::hold::{Action, Hold, Signal, Timer};
use crate::base::{Monitor, SessionId, deadline_in};
use crate::data::{Ceiling, Event, Outcome, QueryOptions, Usage};

/// How long a backend that confirms may take to do so, before the ceiling starts.
const CONFIRMATION: Duration = Duration::from_secs(5);
const QUEUE_BYTES: usize = 1 << 20;
const TIMERS: [Timer; 3] = [Timer::Ceiling, Timer::DrainGrace, Timer::Quiet];

/// Events on their way to a query's consumer. It outlives the query's place in the session.
#[derive(Debug, Default)]
pub(crate) struct Queue {
    events: VecDeque<Event>,
    bytes: usize,
    /// Nobody reads any more.
    pub(crate) abandoned: bool,
    /// The terminal is in, so senders need not wait.
    finished: bool,
}

impl Queue {
    pub(crate) fn has_room(&self) -> bool {
        self.bytes < QUEUE_BYTES || self.abandoned || self.finished
    }

    pub(super) fn pop(&mut self) -> Option<Event> {
        self.events.pop_front().inspect(|event| self.bytes -= event.weight())
    }

    fn push(&mut self, event: Event) {
        self.finished |= matches!(event, Event::Result(_));
        if !self.abandoned {
            self.bytes += event.weight();
            self.events.push_back(event);
        }
    }
}

/// A session's running query. It lives under the session's lock, so the rule sees a job's end, its
/// notice and a turn's end in their true order.
#[derive(Debug)]
pub(crate) struct ActiveQuery {
    hold: Hold,
    options: QueryOptions,
    session: SessionId,
    pub(crate) queue: Arc<Monitor<Queue>>,
    /// Per timer: whether it runs, and until when.
    deadlines: [Option<Option<Instant>>; 3],
    /// Until its prompt is taken, turns belong to earlier prompts.
    pub(crate) prompt_taken: bool,
    pub(crate) stopping: bool,
    /// Set by an interrupt, which ends the query but not the background jobs.
    pub(crate) spare_tasks: bool,
    pub(crate) usage: Usage,
}

impl ActiveQuery {
    pub(crate) fn new(session: &SessionId, options: QueryOptions) -> Self {
        Self {
            hold: Hold::default(),
            options,
            session: session.clone(),
            queue: Arc::default(),
            deadlines: [None; 3],
            prompt_taken: false,
            stopping: false,
            spare_tasks: false,
            usage: Usage::default(),
        }
    }

    /// Feeds the rule, fires the timers that are due, and returns any event that the rule made.
    /// A quiet time confirms nothing while the inbox `owes_turn`.
    pub(crate) fn feed(
        &mut self,
        signal: Option<Signal<Event>>,
        quiet_time: Option<Duration>,
        owes_turn: impl Fn() -> bool,
    ) -> Option<Event> {
        let mut made = signal.and_then(|signal| self.apply(signal, quiet_time));
        while let Some(timer) = self.due_timer() {
            let signal = match (timer, quiet_time) {
                (Timer::Quiet | Timer::DrainGrace, _) if owes_turn() => Signal::Owed,
                (Timer::Quiet, Some(_)) => Signal::Idle,
                (Timer::Quiet, None) => Signal::Overdue,
                (timer, _) => Signal::Elapsed(timer),
            };
            self.deadlines[timer as usize] = Some(None);
            made = self.apply(signal, quiet_time).or(made);
        }
        made
    }

    fn apply(&mut self, signal: Signal<Event>, quiet_time: Option<Duration>) -> Option<Event> {
        let action = self.hold.step(signal);
        for timer in TIMERS {
            let delay = match (timer, self.options.ceiling) {
                (Timer::Ceiling, Ceiling::After(delay)) => Some(delay),
                (Timer::Ceiling, Ceiling::Unlimited) => None,
                (Timer::DrainGrace, _) => self.options.drain_grace,
                (Timer::Quiet, _) => Some(quiet_time.unwrap_or(CONFIRMATION)),
            };
            let running = &mut self.deadlines[timer as usize];
            *running = self
                .hold
                .wants(timer)
                .then(|| running.unwrap_or_else(|| delay.and_then(deadline_in)));
        }
        let event = match action? {
            Action::Pass(event) => {
                self.queue.update(|queue| queue.push(event));
                return None;
            }
            Action::Stop => {
                self.stopping = true;
                return None;
            }
            Action::Held(jobs) => Event::Held { jobs },
            Action::Finish(verdict) => Event::Result(Box::new(Outcome {
                session: self.session.clone(),
                text: verdict.terminal.text,
                is_error: verdict.terminal.is_error,
                released: verdict.released,
                abandoned: verdict.abandoned,
                usage: self.usage,
                error: verdict.error,
            })),
        };
        self.queue.update(|queue| queue.push(event.clone()));
        Some(event)
    }

    fn due_timer(&self) -> Option<Timer> {
        let now = self.next_deadline().map(|_| Instant::now())?;
        TIMERS
            .into_iter()
            .find(|timer| self.deadline(*timer).is_some_and(|deadline| deadline <= now))
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        TIMERS.into_iter().filter_map(|timer| self.deadline(timer)).min()
    }

    pub(crate) fn deadline(&self, timer: Timer) -> Option<Instant> {
        self.deadlines[timer as usize].flatten()
    }

    pub(crate) fn is_holding(&self) -> bool {
        self.hold.wants(Timer::Ceiling)
    }
}
