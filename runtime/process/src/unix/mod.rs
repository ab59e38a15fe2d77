//! Starts and follows process trees on Unix. `unsupported` has the same items.

mod child;
mod group;
#[cfg(target_os = "linux")]
mod image;
mod plan;
#[cfg(target_os = "linux")]
mod supervised;

use std::{io, os::unix::process::ExitStatusExt, path::Path, process::ExitStatus};

pub(crate) use tokio::net::unix::pipe::{Receiver as Reader, Sender as Writer};

#[cfg(target_os = "linux")]
use crate::shared::procfs;
use crate::{
    Command, Containment, SpawnError,
    output::Dir,
    pipes::Pipes,
    process::Link,
    shared::report::{Identity, Report},
};

/// Follows one tree until it is empty, and carries out its stops.
pub(crate) enum Driver {
    #[cfg(target_os = "linux")]
    Supervised(supervised::Connection),
    Group(Box<group::Group>),
}

impl Driver {
    pub(crate) async fn run(self, link: Link) {
        match self {
            #[cfg(target_os = "linux")]
            Self::Supervised(connection) => connection.run(link).await,
            Self::Group(group) => group.run(link).await,
        }
    }
}

pub(crate) fn start(command: &Command) -> Result<(Driver, Dir, Pipes), SpawnError> {
    child::reap_abandoned();
    let plan::Plan { spec, ends, dir, pipes } = plan::Plan::new(command)?;
    #[cfg(target_os = "linux")]
    if command.containment != Some(Containment::ProcessGroup) {
        match supervised::Connection::start(&spec, &ends) {
            Ok(Some(connection)) => return Ok((Driver::Supervised(connection), dir, pipes)),
            Ok(None) => {}
            Err(error) => return Err(command.launch_error(error)),
        }
    }
    if command.detached || command.containment == Some(Containment::Supervisor) {
        let what = if command.detached { "a detached process" } else { "this command" };
        let message = format!("{what} needs the supervisor, which is not in use here");
        return Err(SpawnError::Unsupported(message));
    }
    let group = group::Group::start(command, &spec, ends)?;
    Ok((Driver::Group(Box::new(group)), dir, pipes))
}

#[cfg(target_os = "linux")]
pub(crate) async fn attach(dir: &Path) -> io::Result<Driver> {
    supervised::Connection::attach(dir).await.map(Driver::Supervised)
}

#[cfg(not(target_os = "linux"))]
pub(crate) async fn attach(_: &Path) -> io::Result<Driver> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "this system has no supervisor"))
}

/// The live processes of a tree that is still being followed.
pub(crate) fn members(report: &Report) -> Vec<Identity> {
    #[cfg(target_os = "linux")]
    if report.supervisor != 0 {
        return procfs::descendants(&[report.supervisor]).into_iter().map(|e| e.id).collect();
    }
    group::members(report.leader)
}

pub(crate) fn still_alive(known: &[Identity]) -> Vec<Identity> {
    let known = known.iter();
    #[cfg(target_os = "linux")]
    let known = known.filter(|id| {
        procfs::Entry::read(id.pid).is_some_and(|now| now.alive && now.id.started == id.started)
    });
    known.cloned().collect()
}

/// Whether the terminal is in canonical mode, where it keeps input until a line ends.
pub(crate) fn collects_lines(terminal: &Writer) -> bool {
    use rustix::termios::{LocalModes, tcgetattr};
    tcgetattr(terminal).is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON))
}

pub(crate) fn exit_status(raw: i32) -> ExitStatus {
    ExitStatus::from_raw(raw)
}

pub(crate) fn signal(status: ExitStatus) -> Option<i32> {
    status.signal()
}
