//! The supervisor: one small process above each job.
//!
//! It is a subreaper, so whatever the job starts stays its descendant, and "no children" means
//! that the tree is empty. It captures the output, carries out stops, and sweeps the tree when the
//! host's end of its socket closes, which also happens when the host is killed.
//!
//! It is started with that socket as stdin, and the two [`Ends`] as stdout and stderr.

mod clients;
mod sys;

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::net::UnixStream,
    time::{Duration, Instant},
};

use self::{
    clients::Clients,
    sys::{Reaped, Signals, Watch},
};
use crate::shared::{
    capture::Capture,
    oom, procfs,
    record::Record,
    report::{Identity, MAX_NAMED, Report},
    spec::{Ends, Spec},
    stopping::{Signal, Step, Stopping},
};

/// The grace period when the host has died, or the supervisor is told to end.
const SWEEP_GRACE: Duration = Duration::from_millis(500);
/// News of more output, and of nothing else, goes out at most this often.
const OUTPUT_NEWS_EVERY: Duration = Duration::from_millis(10);
const READ_SIZE: usize = 256 * 1024;
const FLOOD_PIPE_SIZE: usize = 1024 * 1024;
/// A pipe's usual size. A read this large means that the writer had to wait.
const FULL_PIPE: usize = 64 * 1024;

#[allow(dead_code, reason = "the library compiles this module only to lint it")]
pub(crate) fn main() -> io::Result<()> {
    sys::close_inherited();
    let signals = Signals::block_all()?;
    let host = UnixStream::from(sys::take_stream(io::stdin())?);
    let spec = Spec::read(&host).ok_or(io::ErrorKind::InvalidData)?;
    let has_output = spec.stdout_piped || spec.terminal.is_some();
    let ends = Ends {
        output: has_output.then(|| sys::take_stream(io::stdout())).transpose()?,
        input: spec.stdin_piped.then(|| sys::take_stream(io::stderr())).transpose()?,
    };
    if spec.detached {
        sys::leave_parent()?;
    }
    sys::become_subreaper()?;

    let mut supervisor = Supervisor {
        spec,
        signals,
        clients: Clients::new(host),
        output: None,
        record: Record::default(),
        report: Report { supervisor: std::process::id().cast_signed(), ..Report::default() },
        stopping: Stopping::No,
        started: Instant::now(),
    };
    supervisor.start(ends);
    if supervisor.report.leader != 0 {
        supervisor.watch();
    }
    supervisor.leave();
    Ok(())
}

struct Output {
    source: File,
    capture: Capture,
    buffer: Vec<u8>,
    flooded: bool,
}

struct Supervisor {
    spec: Spec,
    signals: Signals,
    clients: Clients,
    output: Option<Output>,
    record: Record,
    report: Report,
    stopping: Stopping,
    started: Instant,
}

impl Supervisor {
    fn start(&mut self, ends: Ends) {
        let code = |error: io::Error| error.raw_os_error().or(Some(0));
        let capture = match Capture::create(&self.spec.dir, self.spec.limit) {
            Ok(capture) => capture,
            Err(error) => return self.report.log_error = code(error),
        };
        // Only a detached process cannot do without: nobody could ever stop it.
        if self.spec.detached
            && let Err(error) = self.clients.listen(&self.spec.dir)
        {
            return self.report.log_error = code(error);
        }
        // The next host may have looked before there was a socket, and taken the job for lost.
        if self.spec.detached && self.clients.host_has_hung_up() {
            return;
        }
        if !self.spec.temporary {
            self.record = Record::reserve(&self.spec.dir);
        }
        // Raised here, so that the leader has it before it can start a child.
        let raised = oom::raise("self");
        let launched = self.spec.launch(ends);
        if let Ok(raised) = raised {
            raised.undo();
        }
        match launched {
            Ok((leader, source)) => {
                sys::set_nonblocking(&source);
                self.report.leader = leader;
                let buffer = vec![0; READ_SIZE];
                self.output = Some(Output { source, capture, buffer, flooded: false });
                // Done while the leader starts up, and still before anyone hears of it.
                if !self.spec.detached && !self.spec.temporary {
                    let _ = self.clients.listen(&self.spec.dir);
                }
            }
            Err(error) => self.report.launch_error = code(error),
        }
    }

