//! The fallback: a process group, which the host follows [directly](crate::direct).
//!
//! The leader stays unreaped until the group is empty, which keeps the group's number ours.

use std::io;

use rustix::process::{Pid, test_kill_process_group};

use super::{Reader, child::Child};
use crate::shared::{
    report::{Identity, Mode, Report},
    spec::{Ends, Spec},
    stopping::Signal,
    table::{self, Entry},
};

pub(super) fn members(group: i32) -> Vec<Identity> {
    match table::group(group) {
        Ok(members) => members.into_iter().map(|entry| entry.id).collect(),
        Err(_) => probe(group),
    }
}

/// Where processes cannot be listed, one member stands for all. Some systems count a zombie here,
/// which errs on the side of "alive".
fn probe(group: i32) -> Vec<Identity> {
    let alive = Pid::from_raw(group).is_some_and(|group| test_kill_process_group(group).is_ok());
    alive.then(|| Identity::new(group, Identity::HIDDEN, "process group")).into_iter().collect()
}

pub(crate) struct Group {
    number: i32,
    leader: Child,
    exited: bool,
    source: Reader,
}

impl Group {
    pub(super) fn start(spec: &Spec, ends: Ends) -> io::Result<Self> {
        let (streams, source) = spec.connect(ends)?;
        rustix::io::ioctl_fionbio(&source, true)?;
        let source = Reader::from_file_unchecked(source)?;
        let number = spec.launch(streams)?;
        #[cfg(target_os = "linux")]
        drop(crate::shared::oom::raise(&number.to_string()));
        Ok(Self { number, leader: Child::new(number), exited: false, source })
    }

    pub(crate) fn first_report(&self) -> Report {
        let identify = |pid| Entry::read(pid).map(|entry| entry.id);
        Report {
            mode: Mode::ProcessGroup,
            leader: self.number,
            left: identify(self.number).into_iter().collect(),
            keeper: identify(std::process::id().cast_signed()),
            pid_space: table::pid_space(),
            ..Report::default()
        }
    }

    pub(crate) async fn readable(&self) {
        let _ = self.source.readable().await;
    }

    /// Reads through tokio, so that it learns when the source has run dry.
    pub(crate) fn read_when_ready(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.try_read(buffer)
    }

    /// Reads what is there, whether or not tokio has heard of it yet.
    pub(crate) fn read_now(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(&self.source, buffer)?)
    }

    pub(crate) fn exit(&mut self) -> Option<i32> {
        let exit = self.leader.peek();
        self.exited = exit.is_some() || self.leader.pid().is_none();
        exit
    }

    pub(crate) fn members(&self) -> Vec<Identity> {
        members(self.number)
    }

    pub(crate) fn release_if_empty(&mut self) -> bool {
        // Twice, since a listing can miss a process that forks and exits during it.
        let is_empty = self.exited && (0..2).all(|_| self.members().is_empty());
        if is_empty {
            // For a process that the system hides from us.
            self.signal(Signal::Kill);
            self.leader.try_reap();
        }
        is_empty
    }

    /// Who refuses the signal shows up as a survivor.
    pub(crate) fn signal(&self, signal: Signal) {
        if self.leader.pid().is_some() {
            let _ = signal.send_to(-self.number);
        }
    }
}

/// The last resort, when the runtime itself goes away.
impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::Kill);
    }
}
