//! The supervisor: one small process above each job.
//!
//! It holds the [`Tree`] together, captures the output, carries out stops, and sweeps the tree when
//! the host's end of its socket closes, which also happens when the host is killed.
//!
//! It is started with that socket as stdin, and the two [`Ends`] as stdout and stderr.

mod clients;
mod output;
mod signals;
mod sys;
mod tree;

use std::{
    fs, io,
    os::unix::net::UnixStream,
    time::{Duration, Instant},
};

use self::{
    clients::Clients,
    output::Output,
    signals::Signals,
    tree::{StartError, Tree},
};
use crate::shared::{
    capture::Capture,
    record::Record,
    report::{MAX_NAMED, Report},
    spec::{Ends, Spec},
    stopping::{Step, Stopping},
    table::{self, Entry},
};

/// The grace period when the host has died, or the supervisor is told to end.
const SWEEP_GRACE: Duration = Duration::from_millis(500);
/// News of more output, and of nothing else, goes out at most this often.
const OUTPUT_NEWS_EVERY: Duration = Duration::from_millis(10);

#[allow(dead_code, reason = "the library compiles this module only to lint it")]
pub(crate) fn main() -> io::Result<()> {
    sys::close_inherited();
    #[cfg(target_os = "linux")]
    sys::set_name();
    let signals = Signals::catch()?;
    let host = UnixStream::from(sys::take_stream(io::stdin())?);
    let spec = Spec::read(&host).ok_or(io::ErrorKind::InvalidData)?;
    let has_output = spec.stdout_piped || spec.terminal.is_some();
    let ends = Ends {
        output: has_output.then(|| sys::take_stream(io::stdout())).transpose()?,
        input: spec.stdin_piped.then(|| sys::take_stream(io::stderr())).transpose()?,
    };
    // A detached supervisor is not the host's child, so the host has nothing left to reap.
    if spec.detached && sys::fork()? != 0 {
        std::process::exit(0);
    }

    let now = Instant::now();
    let mut supervisor = Supervisor {
        spec,
        signals,
        clients: Clients::new(host),
        record: Record::default(),
        report: Report { supervisor: std::process::id().cast_signed(), ..Report::default() },
        stopping: Stopping::No,
        started: now,
        next_census: now,
        census_pause: Duration::ZERO,
    };
    if let Some((mut tree, mut output)) = supervisor.start(ends) {
        supervisor.watch(&mut *tree, &mut output);
        output.end(&mut supervisor.report);
    }
    supervisor.leave();
    Ok(())
}

struct Supervisor {
    spec: Spec,
    signals: Signals,
    clients: Clients,
    record: Record,
    report: Report,
    stopping: Stopping,
    started: Instant,
    next_census: Instant,
    census_pause: Duration,
}

impl Supervisor {
    /// If it fails, the report says why.
    fn start(&mut self, ends: Ends) -> Option<(Box<dyn Tree>, Output)> {
        let code = |error: io::Error| error.raw_os_error().or(Some(0));
        let (spec, report) = (&self.spec, &mut self.report);
        let capture = Capture::create(&spec.dir, spec.limit);
        let capture = capture.map_err(|error| report.log_error = code(error)).ok()?;
        if spec.detached {
            // Only a detached process cannot do without: nobody could ever stop it.
            self.clients.listen(&spec.dir).map_err(|error| report.log_error = code(error)).ok()?;
            // The next host may have looked before there was a socket, and taken the job for lost.
            if self.clients.host_has_hung_up() {
                return None;
            }
        }
        if !spec.temporary {
            self.record = Record::reserve(&spec.dir);
        }
        let started = spec.connect(ends).map_err(StartError::Launch);
        let started =
            started.and_then(|(streams, source)| Ok((tree::start(spec, streams)?, source)));
        let (tree, source) = started
            .map_err(|error| match error {
                StartError::Refused(error) => report.refusal = code(error),
                StartError::Launch(error) => report.launch_error = code(error),
            })
            .ok()?;

        // Done while the leader starts up, and still before anyone hears of it.
        if !spec.detached && !spec.temporary {
            let _ = self.clients.listen(&spec.dir);
        }
        tree.introduce(report);
        // The host need not wait for the rest.
        self.clients.send(&report.encode());
        report.left.extend(Entry::read(report.leader).map(|leader| leader.id));
        report.keeper = Entry::read(report.supervisor).map(|own| own.id);
        report.pid_space = table::pid_space();
        let output = Output::new(source, capture, spec);
        self.census_soon(&*tree);
        Some((tree, output))
    }

