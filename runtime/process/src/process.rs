//! The handle of a running tree, and its place in a scope.

use std::{
    io,
    path::PathBuf,
    process::ExitStatus,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use scopetree::Scope;
use tokio::sync::{oneshot, watch};

use crate::{
    Command, Containment, InputPipe, Member, Output, OutputPipe, SpawnError, Status,
    output::Dir,
    pipes::Pipes,
    shared::{
        report::Report,
        stopping::{KILL_PATIENCE, MAX_GRACE},
    },
    sys,
};

/// The leader's exit will never be known to this handle.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ExitUnknown {
    /// See [`Status::supervisor_lost`].
    #[error("the process's supervisor was killed, so its exit is unknown")]
    SupervisorLost,
    /// The scope closed first: the process is detached, or could not be stopped.
    #[error("the process was still running when its scope closed")]
    Released,
}

/// A stop could not confirm that the tree is empty.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", describe_survivors(.survivors))]
#[non_exhaustive]
pub struct StopError {
    /// Who is known to be alive, such as a process that now belongs to another user. It is empty
    /// if the tree can no longer be seen.
    pub survivors: Vec<Member>,
}

fn describe_survivors(survivors: &[Member]) -> String {
    if survivors.is_empty() {
        return "the supervisor is out of reach, so processes may have survived".to_owned();
    }
    let names: Vec<_> = survivors.iter().map(Member::to_string).collect();
    format!("could not stop {}", names.join(", "))
}

/// Why [`Process::attach`] failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot attach to the process in {}: {error}", .path.display())]
#[non_exhaustive]
pub struct AttachError {
    /// The log directory.
    pub path: PathBuf,
    /// What went wrong. Its kind is `NotFound` if no process was ever started there.
    pub error: io::Error,
}

/// What joins the fiber that drives a tree to its handles.
pub(crate) struct Link {
    pub(crate) reports: watch::Sender<Report>,
    /// Changes on each stop request, and holds the shortest grace period asked for.
    pub(crate) stops: watch::Receiver<Duration>,
}

/// The handles' side of a [`Link`].
#[derive(Clone, Debug)]
struct Control {
    reports: watch::Receiver<Report>,
    stops: watch::Sender<Duration>,
}

impl Control {
    /// Also returns when no more news can come.
    async fn until(&self, mut done: impl FnMut(&Report) -> bool) -> Report {
        let mut reports = self.reports.clone();
        drop(reports.wait_for(|report| report.lost || done(report)).await);
        self.reports.borrow().clone()
    }

    async fn stop(&self, grace: Duration) -> Result<Report, StopError> {
        let failed_before = self.reports.borrow().failed_stops;
        self.stops.send_modify(|shortest| *shortest = grace.min(*shortest));
        // Only a supervisor that hangs takes this long. Real time decides, as it does there.
        let deadline = Instant::now() + grace.min(MAX_GRACE) + 2 * KILL_PATIENCE;
        let report = loop {
            let settled = self.until(|r| r.tree_empty || r.failed_stops > failed_before);
            let left = deadline.saturating_duration_since(Instant::now());
            match tokio::time::timeout(left, settled).await {
                Ok(report) => break report,
                Err(_) if left.is_zero() => return Err(StopError { survivors: self.members() }),
                Err(_) => {}
            }
        };
        if report.tree_empty {
            return Ok(report);
        }
        Err(StopError { survivors: report.left.iter().map(Member::of).collect() })
    }

    fn members(&self) -> Vec<Member> {
        let report = self.reports.borrow().clone();
        if report.tree_empty {
            return Vec::new();
        }
        let followed = self.reports.has_changed().is_ok() && !report.lost;
        let members = if followed { sys::members(&report) } else { sys::still_alive(&report.left) };
        members.iter().map(Member::of).collect()
    }

    /// The scope's finalizer.
    async fn release(self, grace: Duration) -> anyhow::Result<()> {
        let stopped = self.stop(grace).await;
        let report = self.reports.borrow().clone();
        match stopped {
            // Nothing started, or its loss is in the status and nobody is known to be alive.
            Err(error) if error.survivors.is_empty() && (report.leader == 0 || report.lost) => {}
            Err(error) => return Err(error.into()),
            Ok(_) => {}
        }
        // The driver lets go once it has reaped its child.
        let _ = self.reports.clone().wait_for(|_| false).await;
        Ok(())
    }
}

/// What the close of its scope does to a tree.
enum OnClose {
    Stop {
        grace: Duration,
    },
    /// Leaves it running, but not before its spawn can say so.
    Detach,
    LetGo,
}

/// Makes the scope that owns a tree, before the tree exists, so that no close can miss it.
fn own(
    scope: &Scope,
    name: &str,
    on_close: OnClose,
) -> Option<(Control, oneshot::Sender<sys::Driver>)> {
    let (report_sender, reports) = watch::channel(Report::default());
    let (stops, stop_receiver) = watch::channel(MAX_GRACE);
    let (control, link) =
        (Control { reports, stops }, Link { reports: report_sender, stops: stop_receiver });
    let (hand_over, driver) = oneshot::channel::<sys::Driver>();
    let owner = scope.child(format!("process {name}"));
    let closer = owner.clone();
    drop(owner.fork("driver", async move |_| {
        match driver.await {
            Ok(driver) => driver.run(link).await,
            Err(_) => drop(link),
        }
        // So that a long-lived parent does not grow.
        closer.request_close();
        Ok(())
    }));
    // Added after the fiber, so it runs while the fiber still does.
    let releaser = control.clone();
    let deferred = owner.defer(async move |_| {
        match on_close {
            OnClose::Stop { grace } => releaser.release(grace).await?,
            OnClose::Detach => drop(releaser.until(|report| report.leader != 0).await),
            OnClose::LetGo => {}
        }
        Ok(())
    });
    deferred.ok().map(|()| (control, hand_over))
}

