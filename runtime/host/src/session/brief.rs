//! A session whose caller reads brief forms, and has a time limit of its own for each call.

use std::sync::OnceLock;
use std::time::Duration;

use super::Session;

#[derive(Default)]
struct BriefWait(OnceLock<Duration>);

impl Session {
    /// Tells the tools that their caller reads only the [brief form](crate::brief) of a result, and
    /// that a call should return after `default_wait` unless it asks to wait longer.
    ///
    /// Only the first call has an effect.
    pub fn reply_briefly(&self, default_wait: Duration) {
        let _ = self.extension::<BriefWait>().0.set(default_wait);
    }

    /// The wait that [`reply_briefly`](Self::reply_briefly) has set, if it was called.
    pub fn brief_wait(&self) -> Option<Duration> {
        self.extension::<BriefWait>().0.get().copied()
    }
}
