//! Systems on which no process can be started. It has the same items as `unix`.

use std::{io, path::Path, process::ExitStatus};

pub(crate) use tokio::io::{Empty as Reader, Sink as Writer};

use crate::{
    Command, SpawnError,
    output::Dir,
    pipes::Pipes,
    process::Link,
    shared::report::{Identity, Report},
};

pub(crate) enum Driver {}

impl Driver {
    pub(crate) async fn run(self, _: Link) {}
}

pub(crate) fn start(_: &Command) -> Result<(Driver, Dir, Pipes), SpawnError> {
    let system = std::env::consts::OS;
    Err(SpawnError::Unsupported(format!("starting a process is not supported on {system}")))
}

pub(crate) async fn attach(_: &Path) -> io::Result<Driver> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn members(_: &Report) -> Vec<Identity> {
    Vec::new()
}

pub(crate) fn still_alive(_: &[Identity]) -> Vec<Identity> {
    Vec::new()
}

pub(crate) fn collects_lines(_: &Writer) -> bool {
    false
}

pub(crate) fn exit_status(_: i32) -> ExitStatus {
    ExitStatus::default()
}

pub(crate) fn signal(_: ExitStatus) -> Option<i32> {
    None
}
