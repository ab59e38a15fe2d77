//! The steps of a stop: TERM, a grace period, KILL until the tree is empty, then giving up.

use std::time::{Duration, Instant};

/// How long processes may take to die of KILL before they count as survivors.
pub(crate) const KILL_PATIENCE: Duration = Duration::from_secs(5);
/// A longer grace period is cut to this, which keeps the arithmetic in range.
pub(crate) const MAX_GRACE: Duration = Duration::from_secs(24 * 60 * 60);
/// KILL is repeated, for whatever was forked during the last round.
const KILL_EVERY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Signal {
    /// TERM, then CONT, so that a suspended process can act on it.
    Terminate,
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    Send(Signal),
    GiveUp,
}

#[derive(Debug, Default)]
pub(crate) enum Stopping {
    #[default]
    No,
    Asked {
        kill_at: Instant,
    },
    Grace {
        kill_at: Instant,
    },
    Killing {
        again_at: Instant,
        give_up_at: Instant,
    },
}

impl Stopping {
    /// A second request can shorten the grace period, never lengthen it.
    pub(crate) fn request(&mut self, now: Instant, grace: Duration) {
        let deadline = now + grace.min(MAX_GRACE);
        match self {
            Self::No => *self = Self::Asked { kill_at: deadline },
            Self::Asked { kill_at } | Self::Grace { kill_at } => *kill_at = deadline.min(*kill_at),
            Self::Killing { .. } => {}
        }
    }

    /// The OS refused to signal all that is left, so waiting would change nothing.
    pub(crate) fn refused(&mut self) {
        if let Self::Killing { again_at, give_up_at } = self {
            *give_up_at = *again_at;
        }
    }

    /// How long until [`Self::step`] has something to do.
    pub(crate) fn wait(&self, now: Instant) -> Option<Duration> {
        match *self {
            Self::No => None,
            Self::Asked { .. } => Some(Duration::ZERO),
            Self::Grace { kill_at: at } | Self::Killing { again_at: at, .. } => {
                Some(at.saturating_duration_since(now))
            }
        }
    }

    /// What to do now about a tree that is not yet empty.
    pub(crate) fn step(&mut self, now: Instant) -> Option<Step> {
        if !self.wait(now)?.is_zero() {
            return None;
        }
        let kill = |give_up_at| {
            (Self::Killing { again_at: now + KILL_EVERY, give_up_at }, Step::Send(Signal::Kill))
        };
        let (next, step) = match *self {
            Self::No => return None,
            Self::Asked { kill_at } => (Self::Grace { kill_at }, Step::Send(Signal::Terminate)),
            Self::Grace { .. } => kill(now + KILL_PATIENCE),
            Self::Killing { give_up_at, .. } if now < give_up_at => kill(give_up_at),
            Self::Killing { .. } => (Self::No, Step::GiveUp),
        };
        *self = next;
        Some(step)
    }
}
