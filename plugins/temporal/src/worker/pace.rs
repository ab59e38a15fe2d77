//! When a job's next heartbeat is due. Each one is a write on the server, and may be billed.

use std::time::Duration;

/// The times are counted from the job's start.
pub(super) struct Pace {
    slowest: Duration,
    last_change: Duration,
    last_beat: Duration,
}

impl Pace {
    pub(super) fn new(slowest: Duration) -> Self {
        Self { slowest, last_change: Duration::ZERO, last_beat: Duration::ZERO }
    }

    /// A change is reported at once. Otherwise the pause is a quarter of the silence so far.
    pub(super) fn is_due(&mut self, now: Duration, has_changed: bool) -> bool {
        if has_changed {
            self.last_change = now;
        }
        now - self.last_beat >= self.slowest.min((now - self.last_change) / 4)
    }

    pub(super) fn sent(&mut self, now: Duration) {
        self.last_beat = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_job_slows_down_until_something_changes() {
        let (mut pace, mut beats) = (Pace::new(Duration::from_secs(5)), Vec::new());
        for ms in (250..=120_000).step_by(250) {
            if pace.is_due(Duration::from_millis(ms), ms == 100_250) {
                pace.sent(Duration::from_millis(ms));
                beats.push(ms);
            }
        }
        let between = |from, to| beats.iter().filter(|ms| (from..to).contains(*ms)).count();
        assert_eq!(
            (between(0, 1001), between(40_000, 100_000), between(100_250, 101_250)),
            (4, 12, 4)
        );
        assert!(beats.windows(2).all(|pair| pair[1] - pair[0] <= 5000));
    }
}
