//! The hold rule: a state machine with no clock and no I/O, shared by all backends.
//!
//! 1. A terminal is released as settled only while it is fresh, and only on `Idle`.
//! 2. Freshness is only ever given by the arrival of a terminal; everything else can only take it.
//! 3. The ceiling, once wanted, stays wanted until the hold ends.
//! 4. `Finish` comes exactly once, and nothing comes after it.

use crate::base::{Error, JobId};
use crate::data::{Released, Terminal};

#[derive(Debug, Clone)]
pub(super) enum Signal<M> {
    Message(M),
    TurnStarted,
    /// The live tasks. `None` is a missing or malformed snapshot.
    Tasks(Option<Vec<JobId>>),
    Terminal(Terminal),
    /// The backend owes no turn.
    Idle,
    /// The backend owes a turn.
    Owed,
    /// The backend has said neither for too long. It still may, but now the ceiling runs.
    Overdue,
    Elapsed(Timer),
    /// The backend has ended, with this error if it failed.
    Ended(Option<Error>),
    /// A limit was reached or the store failed, so no answer so far can stand (rule 1).
    Failed(Error),
    Interrupted,
    /// What `Action::Stop` asked for is done.
    Stopped,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Timer {
    Ceiling,
    DrainGrace,
    /// Runs while a fresh terminal lacks its confirmation. The driver answers `Idle` for a backend
    /// that never confirms, and `Overdue` for one that should have.
    Quiet,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Action<M> {
    Pass(M),
    Held(Vec<JobId>),
    /// Refuse new work, stop what runs, and then signal `Stopped`.
    Stop,
    Finish(Verdict),
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Verdict {
    pub(super) terminal: Terminal,
    pub(super) released: Released,
    pub(super) error: Option<Error>,
}

#[derive(Debug, Default)]
pub(super) struct Hold {
    phase: Phase,
    live: Vec<JobId>,
    held: Option<Terminal>,
    fresh: bool,
    in_turn: bool,
    under_ceiling: bool,
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Open,
    Stopping(Verdict),
    Finished,
}

impl Hold {
    /// Whether `timer` should be running now. One that stops being wanted is forgotten.
    pub(super) fn wants(&self, timer: Timer) -> bool {
        matches!(self.phase, Phase::Open)
            && match timer {
                Timer::Ceiling => self.under_ceiling,
                Timer::DrainGrace => {
                    self.held.is_some() && !self.fresh && !self.in_turn && self.live.is_empty()
                }
                Timer::Quiet => self.fresh,
            }
    }

    pub(super) fn step<M>(&mut self, signal: Signal<M>) -> Option<Action<M>> {
        match (&self.phase, signal) {
            (Phase::Finished, _) => None,
            (_, Signal::Message(message)) => Some(Action::Pass(message)),
            (Phase::Stopping(verdict), Signal::Stopped) => Some(self.finish(verdict.clone())),
            (Phase::Stopping(_), _) => None,
            (Phase::Open, signal) => self.step_open(signal),
        }
    }

    fn step_open<M>(&mut self, signal: Signal<M>) -> Option<Action<M>> {
        match signal {
            Signal::TurnStarted => {
                self.in_turn = true;
                self.revoke();
            }
            Signal::Owed => self.revoke(),
            Signal::Overdue => self.under_ceiling |= self.held.is_some(),
            Signal::Tasks(Some(live)) => {
                self.live = live;
                if !self.live.is_empty() {
                    self.revoke();
                }
            }
            Signal::Terminal(terminal) => return self.hold(terminal),
            Signal::Idle if self.fresh => {
                return Some(self.finish(self.verdict(Released::Settled, None)));
            }
            Signal::Elapsed(timer @ Timer::Ceiling) if self.wants(timer) => {
                return self.stop(Released::Ceiling, None);
            }
            Signal::Elapsed(timer @ Timer::DrainGrace) if self.wants(timer) => {
                return self.stop(Released::DrainGrace, None);
            }
            Signal::Ended(error) => return self.stop(Released::Ended, error),
            Signal::Failed(error) => {
                self.held = None;
                return self.stop(Released::Ended, Some(error));
            }
            Signal::Interrupted => return self.stop(Released::Interrupted, None),
            Signal::Tasks(None)
            | Signal::Idle
            | Signal::Elapsed(_)
            | Signal::Stopped
            | Signal::Message(_) => {}
        }
        None
    }

    fn hold<M>(&mut self, terminal: Terminal) -> Option<Action<M>> {
        self.in_turn = false;
        if terminal.blank && self.held.as_ref().is_some_and(|held| !held.blank) {
            return None;
        }
        self.held = Some(terminal);
        self.fresh = self.live.is_empty();
        self.under_ceiling |= !self.fresh;
        (!self.fresh).then(|| Action::Held(self.live.clone()))
    }

    fn revoke(&mut self) {
        self.fresh = false;
        self.under_ceiling |= self.held.is_some();
    }

    fn stop<M>(&mut self, released: Released, error: Option<Error>) -> Option<Action<M>> {
        self.phase = Phase::Stopping(self.verdict(released, error));
        Some(Action::Stop)
    }

    fn finish<M>(&mut self, verdict: Verdict) -> Action<M> {
        self.phase = Phase::Finished;
        Action::Finish(verdict)
    }

    fn verdict(&self, released: Released, error: Option<Error>) -> Verdict {
        let no_answer = || match (released, &error) {
            (_, Some(error)) => Terminal::error(error.to_string()),
            (Released::Interrupted, _) => Terminal::error("interrupted before there was an answer"),
            _ => Terminal::error("the backend ended without an answer"),
        };
        let terminal =
            self.held.clone().filter(|held| !held.blank || released == Released::Settled);
        Verdict { terminal: terminal.unwrap_or_else(no_answer), released, error }
    }
}

#[cfg(test)]
mod tests;
