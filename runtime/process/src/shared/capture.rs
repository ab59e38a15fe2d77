//! Writes output to a capped log. The numbered rules are those of [`super::layout`].

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use super::{
    files::{self, DISK_FULL, create_private},
    layout::{LOG, Part},
};

const TAIL_FILES: usize = 4;
/// On a full disk, the head gives back half of itself up to this, and tail files are this small.
const MOST_GIVEN_BACK: u64 = 8 * 1024 * 1024;
const SMALL_TAIL: u64 = 16 * 1024;
/// A disk counts as full once less than an eighth of it, and less than this, is free.
const MOST_LEFT_FREE: u64 = 64 * 1024 * 1024;
/// The free space is looked at once a log has this size, and then at these steps.
const FIRST_SPACE_CHECK: u64 = 64 * 1024;
const SPACE_CHECK_EVERY: u64 = 512 * 1024;

/// Never fails once created: what the disk refuses is counted as dropped.
#[derive(Debug)]
pub(crate) struct Capture {
    dir: PathBuf,
    head: File,
    head_limit: u64,
    tail_limit: u64,
    /// Where each tail file starts, oldest first.
    tails: VecDeque<u64>,
    newest: Option<File>,
    next_space_check: u64,
    /// Bytes seen so far, kept or not.
    pub(crate) written: u64,
    /// The OS's code for the first write that failed.
    pub(crate) error: Option<i32>,
}

fn is_full_disk(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl Capture {
    pub(crate) fn create(dir: &Path, limit: u64) -> io::Result<Self> {
        let head = create_private(&dir.join(LOG))?;
        // Only followers in other processes need it.
        files::lock(&head);
        Ok(Self {
            dir: dir.to_owned(),
            head,
            head_limit: limit / 2,
            tail_limit: (limit / 2 / TAIL_FILES as u64).max(1),
            tails: VecDeque::new(),
            newest: None,
            next_space_check: FIRST_SPACE_CHECK,
            written: 0,
            error: None,
        })
    }

    pub(crate) fn append(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            match self.write_some(bytes) {
                Ok(count) => {
                    self.written += count as u64;
                    bytes = &bytes[count..];
                }
                Err(error) if self.error.is_none() && is_full_disk(&error) => {
                    self.error = error.raw_os_error().or(Some(0));
                    self.make_room();
                }
                Err(error) => return self.skip(bytes.len(), &error),
            }
        }
    }

    /// A log that kept the disk full would lose its own end, and keep a store on the same disk
    /// from recording this job or starting the one that cleans up.
    fn make_room(&mut self) {
        self.tail_limit = self.tail_limit.min(SMALL_TAIL);
        if let Ok(length) = self.head.metadata().map(|head| head.len()) {
            let _ = self.head.set_len(length - (length / 2).min(MOST_GIVEN_BACK));
        }
    }

    /// Fails as a full disk does if `bytes` more would take the room that is left for others.
    fn check_space(&self, bytes: u64) -> io::Result<()> {
        match files::space(&self.dir) {
            // Some file systems report no size at all.
            Some((free, size)) if size > 0 && free < bytes + MOST_LEFT_FREE.min(size / 8) => {
                Err(io::Error::from_raw_os_error(DISK_FULL))
            }
            _ => Ok(()),
        }
    }

    fn write_some(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.error.is_none() && self.written >= self.next_space_check {
            self.next_space_check = self.written + SPACE_CHECK_EVERY;
            self.check_space(0)?;
        }
        let end = self.tails.back().map_or(self.head_limit, |start| start + self.tail_limit);
        if self.written >= end || (self.error.is_some() && self.newest.is_none()) {
            self.start_tail()?;
            return Ok(0);
        }
        let room = usize::try_from(end - self.written).unwrap_or(usize::MAX);
        let file = self.newest.as_mut().unwrap_or(&mut self.head);
        match file.write(&bytes[..bytes.len().min(room)])? {
            0 => Err(io::ErrorKind::WriteZero.into()),
            count => Ok(count),
        }
    }

    /// Leaves a gap. A new tail file records it, since a name needs no room for data.
    fn skip(&mut self, count: usize, error: &io::Error) {
        self.error = self.error.or(error.raw_os_error()).or(Some(0));
        if self.newest.as_ref().is_some_and(|file| file.metadata().is_ok_and(|m| m.len() == 0))
            && let Some(start) = self.tails.pop_back()
        {
            let _ = fs::remove_file(self.path(Part::Tail { start }));
        }
        self.written += count as u64;
        let _ = self.start_tail();
    }

    fn start_tail(&mut self) -> io::Result<()> {
        self.newest = None;
        self.newest = Some(create_private(&self.path(Part::Tail { start: self.written }))?);
        self.tails.push_back(self.written);
        if self.tails.len() > TAIL_FILES
            && let Some(start) = self.tails.pop_front()
        {
            let _ = fs::remove_file(self.path(Part::Tail { start }));
        }
        Ok(())
    }

    /// Ends the log. If joining its files fails at any point, it is still readable.
    pub(crate) fn finish(mut self, sync: bool) {
        if self.error.is_none() {
            let _ = self.join_tail();
        }
        if sync {
            let _ = self.head.sync_data();
        }
        files::unlock(self.head);
    }

    /// Rule 4.
    fn join_tail(&mut self) -> io::Result<()> {
        let Some(&start) = self.tails.front() else { return Ok(()) };
        create_private(&self.path(Part::Seam { head: self.head_limit, start }))?;
        while let Some(start) = self.tails.pop_front() {
            let path = self.path(Part::Tail { start });
            let (mut tail, length) = (File::open(&path)?, self.head.metadata()?.len());
            self.check_space(tail.metadata()?.len())?;
            io::copy(&mut tail, &mut self.head).inspect_err(|_| drop(self.head.set_len(length)))?;
            fs::remove_file(path)?;
        }
        Ok(())
    }

    fn path(&self, part: Part) -> PathBuf {
        self.dir.join(part.name())
    }
}
