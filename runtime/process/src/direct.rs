//! Follows a tree from the host itself, with no supervisor: a process group, or a Job Object.

use std::{
    io,
    time::{Duration, Instant},
};

use crate::{
    SpawnError,
    output::Dir,
    process::Link,
    shared::{
        capture::Capture,
        record::Record,
        report::{MAX_NAMED, Report},
        stopping::{Step, Stopping},
    },
    sys::Tree,
};

/// Nothing portable announces that a tree has emptied, so it is looked at: soon after any
/// event, then less and less often.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const SLOWEST_LOOK: Duration = Duration::from_millis(250);
/// More than a pipe holds.
const DRAIN: usize = 2 * 1024 * 1024;

pub(crate) struct Direct {
    tree: Tree,
    capture: Option<Capture>,
    record: Record,
    report: Report,
    stopping: Stopping,
    started: Instant,
}

impl Direct {
    /// Makes the log, and then the tree.
    pub(crate) fn start(
        dir: &Dir,
        limit: u64,
        launch: impl FnOnce() -> Result<Tree, SpawnError>,
    ) -> Result<Box<Self>, SpawnError> {
        let capture = Capture::create(dir.path(), limit)
            .map_err(|error| SpawnError::Log { path: dir.path().to_owned(), error })?;
        let mut record = match dir {
            Dir::Kept(dir) => Record::reserve(dir),
            Dir::Temporary(_) => Record::default(),
        };
        let tree = launch()?;
        let report = tree.first_report();
        record.save(&report, false);
        let (stopping, started) = (Stopping::No, Instant::now());
        Ok(Box::new(Self { tree, capture: Some(capture), record, report, stopping, started }))
    }

    pub(crate) async fn run(mut self: Box<Self>, mut link: Link) {
        let mut pause = FIRST_LOOK;
        let mut next_look = tokio::time::Instant::now();
        while !self.report.tree_empty {
            link.reports.send_if_modified(|told| {
                let changed = *told != self.report;
                told.clone_from(&self.report);
                changed
            });
            tokio::select! {
                () = self.tree.readable(), if self.capture.is_some() => {
                    self.read(1, Tree::read_when_ready);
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

    fn drain(&mut self) {
        self.read(DRAIN, Tree::read_now);
    }

    fn read(&mut self, enough: usize, read: impl Fn(&Tree, &mut [u8]) -> io::Result<usize>) {
        let (mut buffer, mut total) = ([0; 64 * 1024], 0);
        while let Some(capture) = self.capture.as_mut().filter(|_| total < enough) {
            match read(&self.tree, &mut buffer) {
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
            self.report.exit = self.tree.exit();
            self.drain();
            if self.report.exit.is_some() {
                self.name_members();
            }
        }
        if self.tree.release_if_empty() {
            self.drain();
            self.end_output();
            self.report.tree_empty = true;
            self.report.left.clear();
        }
        if self.report.finished() && self.report.ran_ms.is_none() {
            self.report.ran_ms = self.started.elapsed().as_millis().try_into().ok();
        }
    }

    fn name_members(&mut self) {
        self.report.left = self.tree.members();
        self.report.left.truncate(MAX_NAMED);
    }

    fn advance_stop(&mut self) {
        match self.stopping.step(Instant::now()).filter(|_| !self.report.tree_empty) {
            Some(Step::Send(signal)) => self.tree.signal(signal),
            Some(Step::GiveUp) => {
                self.name_members();
                self.report.failed_stops += 1;
            }
            None => {}
        }
    }
}
