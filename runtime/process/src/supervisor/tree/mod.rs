//! The ways in which the supervisor holds a tree together.

#[cfg(target_os = "linux")]
mod namespace;
#[cfg(target_os = "linux")]
mod subreaper;
mod watchdog;

use std::{io, time::Duration};

use super::sys::Watch;
use crate::shared::{
    report::{Mode, Report},
    spec::{Spec, Streams},
    stopping::Signal,
    table::Entry,
};

pub(super) trait Tree {
    /// Fills in the leader and the mode.
    fn introduce(&self, report: &mut Report);

    /// The leader's status as `waitpid` encodes it, once it has exited. Cheap.
    fn exit(&mut self) -> Option<i32>;

    /// Takes a census of the live processes.
    fn members(&mut self) -> Vec<Entry>;

    /// Whether [`exit`](Self::exit) or a census has found nobody left.
    fn is_empty(&self) -> bool;

    /// Returns `false` if the OS refused to signal any of those who are left.
    fn signal(&mut self, signal: Signal) -> bool;

    /// The first and the longest pause between two censuses. Where nothing can escape, they only
    /// tell a later host whom to look for.
    fn census_pauses(&self) -> (Duration, Duration) {
        (Duration::from_millis(100), Duration::from_secs(2))
    }

    /// What else announces a change.
    fn watch(&self) -> Option<Watch> {
        None
    }
}

pub(super) enum StartError {
    /// The system does not offer the mode that was asked for.
    Refused(io::Error),
    Launch(io::Error),
}

/// Starts the leader in the mode that was asked for, or else in the best one that works.
pub(super) fn start(spec: &Spec, streams: Streams) -> Result<Box<dyn Tree>, StartError> {
    let launch = |streams| launch(spec, streams).map_err(StartError::Launch);
    #[cfg(target_os = "linux")]
    match spec.mode {
        Some(Mode::Namespace) => return Ok(Box::new(namespace::Namespace::start(spec, streams)?)),
        Some(Mode::Supervisor) | None => match subreaper::adopt_orphans() {
            Ok(()) => return Ok(Box::new(subreaper::Subreaper::new(launch(streams)?))),
            Err(error) if spec.mode.is_some() => return Err(StartError::Refused(error)),
            Err(_) => {}
        },
        Some(_) => {}
    }
    match spec.mode {
        Some(Mode::Watchdog) | None => Ok(Box::new(watchdog::Watchdog::new(launch(streams)?))),
        Some(_) => Err(StartError::Refused(io::ErrorKind::Unsupported.into())),
    }
}

fn launch(spec: &Spec, streams: Streams) -> io::Result<i32> {
    // Raised here, so that the leader has it before it can start a child.
    #[cfg(target_os = "linux")]
    let raised = crate::shared::oom::raise("self");
    let leader = spec.launch(streams);
    #[cfg(target_os = "linux")]
    if let Ok(raised) = raised {
        raised.undo();
    }
    leader
}

/// Signals `group`, whose number must still be ours, and the `members` that it does not reach.
/// They were listed first, so that what a TERM handler starts gets its grace period too.
fn signal_all(members: &[Entry], group: Option<i32>, signal: Signal) -> bool {
    let group = group.filter(|leader| signal.send_to(-leader).is_ok());
    let refuses = |member: &&Entry| {
        if signal == Signal::Terminate && Some(member.group) == group {
            return false;
        }
        // Our children keep their pids until we reap them.
        let is_our_child = member.parent.cast_unsigned() == std::process::id();
        let sent = if is_our_child { signal.send_to(member.id.pid) } else { member.signal(signal) };
        sent.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
    };
    members.is_empty() || members.iter().filter(refuses).count() < members.len()
}