    /// Runs until the tree is empty, or nobody is left to care about what cannot be stopped.
    fn watch(&mut self, tree: &mut dyn Tree, output: &mut Output) {
        let mut told = Report::default();
        let mut line = String::new();
        let mut quiet_until = Instant::now();
        loop {
            let mut stops = self.clients.receive();
            let abandoned = !self.spec.detached && !self.clients.has_host();
            if self.signals.asked_to_end() || abandoned {
                stops.push(SWEEP_GRACE);
            }
            self.look(tree, output);
            if self.report.tree_empty {
                return;
            }
            let now = Instant::now();
            for grace in stops {
                self.report.stopped |= !self.report.finished();
                self.stopping.request(now, grace);
            }
            if self.advance_stop(tree, now) == Some(Step::GiveUp) && abandoned {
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

            let news = (told != self.report).then_some(quiet_until);
            let timers = news.into_iter().chain([self.next_census]);
            let waits = timers.map(|timer| timer.saturating_duration_since(now));
            let mut watches = self.clients.watches();
            watches.extend(
                [Some(self.signals.watch()), output.watch(), tree.watch()].into_iter().flatten(),
            );
            sys::wait(&mut watches, waits.chain(self.stopping.wait(now)).min());
        }
    }

    /// Brings the report's three facts up to date.
    fn look(&mut self, tree: &mut dyn Tree, output: &mut Output) {
        let before = (self.report.exit, self.report.output_ended);
        output.read_some(&mut self.report);
        self.report.exit = tree.exit();
        if self.report.exit != before.0 {
            // Nobody hears of the exit before what the leader wrote can be read.
            output.drain(&mut self.report);
        }
        let changed = before != (self.report.exit, self.report.output_ended);
        if changed {
            self.census_soon(tree);
        }
        let due = (changed && self.report.exit.is_some()) || Instant::now() >= self.next_census;
        if due && !tree.is_empty() {
            self.take_census(tree);
        }
        if tree.is_empty() {
            self.report.tree_empty = true;
            self.report.left.clear();
            // Whoever still holds the pipe is not ours to wait for.
            output.drain(&mut self.report);
            output.end(&mut self.report);
        }
        if self.report.finished() && self.report.ran_ms.is_none() {
            self.report.ran_ms = self.started.elapsed().as_millis().try_into().ok();
        }
    }

    fn take_census(&mut self, tree: &mut dyn Tree) {
        self.report.left = tree.members().into_iter().take(MAX_NAMED).map(|m| m.id).collect();
        self.census_pause = tree.census_pauses().1.min(self.census_pause * 2);
        self.next_census = Instant::now() + self.census_pause;
    }

    fn census_soon(&mut self, tree: &dyn Tree) {
        self.census_pause = tree.census_pauses().0;
        self.next_census = Instant::now() + self.census_pause;
    }

    fn advance_stop(&mut self, tree: &mut dyn Tree, now: Instant) -> Option<Step> {
        let step = self.stopping.step(now)?;
        match step {
            Step::Send(signal) => {
                if !tree.signal(signal) {
                    self.stopping.refused();
                }
                self.census_soon(tree);
            }
            Step::GiveUp => {
                self.take_census(tree);
                self.report.failed_stops += u64::from(!tree.is_empty());
            }
        }
        Some(step)
    }

    fn save(&mut self) {
        self.record.save(&self.report, self.spec.detached && self.report.finished());
    }

    fn leave(mut self) {
        self.report.output_ended = true;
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
