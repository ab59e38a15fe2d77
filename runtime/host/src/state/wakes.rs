//! A session's scheduled wakes, as the store has them.

use super::State;
use super::inbox::Scheduled;
use crate::data::Wake;

impl Scheduled {
    fn needs_timer(&self) -> bool {
        !self.due && !self.with_backend
    }
}

impl State {
    /// The earliest first.
    pub(crate) fn wakes(&self) -> Vec<Wake> {
        let mut wakes: Vec<_> = self.inbox.wakes.iter().map(|entry| entry.wake.clone()).collect();
        wakes.sort_by_key(|wake| wake.due_ms);
        wakes
    }

    /// Makes `stored` the wakes. Those that were here already keep their standing.
    pub(crate) fn wakes_stored(&mut self, mut stored: Vec<Wake>) {
        self.inbox.wakes.retain(|scheduled| stored.contains(&scheduled.wake));
        stored.retain(|wake| self.inbox.wakes.iter().all(|scheduled| scheduled.wake != *wake));
        self.inbox.wakes.extend(stored.into_iter().map(|wake| Scheduled::new(wake, false)));
    }

    /// The connected backend fires the wakes that mirror its own.
    pub(crate) fn leave_wakes_to_backend(&mut self) {
        for scheduled in self.inbox.wakes.iter_mut().filter(|it| it.wake.mirror_of.is_some()) {
            scheduled.with_backend = true;
            scheduled.due = false;
        }
    }

    pub(crate) fn next_wake_ms(&self) -> Option<u64> {
        let waiting = self.inbox.wakes.iter().filter(|scheduled| scheduled.needs_timer());
        waiting.map(|scheduled| scheduled.wake.due_ms).min()
    }

    pub(crate) fn mark_wakes_due(&mut self, now_ms: u64) {
        for scheduled in self.inbox.wakes.iter_mut().filter(|it| it.needs_timer()) {
            scheduled.due = scheduled.wake.due_ms <= now_ms;
        }
    }
}
