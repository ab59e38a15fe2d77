//! What a session does while the store is failing (rules 1 and 2).

use super::State;
use crate::base::Error;
use crate::job::Job;

impl State {
    /// A write to the conversation is past the store deadline. Its turn fails, and no other starts
    /// until [`overdue_write_ended`](Self::overdue_write_ended).
    pub(crate) fn write_overdue(&mut self, error: Error) {
        if self.overdue_writes.is_empty() {
            self.warn(format!("{error}; the conversation is stored if it recovers"));
        }
        self.overdue_writes.push(error.clone());
        self.fail_query(error);
    }

    pub(crate) fn overdue_write_ended(&mut self) {
        self.overdue_writes.pop();
    }

    /// Why the conversation is not completely stored, if it is not.
    pub(crate) fn overdue_write(&self) -> Option<Error> {
        self.overdue_writes.last().cloned()
    }

    /// The ending of a job of this session or of a subagent is past the store deadline. The job
    /// stays live, so a turn that waits for it would wait for as long as the store fails.
    pub(crate) fn ending_overdue(&mut self, job: &Job, error: &Error) {
        let is_awaited =
            self.turn.running && job.is_watched() && job.session() == self.setup.session;
        let gives_up = self.query.as_ref().is_some_and(|query| query.ends_on_store_failure);
        if is_awaited || gives_up {
            self.fail_turn(error.clone());
        }
    }
}
