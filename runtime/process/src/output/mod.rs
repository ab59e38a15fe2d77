//! Reads a process's captured output.

mod text;
mod view;

use std::{
    fs::{File, TryLockError},
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tempfile::TempDir;
use tokio::sync::watch;

pub use self::text::render;
use self::{
    text::{LONGEST_SEQUENCE, whole},
    view::View,
};
use crate::shared::{layout::LOG, report::Report};

/// How often a log that another process writes is looked at.
const FOLLOW_EVERY: Duration = Duration::from_millis(50);
/// How many bytes a read may go through to fill its text, when most of them render to nothing.
const MAX_SCAN: usize = 512 * 1024;

/// The captured output of a process: stdout and stderr in the order that they were written.
///
/// A cursor is a byte offset into everything that the process wrote. Reads consume nothing. Past
/// the [limit](crate::Command::output_limit), the start and the end are kept, and a cursor into the
/// dropped middle reads on from the next byte that is kept.
///
/// The bytes live in files, which each read opens and closes, so a handle holds no descriptor and
/// no buffer. Reads block for as long as the file system takes, normally microseconds.
#[derive(Clone, Debug)]
pub struct Output {
    dir: Arc<Dir>,
    reports: Option<watch::Receiver<Report>>,
}

#[derive(Debug)]
pub(crate) enum Dir {
    Kept(PathBuf),
    Temporary(TempDir),
}

impl Dir {
    pub(crate) fn path(&self) -> &Path {
        match self {
            Self::Kept(path) => path,
            Self::Temporary(dir) => dir.path(),
        }
    }
}

/// A piece of an [`Output`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chunk<T> {
    /// The bytes, or their text.
    pub data: T,
    /// The offset of the first byte. It lies past the cursor if bytes there were dropped.
    pub start: u64,
    /// Where to read on from.
    pub next_cursor: u64,
    /// Whether a read from there would give something now.
    pub more: bool,
    /// How many bytes of the whole output have been dropped so far.
    pub dropped_bytes: u64,
}

impl Output {
    /// The output in a [`log_dir`](crate::Command::log_dir), whichever process writes or wrote it.
    pub fn open(dir: impl Into<PathBuf>) -> Self {
        Self { dir: Arc::new(Dir::Kept(dir.into())), reports: None }
    }

    pub(crate) fn live(dir: Dir, reports: watch::Receiver<Report>) -> Self {
        Self { dir: Arc::new(dir), reports: Some(reports) }
    }

    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// A plain file of raw output. While the output lasts it holds the first half of the limit;
    /// after that, all that was kept.
    pub fn path(&self) -> PathBuf {
        self.dir().join(LOG)
    }

    /// Whether nothing more will be written.
    pub fn has_ended(&self) -> bool {
        if self.reports.as_ref().is_some_and(|reports| reports.borrow().output_ended) {
            return true;
        }
        if self.reports.as_ref().is_some_and(|reports| reports.has_changed().is_ok()) {
            return false;
        }
        let locked = |log: File| matches!(log.try_lock_shared(), Err(TryLockError::WouldBlock));
        !File::open(self.path()).is_ok_and(locked)
    }

    /// How many bytes the process has written, dropped ones included: the cursor of the end.
    pub fn written(&self) -> io::Result<u64> {
        Ok(self.reading()?.end)
    }

    /// Waits until more than `written` bytes have been written, or the output has ended. Returns
    /// the new count, so an unchanged one means the end. Cancel safe.
    pub async fn wait_past(&self, written: u64) -> io::Result<u64> {
        if let Some(mut reports) = self.reports.clone()
            && let Ok(report) = reports.wait_for(|r| r.written > written || r.output_ended).await
            && report.written > written
        {
            return Ok(report.written);
        }
        loop {
            let Reading { end, ended, .. } = self.reading()?;
            if end > written || ended {
                return Ok(end);
            }
            tokio::time::sleep(FOLLOW_EVERY).await;
        }
    }

    /// Up to `max_bytes` of raw output from `cursor`, but at least one byte if there is one.
    pub fn read_bytes(&self, cursor: u64, max_bytes: usize) -> io::Result<Chunk<Vec<u8>>> {
        let reading = self.reading()?;
        let (start, run) = reading.locate(cursor);
        let span = start..run.end.min(start.saturating_add(max_bytes.max(1) as u64));
        Ok(reading.chunk(reading.view.read(span.clone())?, span, reading.end))
    }

    /// Up to `max_bytes` of [rendered](render) text from `cursor`, but at least one character.
    ///
    /// No character or escape sequence is cut; one that is half written waits for the next read.
    pub fn read(&self, cursor: u64, max_bytes: usize) -> io::Result<Chunk<String>> {
        let reading = self.reading()?;
        let (start, run) = reading.locate(cursor);
        let (start, end) = (reading.character_from(start, &run)?, reading.readable_end(&run)?);
        let available = end.saturating_sub(start);
        let (text, span) = reading.fit(max_bytes, available, |length| {
            Ok(start..if length == available {
                end.max(start)
            } else {
                reading.cut(start, length)?
            })
        })?;
        Ok(reading.chunk(text, span, if run.end == reading.end { end } else { reading.end }))
    }