/// A process and everything that it started.
///
/// Handles are cheap to clone, and dropping them stops nothing: the scope does that. Once the tree
/// is empty and the pipes are taken or dropped, a handle holds no descriptor. Every wait here is
/// cancel safe.
#[derive(Clone, Debug)]
pub struct Process {
    control: Control,
    output: Output,
    pipes: Arc<Mutex<Pipes>>,
}

impl Process {
    pub(crate) async fn spawn(command: &Command, scope: &Scope) -> Result<Self, SpawnError> {
        let on_close =
            if command.detached { OnClose::Detach } else { OnClose::Stop { grace: command.grace } };
        let (control, hand_over) = own(scope, &command.name, on_close).ok_or(SpawnError::Closed)?;
        let (driver, dir, pipes) = sys::start(command)?;
        hand_over.send(driver).map_err(|_| SpawnError::Closed)?;
        let process = Self::new(control, dir, pipes);
        let report = process.control.until(|report| report.leader != 0).await;
        if let Some(code) = report.log_error {
            let path = process.output.dir().to_owned();
            return Err(SpawnError::Log { path, error: io::Error::from_raw_os_error(code) });
        }
        if let Some(code) = report.refusal {
            return Err(command.refusal(io::Error::from_raw_os_error(code)));
        }
        match report.launch_error {
            Some(code) => Err(command.launch_error(io::Error::from_raw_os_error(code))),
            None if report.leader != 0 => Ok(process),
            None if !report.lost => Err(SpawnError::Closed),
            None => Err(command.launch_error(io::Error::other("its supervisor ended at once"))),
        }
    }

    /// Finds the process that was started with this [`log_dir`](Command::log_dir), by this host or
    /// another. Closing `scope` only lets go of it.
    ///
    /// Any supervised process can be followed and stopped this way while it lives. Its supervisor
    /// does the signalling, so a stale process id is never used. One that has ended has left its
    /// exit in the directory.
    ///
    /// If its supervisor has died, or the host of its process group, it shows as
    /// [lost](Status::supervisor_lost), and attaching kills what can be proved to be left of it.
    /// [`stop`](Self::stop) then names the rest. On Windows, only an ended process is found.
    pub async fn attach(scope: &Scope, dir: impl Into<PathBuf>) -> Result<Self, AttachError> {
        let path = dir.into();
        let failed = |error| AttachError { path: path.clone(), error };
        let closed = || failed(io::Error::other("the scope is closing"));
        let driver = sys::attach(&path).await.map_err(failed)?;
        let (control, hand_over) = own(scope, "attached", OnClose::LetGo).ok_or_else(closed)?;
        hand_over.send(driver).map_err(|_| closed())?;
        let report = control.until(|report| report.leader != 0).await;
        if report.leader == 0 && !report.lost {
            return Err(closed());
        }
        Ok(Self::new(control, Dir::Kept(path), Pipes::default()))
    }

    fn new(control: Control, dir: Dir, pipes: Pipes) -> Self {
        let output = Output::live(dir, control.reports.clone());
        Self { control, output, pipes: Arc::new(Mutex::new(pipes)) }
    }

    /// The leader's process id, for display. After its exit the number may be anyone's.
    pub fn pid(&self) -> u32 {
        self.control.reports.borrow().leader.cast_unsigned()
    }

    /// How this tree is held together.
    pub fn containment(&self) -> Containment {
        Containment::of(self.control.reports.borrow().mode)
    }

    /// What is known now.
    pub fn status(&self) -> Status {
        Status::of(&self.control.reports.borrow())
    }

    /// The tree's live processes, without the supervisor and zombies. This asks the OS.
    pub fn members(&self) -> Vec<Member> {
        self.control.members()
    }

    /// The captured output. It stays readable after the process and its scope have ended.
    pub fn output(&self) -> &Output {
        &self.output
    }

    /// The writer to a stdin that is a pipe or a terminal, the first time that it is asked for.
    pub fn take_stdin(&self) -> Option<InputPipe> {
        self.pipes.lock().stdin.take()
    }

    /// The reader of a [piped](Command::pipe_stdout) stdout, the first time that it is asked for.
    pub fn take_stdout(&self) -> Option<OutputPipe> {
        self.pipes.lock().stdout.take()
    }

    /// Waits until the leader has exited. What it started may live on.
    pub async fn wait(&self) -> Result<ExitStatus, ExitUnknown> {
        let status = Status::of(&self.control.until(|report| report.exit.is_some()).await);
        status.exit.ok_or(match status.supervisor_lost {
            true => ExitUnknown::SupervisorLost,
            false => ExitUnknown::Released,
        })
    }

    /// Waits until the leader has exited and the output has ended, or no more can be known.
    pub async fn wait_finished(&self) -> Status {
        Status::of(&self.control.until(Report::finished).await)
    }

    /// Waits until the tree is empty, or no more can be known.
    pub async fn wait_empty(&self) -> Status {
        Status::of(&self.control.until(|report| report.tree_empty).await)
    }

    /// Sends TERM and CONT to the whole tree, KILL after `grace`, and returns once it is empty.
    /// Windows has no TERM, so there the tree is ended at once.
    ///
    /// [`Status::stopped`] tells whether the stop came in time to matter; a tree that is already
    /// empty gets no signal. Once polled, the stop goes on although this future is dropped.
    pub async fn stop(&self, grace: Duration) -> Result<Status, StopError> {
        self.control.stop(grace).await.map(|report| Status::of(&report))
    }
}
