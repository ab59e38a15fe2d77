//! The hold's state machine with its timers. The query's fiber only says when one has run out.

use std::time::Duration;

use tokio::time::Instant;

use super::hold::{Action, Hold, Signal, Timer};
use crate::base::deadline_in;
use crate::data::{Ceiling, Event, QueryOptions};

/// How long a backend that confirms may take to do so, before the ceiling starts.
const CONFIRMATION: Duration = Duration::from_secs(5);
const TIMERS: [Timer; 3] = [Timer::Ceiling, Timer::DrainGrace, Timer::Quiet];

pub(super) struct TimedHold {
    hold: Hold,
    pub(super) ceiling: Ceiling,
    drain_grace: Option<Duration>,
    /// Per timer: whether it runs, and until when.
    deadlines: [Option<Option<Instant>>; 3],
}

impl TimedHold {
    pub(super) fn new(options: &QueryOptions) -> Self {
        Self {
            hold: Hold::default(),
            ceiling: options.ceiling,
            drain_grace: options.drain_grace,
            deadlines: [None; 3],
        }
    }

    /// Takes one step, and starts or forgets the timers accordingly.
    pub(super) fn step(
        &mut self,
        signal: Signal<Event>,
        quiet_time: Option<Duration>,
    ) -> Option<Action<Event>> {
        let action = self.hold.step(signal);
        for timer in TIMERS {
            let delay = match (timer, self.ceiling) {
                (Timer::Ceiling, Ceiling::After(delay)) => Some(delay),
                (Timer::Ceiling, Ceiling::Unlimited) => None,
                (Timer::DrainGrace, _) => self.drain_grace,
                (Timer::Quiet, _) => Some(quiet_time.unwrap_or(CONFIRMATION)),
            };
            let running = &mut self.deadlines[timer as usize];
            let deadline = || running.unwrap_or_else(|| delay.and_then(deadline_in));
            *running = self.hold.wants(timer).then(deadline);
        }
        action
    }

    /// A timer that has run out. It does not fire again.
    pub(super) fn take_due_timer(&mut self) -> Option<Timer> {
        let now = self.next_deadline().map(|_| Instant::now())?;
        let is_due = |timer: &Timer| self.deadline(*timer).is_some_and(|deadline| deadline <= now);
        let timer = TIMERS.into_iter().find(is_due)?;
        self.deadlines[timer as usize] = Some(None);
        Some(timer)
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        TIMERS.into_iter().filter_map(|timer| self.deadline(timer)).min()
    }

    pub(super) fn deadline(&self, timer: Timer) -> Option<Instant> {
        self.deadlines[timer as usize].flatten()
    }

    pub(super) fn is_holding(&self) -> bool {
        self.hold.wants(Timer::Ceiling)
    }
}
