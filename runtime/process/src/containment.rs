//! The ways to hold a process tree together.

use std::{fmt, str::FromStr};

use crate::{SpawnError, shared::report::Mode};

/// How a process tree is held together.
///
/// It is written and parsed as `supervisor`, `process_group`, `namespace`, `watchdog` or
/// `job_object`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Containment {
    /// Under a small supervisor process, the default on Linux. Nothing escapes by `setsid` or a
    /// double fork, and the tree ends when the host dies, even by SIGKILL.
    Supervisor,
    /// In a process group, on Unix. A process that leaves the group is neither seen nor stopped,
    /// and nothing ends the group if the host is killed.
    ProcessGroup,
    /// Under the supervisor and in a PID namespace, on Linux, if asked for. The tree ends even if
    /// the supervisor is killed. It cannot see or signal other processes, and unless the host is
    /// root, setuid programs such as `sudo` do not work in it.
    Namespace,
    /// Under a supervisor that polls the process table, the default on macOS and FreeBSD. The tree
    /// ends when the host dies, but a daemon can escape if it detaches between two polls.
    Watchdog,
    /// In a Job Object, on Windows. Nothing escapes, and the tree ends when the host dies. A stop
    /// has no grace period.
    JobObject,
}

impl Containment {
    pub(crate) fn mode(self) -> Mode {
        match self {
            Self::Supervisor => Mode::Supervisor,
            Self::ProcessGroup => Mode::ProcessGroup,
            Self::Namespace => Mode::Namespace,
            Self::Watchdog => Mode::Watchdog,
            Self::JobObject => Mode::JobObject,
        }
    }

    pub(crate) fn of(mode: Mode) -> Self {
        match mode {
            Mode::Supervisor => Self::Supervisor,
            Mode::ProcessGroup => Self::ProcessGroup,
            Mode::Namespace => Self::Namespace,
            Mode::Watchdog => Self::Watchdog,
            Mode::JobObject => Self::JobObject,
        }
    }
}

impl fmt::Display for Containment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.mode().name())
    }
}

impl FromStr for Containment {
    type Err = SpawnError;

    fn from_str(name: &str) -> Result<Self, SpawnError> {
        Mode::parse(name).map(Self::of).ok_or_else(|| {
            let known = Mode::ALL.map(Mode::name).join(", ");
            SpawnError::Invalid(format!("{name:?} is not a containment; there are {known}"))
        })
    }
}
