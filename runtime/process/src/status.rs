//! What is known about a process tree.

use std::{fmt, io, process::ExitStatus, time::Duration};

use crate::{
    shared::report::{Identity, Report},
    sys,
};

/// A process tree at one moment. The leader is the process that was spawned.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// How the leader exited, once it has. All that it wrote can be read by then.
    pub exit: Option<ExitStatus>,
    /// Nothing in the tree holds the output open any more.
    pub output_ended: bool,
    /// No process of the tree is alive.
    pub tree_empty: bool,
    /// A stop, from whichever process, began before the tree had [finished](Self::is_finished).
    pub stopped: bool,
    /// The supervisor was killed. What could still be found of the tree was killed too, but
    /// whether the tree is empty cannot be known, nor the exit unless it came earlier.
    pub supervisor_lost: bool,
    /// How long it took to [finish](Self::is_finished), once it has.
    pub duration: Option<Duration>,
    /// Why output was dropped although the log had room, such as a full disk.
    pub capture_error: Option<String>,
}

impl Status {
    /// Whether the leader has exited and the output has ended. A daemon may still be alive.
    pub fn is_finished(&self) -> bool {
        self.exit.is_some() && self.output_ended
    }

    /// The leader's exit code, if it has exited by itself.
    pub fn exit_code(&self) -> Option<i32> {
        self.exit?.code()
    }

    /// The number of the signal that ended the leader, if one did.
    pub fn signal(&self) -> Option<i32> {
        sys::signal(self.exit?)
    }

    pub(crate) fn of(report: &Report) -> Self {
        let describe = |code| io::Error::from_raw_os_error(code).to_string();
        Self {
            exit: report.exit.map(sys::exit_status),
            output_ended: report.output_ended,
            tree_empty: report.tree_empty,
            stopped: report.stopped,
            supervisor_lost: report.lost,
            duration: report.ran_ms.map(Duration::from_millis),
            capture_error: report.capture_error.map(describe),
        }
    }
}

/// A live process of a tree.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Member {
    /// Its process id. Where processes cannot be listed, one member stands for the whole group.
    pub pid: u32,
    /// Its name, as the OS has it.
    pub name: String,
}

impl Member {
    pub(crate) fn of(identity: &Identity) -> Self {
        Self { pid: identity.pid.cast_unsigned(), name: identity.name.clone() }
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name, self.pid)
    }
}