    /// Runs until the tree is empty, or nobody is left to care about what cannot be stopped.
    fn watch(&mut self) {
        let mut told = Report::default();
        let mut line = String::new();
        let mut quiet_until = Instant::now();
        loop {
            let mut stops = self.clients.receive();
            let abandoned = !self.spec.detached && !self.clients.has_host();
            if self.signals.asked_to_end() || abandoned {
                stops.push(SWEEP_GRACE);
            }
            self.read_output(1);
            self.reap();
            let now = Instant::now();
            if self.report.finished() && self.report.ran_ms.is_none() {
                self.report.ran_ms = (now - self.started).as_millis().try_into().ok();
            }
            if self.report.tree_empty {
                return;
            }
            for grace in stops {
                self.report.stopped |= !self.report.finished();
                self.stopping.request(now, grace);
            }
            if self.advance_stop(now) == Some(Step::GiveUp) && abandoned {
                return;
            }
            self.save();

            let grew = std::mem::replace(&mut told.written, self.report.written);
            let due = grew != self.report.written && now >= quiet_until;
            if due || told != self.report {
                (told, line) = (self.report.clone(), self.report.encode());
                quiet_until = now + OUTPUT_NEWS_EVERY;
            } else {
                told.written = grew;
            }
            self.clients.send(&line);

            let news = (told != self.report).then(|| quiet_until.saturating_duration_since(now));
            let mut watches = self.clients.watches();
            watches.push(Watch::new(&self.signals.0, false));
            watches.extend(self.output.as_ref().map(|output| Watch::new(&output.source, false)));
            sys::wait(&mut watches, news.into_iter().chain(self.stopping.wait(now)).min());
        }
    }

    /// Reads until the source runs dry or `enough` bytes came, since a writer may never pause.
    fn read_output(&mut self, enough: usize) {
        let mut total = 0;
        while let Some(output) = self.output.as_mut().filter(|_| total < enough) {
            match output.source.read(&mut output.buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // A terminal ends with an error.
                Ok(0) | Err(_) => return self.end_output(),
                Ok(count) => {
                    if count >= FULL_PIPE && !std::mem::replace(&mut output.flooded, true) {
                        sys::enlarge_pipe(&output.source, FLOOD_PIPE_SIZE as i32);
                    }
                    output.capture.append(&output.buffer[..count]);
                    self.report.written = output.capture.written;
                    self.report.capture_error = output.capture.error;
                    total += count;
                }
            }
        }
    }

    fn end_output(&mut self) {
        if let Some(Output { source, capture, .. }) = self.output.take() {
            capture.finish(self.spec.detached);
            // Closing a terminal would hang up on a leader that has only closed its streams.
            if self.spec.terminal.is_some() {
                std::mem::forget(source);
            }
        }
        self.report.output_ended = true;
    }

    fn reap(&mut self) {
        let was_running = self.report.exit.is_none();
        loop {
            match sys::reap() {
                Reaped::Child { pid, status } if pid == self.report.leader => {
                    self.report.exit.get_or_insert(status);
                }
                Reaped::Child { .. } => {}
                Reaped::NoneYet => break,
                Reaped::NoChildren => {
                    self.report.tree_empty = true;
                    self.report.left.clear();
                    // Whoever still holds the pipe is not ours to wait for.
                    self.read_output(2 * FLOOD_PIPE_SIZE);
                    return self.end_output();
                }
            }
        }
        if was_running && self.report.exit.is_some() {
            // Nobody hears of the exit before what the leader wrote can be read.
            self.read_output(2 * FLOOD_PIPE_SIZE);
            self.report.left = self.name_members();
        }
    }

    fn name_members(&self) -> Vec<Identity> {
        let members = procfs::descendants(&[self.report.supervisor]);
        members.into_iter().take(MAX_NAMED).map(|member| member.id).collect()
    }

    fn advance_stop(&mut self, now: Instant) -> Option<Step> {
        let step = self.stopping.step(now)?;
        match step {
            Step::Send(signal) => self.signal_tree(signal),
            Step::GiveUp => {
                self.report.left = self.name_members();
                self.report.failed_stops += 1;
            }
        }
        Some(step)
    }

    fn signal_tree(&mut self, signal: Signal) {
        // Listed first, so that what a TERM handler starts gets its grace period too.
        let members = procfs::descendants(&[self.report.supervisor]);
        let send = |pid| signal.numbers().iter().all(|&number| sys::kill(pid, number) == 0);
        // The group's number is ours only until the leader is reaped.
        let group = self.report.exit.is_none().then_some(self.report.leader);
        let group = group.filter(|leader| send(-leader));
        let mut refusals = 0;
        for member in &members {
            if signal == Signal::Terminate && Some(member.group) == group {
                continue;
            }
            // Our children keep their pids until we reap them, so they need no pidfd.
            if member.parent == self.report.supervisor {
                refusals += usize::from(!send(member.id.pid));
            } else if let Err(error) = member.signal(signal) {
                refusals += usize::from(error.kind() == io::ErrorKind::PermissionDenied);
            }
        }
        if refusals > 0 && refusals == members.len() {
            self.stopping.refused();
        }
    }

    fn save(&mut self) {
        self.record.save(&self.report, self.spec.detached && self.report.finished());
    }

    fn leave(mut self) {
        self.end_output();
        self.save();
        self.clients.stop_listening();
        let line = self.report.encode();
        self.clients.send(&line);
        while self.clients.any_behind() {
            sys::wait(&mut self.clients.watches(), None);
            self.clients.receive();
            self.clients.send(&line);
        }
        if self.spec.temporary && !self.clients.has_host() {
            let _ = fs::remove_dir_all(&self.spec.dir);
        }
        // The host takes the end of its socket for our exit, so only the exit may close it.
        std::process::exit(0);
    }
}
