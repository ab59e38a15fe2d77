//! The files in a process's directory.
//!
//! 1. Log files only grow at their end, so a reader needs no lock. The exception is a full
//!    disk, which cuts the head; a read under way may then come up short.
//! 2. [`LOG`] starts at offset 0 of the output. Its writer holds a lock on it until the end.
//! 3. Once the head is full, output goes to tail files, named for the offset they start at.
//!    The oldest is deleted to make room.
//! 4. At the end the tail files move onto the end of [`LOG`]. An empty seam file is made first,
//!    whose name says where in [`LOG`] the tail begins and at which offset of the output.

/// The output's head; once the output has ended, all that was kept.
pub(crate) const LOG: &str = "output.log";
/// The supervisor's socket, while it runs.
pub(crate) const CONTROL: &str = "control";
/// The latest report, padded with spaces.
pub(crate) const STATUS: &str = "status";

/// A log file other than [`LOG`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum Part {
    Tail { start: u64 },
    Seam { head: u64, start: u64 },
}

impl Part {
    pub(crate) fn name(self) -> String {
        match self {
            Self::Tail { start } => format!("tail.v1.{start}"),
            Self::Seam { head, start } => format!("seam.v1.{head}.{start}"),
        }
    }

    pub(crate) fn parse(name: &str) -> Option<Self> {
        if let Some(start) = name.strip_prefix("tail.v1.") {
            return Some(Self::Tail { start: start.parse().ok()? });
        }
        let (head, start) = name.strip_prefix("seam.v1.")?.split_once('.')?;
        Some(Self::Seam { head: head.parse().ok()?, start: start.parse().ok()? })
    }
}
