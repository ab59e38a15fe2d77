//! The fallback: the host itself follows a process group.
//!
//! The leader stays unreaped until the group is empty, which keeps the group's number ours.

use std::{
    io,
    time::{Duration, Instant},
};

use rustix::process::{Signal as OsSignal, kill_process_group};

use super::{Reader, child::Child};
use crate::{
    Command, SpawnError,
    process::Link,
    shared::{
        capture::Capture,
        record::Record,
        report::{Identity, Report},
        spec::{Ends, Spec},
        stopping::{Signal, Step, Stopping},
    },
};

/// Nothing portable announces that a group has emptied, so it is looked at: soon after any
/// event, then less and less often.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const SLOWEST_LOOK: Duration = Duration::from_millis(250);
/// More than a pipe holds.
const DRAIN: usize = 2 * 1024 * 1024;

#[cfg(target_os = "linux")]
pub(super) fn members(group: i32) -> Vec<Identity> {
    match crate::shared::procfs::group(group) {
        Ok(members) => members.into_iter().map(|entry| entry.id).collect(),
        Err(_) => probe(group),
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) use probe as members;

/// Where processes cannot be listed, one member stands for all. Some systems count a zombie here,
/// which errs on the side of "alive".
pub(super) fn probe(group: i32) -> Vec<Identity> {
    use rustix::process::{Pid, test_kill_process_group};
    let alive = Pid::from_raw(group).is_some_and(|group| test_kill_process_group(group).is_ok());
    let whole = Identity { pid: group, started: 0, name: "process group".to_owned() };
    alive.then_some(whole).into_iter().collect()
}

pub(crate) struct Group {
    leader: Child,
    source: Reader,
    capture: Option<Capture>,
    record: Record,
    report: Report,
    stopping: Stopping,
    started: Instant,
}

impl Group {
    pub(super) fn start(command: &Command, spec: &Spec, ends: Ends) -> Result<Self, SpawnError> {
        let capture = Capture::create(&spec.dir, spec.limit)
            .map_err(|error| SpawnError::Log { path: spec.dir.clone(), error })?;
        let record = if spec.temporary { Record::default() } else { Record::reserve(&spec.dir) };
        let (pid, source) = spec.launch(ends).map_err(|error| command.launch_error(error))?;
        let leader = Child::new(pid);
        #[cfg(target_os = "linux")]
        drop(crate::shared::oom::raise(&pid.to_string()));
        let source = rustix::io::ioctl_fionbio(&source, true)
            .map_err(io::Error::from)
            .and_then(|()| Reader::from_file_unchecked(source))
            .inspect_err(|_| send(&leader, Signal::Kill))
            .map_err(|error| command.launch_error(error))?;
        Ok(Self {
            leader,
            source,
            capture: Some(capture),
            record,
            report: Report { leader: pid, ..Report::default() },
            stopping: Stopping::No,
            started: Instant::now(),
        })
    }

    pub(super) async fn run(mut self: Box<Self>, mut link: Link) {
        let mut pause = FIRST_LOOK;
        let mut next_look = tokio::time::Instant::now();
        while !self.report.tree_empty {
            link.reports.send_if_modified(|told| {
                let changed = *told != self.report;
                told.clone_from(&self.report);
                changed
            });
            tokio::select! {
                _ = self.source.readable(), if self.capture.is_some() => {
                    self.read_when_ready();
                    if self.capture.is_some() {
                        tokio::task::consume_budget().await;
                        continue;
                    }
                    pause = FIRST_LOOK;
                }
                Ok(()) = link.stops.changed() => {
                    self.look();
                    self.report.stopped |= !self.report.finished();
                    self.stopping.request(Instant::now(), *link.stops.borrow_and_update());
                    pause = FIRST_LOOK;
                }
                () = tokio::time::sleep_until(next_look) => pause = SLOWEST_LOOK.min(pause * 2),
            }
            self.look();
            self.advance_stop();
            self.record.save(&self.report, false);
            let until_step = self.stopping.wait(Instant::now()).unwrap_or(pause);
            next_look = tokio::time::Instant::now() + pause.min(until_step);
        }
        link.reports.send_replace(self.report.clone());
    }

    /// Reads through tokio, so that it learns when the source has run dry.
    fn read_when_ready(&mut self) {
        self.read(1, Reader::try_read);
    }

    /// Reads what is there, whether or not tokio has heard of it yet.
    fn drain(&mut self) {
        self.read(DRAIN, |source, buffer| Ok(rustix::io::read(source, buffer)?));
    }

    fn read(&mut self, enough: usize, read: impl Fn(&Reader, &mut [u8]) -> io::Result<usize>) {
        let (mut buffer, mut total) = ([0; 64 * 1024], 0);
        while let Some(capture) = self.capture.as_mut().filter(|_| total < enough) {
            match read(&self.source, &mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Ok(0) | Err(_) => return self.end_output(),
                Ok(count) => {
                    capture.append(&buffer[..count]);
                    (self.report.written, self.report.capture_error) =
                        (capture.written, capture.error);
                    total += count;
                }
            }
        }
    }

    fn end_output(&mut self) {
        if let Some(capture) = self.capture.take() {
            capture.finish(false);
        }
        self.report.output_ended = true;
    }

    fn look(&mut self) {
        if self.report.exit.is_none() {
            self.report.exit = self.leader.peek();
            self.drain();
        }
        let exited = self.report.exit.is_some() || self.leader.pid().is_none();
        // Twice, since a listing can miss a process that forks and exits during it.
        if exited && (0..2).all(|_| members(self.report.leader).is_empty()) {
            self.leader.try_reap();
            self.drain();
            self.end_output();
            self.report.tree_empty = true;
            self.report.left.clear();
        }
        if self.report.finished() && self.report.ran_ms.is_none() {
            self.report.ran_ms = self.started.elapsed().as_millis().try_into().ok();
        }
    }

    fn advance_stop(&mut self) {
        match self.stopping.step(Instant::now()).filter(|_| !self.report.tree_empty) {
            Some(Step::Send(signal)) => send(&self.leader, signal),
            Some(Step::GiveUp) => {
                self.report.left = members(self.report.leader);
                self.report.failed_stops += 1;
            }
            None => {}
        }
    }
}

/// Who refuses the signal shows up as a survivor.
fn send(leader: &Child, signal: Signal) {
    let Some(group) = leader.pid() else { return };
    let signals: &[_] = match signal {
        Signal::Terminate => &[OsSignal::TERM, OsSignal::CONT],
        Signal::Kill => &[OsSignal::KILL],
    };
    for signal in signals {
        let _ = kill_process_group(group, *signal);
    }
}

/// The last resort, when the runtime itself goes away.
impl Drop for Group {
    fn drop(&mut self) {
        send(&self.leader, Signal::Kill);
    }
}