    /// Like [`read`](Self::read), but if not all from `cursor` on fits, gives the end of it.
    pub fn read_tail(&self, cursor: u64, max_bytes: usize) -> io::Result<Chunk<String>> {
        let reading = self.reading()?;
        let run = reading.runs.iter().rfind(|run| !run.is_empty()).cloned().unwrap_or(0..0);
        let end = reading.readable_end(&run)?;
        let first = reading.character_from(cursor.clamp(run.start, end), &run)?.min(end);
        let (text, span) = reading.fit(max_bytes, end - first, |length| {
            Ok(reading.cut(first, end - first - length)?..end)
        })?;
        let end = if run.end == reading.end { end } else { reading.end };
        Ok(reading.chunk(text, span.start..end, end))
    }

    fn reading(&self) -> io::Result<Reading> {
        // Asked first: if it had ended by then, the view is complete.
        let ended = self.has_ended();
        let view = View::open(self.dir()).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot read {}: {error}", self.path().display()))
        })?;
        let mut runs = view.runs();
        let told = self.reports.as_ref().filter(|_| ended).map_or(0, |r| r.borrow().written);
        let mut end = runs.last().map_or(0, |run| run.end);
        // A disk that is full may not even take the name that records a gap.
        if told > end {
            end = told;
            runs.push(end..end);
        }
        Ok(Reading { view, runs, end, ended })
    }
}

/// One read's look at the log.
struct Reading {
    view: View,
    runs: Vec<Range<u64>>,
    end: u64,
    ended: bool,
}

impl Reading {
    /// The first kept offset from `cursor` on, and its run.
    fn locate(&self, cursor: u64) -> (u64, Range<u64>) {
        let run = self.runs.iter().find(|run| cursor < run.end).or(self.runs.last());
        let run = run.cloned().unwrap_or(0..0);
        (cursor.clamp(run.start, run.end), run)
    }

    /// Moves on past the rest of a character that began before `at`.
    fn character_from(&self, at: u64, run: &Range<u64>) -> io::Result<u64> {
        let before = self.view.read(at.saturating_sub(3).max(run.start)..at)?;
        let after_gap = run.start > 0 && at == run.start;
        if !after_gap && whole(&before) == before.len() {
            return Ok(at);
        }
        let after = self.view.read(at..run.end.min(at + 3))?;
        Ok(at + after.iter().take_while(|byte| **byte & 0xc0 == 0x80).count() as u64)
    }

    /// The last place to cut at that is no further than `length` from `start`.
    fn cut(&self, start: u64, length: u64) -> io::Result<u64> {
        let near = start + length.saturating_sub(LONGEST_SEQUENCE as u64);
        Ok(near + whole(&self.view.read(near..start + length)?) as u64)
    }

    /// Where a run's text ends: before anything unfinished, unless it is the output's true end.
    fn readable_end(&self, run: &Range<u64>) -> io::Result<u64> {
        if self.ended && run.end == self.end {
            return Ok(run.end);
        }
        self.cut(run.start, run.end - run.start)
    }

    /// Finds a length of raw output whose text fits `max_bytes`, and fills much of it.
    fn fit(
        &self,
        max_bytes: usize,
        available: u64,
        span_of: impl Fn(u64) -> io::Result<Range<u64>>,
    ) -> io::Result<(String, Range<u64>)> {
        let attempt = |length| {
            let span = span_of(length)?;
            io::Result::Ok((render(&self.view.read(span.clone())?), span))
        };
        let mut length = available.min(max_bytes as u64);
        let mut best = attempt(length)?;
        // Bytes that are not UTF-8 grow when they are replaced.
        while best.0.len() > max_bytes && length > 0 {
            let shorter = u128::from(length) * max_bytes as u128 / best.0.len() as u128;
            length = shorter as u64;
            best = attempt(length)?;
        }
        // Progress must be made, however little room there is.
        while best.1.is_empty() && length < available {
            length += 1;
            best = attempt(length)?;
        }
        // Colour and progress bars shrink.
        while best.0.len() < max_bytes && length < available.min(MAX_SCAN as u64) {
            length = available.min(length.max(1) * 4);
            match attempt(length)? {
                longer if longer.0.len() <= max_bytes => best = longer,
                _ => break,
            }
        }
        Ok(best)
    }

    /// `readable` is how far a later read could get.
    fn chunk<T>(&self, data: T, span: Range<u64>, readable: u64) -> Chunk<T> {
        let kept: u64 = self.runs.iter().map(|run| run.end - run.start).sum();
        // The stump of a character before a gap can never be read as text, so step over it.
        let next_cursor = match self.runs.iter().find(|run| run.contains(&span.end)) {
            Some(run) if span.is_empty() && run.end < self.end => run.end,
            _ => span.end,
        };
        let (more, dropped_bytes) = (next_cursor < readable, self.end - kept);
        Chunk { data, start: span.start, next_cursor, more, dropped_bytes }
    }
}
