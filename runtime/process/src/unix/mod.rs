//! Starts and follows process trees on Unix. `windows` has the same items.

mod child;
mod group;
mod image;
#[cfg(any(test, not(target_os = "linux")))]
mod installed;
mod plan;
mod remains;
mod supervised;
#[cfg(target_os = "linux")]
mod unnamed;

use std::{io, os::unix::process::ExitStatusExt, path::Path, process::ExitStatus};

pub(crate) use tokio::net::unix::pipe::{Receiver as Reader, Sender as Writer};

pub(crate) use self::{group::Group as Tree, plan::shell_name};
use crate::{
    Command, Containment, SpawnError,
    direct::Direct,
    output::Dir,
    pipes::Pipes,
    process::Link,
    shared::{
        report::{Identity, Mode, Report},
        table,
    },
};

/// Follows one tree until it is empty, and carries out its stops.
pub(crate) enum Driver {
    Supervised(supervised::Connection),
    Direct(Box<Direct>),
}

impl Driver {
    pub(crate) async fn run(self, link: Link) {
        match self {
            Self::Supervised(connection) => connection.run(link).await,
            Self::Direct(direct) => direct.run(link).await,
        }
    }
}

pub(crate) fn start(command: &Command) -> Result<(Driver, Dir, Pipes), SpawnError> {
    match command.containment {
        Some(Containment::JobObject) => return Err(command.refusal("it needs Windows")),
        Some(Containment::Supervisor | Containment::Namespace)
            if cfg!(not(target_os = "linux")) =>
        {
            return Err(command.refusal("it needs Linux"));
        }
        _ => {}
    }
    child::reap_abandoned();
    let plan::Plan { spec, ends, dir, pipes } = plan::Plan::new(command)?;
    if command.containment != Some(Containment::ProcessGroup) {
        match supervised::Connection::start(&spec, &ends).map_err(|e| command.launch_error(e))? {
            Some(connection) => return Ok((Driver::Supervised(connection), dir, pipes)),
            None if spec.mode.is_some() => return Err(command.refusal("the supervisor cannot run")),
            None => {}
        }
    }
    if command.detached {
        let message = "a detached process needs the supervisor, which is not in use here";
        return Err(SpawnError::Unsupported(message.to_owned()));
    }
    let launch = || Tree::start(&spec, ends).map_err(|error| command.launch_error(error));
    Ok((Driver::Direct(Direct::start(&dir, spec.limit, launch)?), dir, pipes))
}

pub(crate) async fn attach(dir: &Path) -> io::Result<Driver> {
    supervised::Connection::attach(dir).await.map(Driver::Supervised)
}

/// The live processes of a tree that is still being followed.
pub(crate) fn members(report: &Report) -> Vec<Identity> {
    // Numbers from another PID namespace name strangers here.
    if report.pid_space.is_some()
        && table::pid_space().is_some_and(|ours| Some(ours) != report.pid_space)
    {
        return Vec::new();
    }
    let members = match (report.mode, &report.init) {
        #[cfg(target_os = "linux")]
        (Mode::Supervisor, _) => table::descendants(report.supervisor),
        #[cfg(target_os = "linux")]
        (Mode::Namespace, Some(init)) => table::descendants(init.pid),
        (Mode::Watchdog, _) => table::relatives(&report.left, &[report.leader]).unwrap_or_default(),
        _ => return group::members(report.leader),
    };
    members.into_iter().map(|entry| entry.id).collect()
}

pub(crate) fn still_alive(known: &[Identity]) -> Vec<Identity> {
    known.iter().filter(|id| table::may_be_alive(id)).cloned().collect()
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
