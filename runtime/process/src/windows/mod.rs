//! Starts and follows process trees on Windows. `unix` has the same items.

mod job;
mod pipe;
mod plan;
mod shell;

use std::{
    io,
    os::windows::process::ExitStatusExt,
    path::Path,
    process::{ExitStatus, Stdio},
};

pub(crate) use tokio::net::windows::named_pipe::{
    NamedPipeClient as Reader, NamedPipeClient as Writer,
};

pub(crate) use self::{
    job::{Job as Tree, members, still_alive},
    shell::name as shell_name,
};
use crate::{
    Command, Containment, InputPipe, Output, OutputPipe, SpawnError, Stdin,
    direct::Direct,
    output::Dir,
    pipes::Pipes,
    process::Link,
    shared::{
        record::{Record, expect_a_process},
        report::{Mode, Report},
    },
};

/// Follows one tree until it is empty, and carries out its stops.
pub(crate) enum Driver {
    Direct(Box<Direct>),
    Ended(Box<Report>),
}

impl Driver {
    pub(crate) async fn run(self, link: Link) {
        match self {
            Self::Direct(direct) => direct.run(link).await,
            Self::Ended(report) => drop(link.reports.send_replace(*report)),
        }
    }
}

pub(crate) fn start(command: &Command) -> Result<(Driver, Dir, Pipes), SpawnError> {
    let refuse = |what| Err(SpawnError::Unsupported(format!("{what} is not supported on Windows")));
    if command.containment.is_some_and(|asked| asked != Containment::JobObject) {
        return Err(command.refusal("Windows has only job_object"));
    } else if command.stdin == Stdin::Pty {
        return refuse("a terminal (pty)");
    } else if command.detached {
        return refuse("a detached process");
    }
    let (mut program, dir) = plan::prepare(command)?;
    let mut pipes = Pipes::default();
    let launch = || {
        let (source, captured) = pipe::for_capture()?;
        program.stdin(Stdio::null()).stdout(captured.try_clone()?).stderr(captured);
        if command.stdin == Stdin::Pipe {
            let (ours, theirs) = pipe::for_protocol()?;
            program.stdin(theirs);
            pipes.stdin = Some(InputPipe::new(ours, false));
        }
        if command.stdout_piped {
            let (ours, theirs) = pipe::for_protocol()?;
            program.stdout(theirs);
            pipes.stdout = Some(OutputPipe(ours));
        }
        Tree::start(program, source)
    };
    let launch = || launch().map_err(|error| command.launch_error(error));
    Ok((Driver::Direct(Direct::start(&dir, command.output_limit, launch)?), dir, pipes))
}

/// A tree ends with its host, so all that there is to find is its last report.
pub(crate) async fn attach(dir: &Path) -> io::Result<Driver> {
    expect_a_process(dir)?;
    if !Output::open(dir).has_ended() {
        let message = "on Windows, only its own host can reach a running process";
        return Err(io::Error::new(io::ErrorKind::Unsupported, message));
    }
    let last = Record::read(dir).unwrap_or_default();
    let (left, lost) = (still_alive(&last.left), !last.tree_empty);
    let report = Report { mode: Mode::JobObject, left, lost, output_ended: true, ..last };
    Ok(Driver::Ended(Box::new(report)))
}

pub(crate) fn collects_lines(_: &Writer) -> bool {
    false
}

pub(crate) fn exit_status(raw: i32) -> ExitStatus {
    ExitStatus::from_raw(raw.cast_unsigned())
}

pub(crate) fn signal(_: ExitStatus) -> Option<i32> {
    None
}
