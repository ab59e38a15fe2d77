//! The latest report of a tree, kept on disk for a host that comes later.

use std::{
    fs::{self, File},
    io::{self, Seek, Write},
    path::Path,
};

use super::{
    files::create_private,
    layout::{LOG, STATUS},
    report::Report,
};

/// The file always has this size and is rewritten in place, so a full disk cannot refuse it.
const SIZE: usize = 2048;

#[derive(Debug, Default)]
pub(crate) struct Record {
    file: Option<File>,
    saved: Report,
}

impl Record {
    /// Takes the space. Without it the process still starts, since it may be what frees the disk.
    pub(crate) fn reserve(dir: &Path) -> Self {
        let mut file = create_private(&dir.join(STATUS)).ok();
        if let Some(file) = &mut file {
            let _ = file.write_all(&[b' '; SIZE]);
        }
        Self { file, saved: Report::default() }
    }

    /// Saves the report, unless only its count of output has changed.
    pub(crate) fn save(&mut self, report: &Report, sync: bool) {
        self.saved.written = report.written;
        let Some(file) = self.file.as_mut().filter(|_| self.saved != *report) else { return };
        self.saved.clone_from(report);
        let mut line = report.encode().into_bytes();
        // The list of processes comes last, and loses its end if it is too long.
        while line.len() > SIZE {
            line.truncate(line.iter().rposition(|byte| *byte == b' ').unwrap_or(0));
        }
        line.resize(SIZE, b' ');
        let _ = file.rewind().and_then(|()| file.write_all(&line));
        if sync {
            let _ = file.sync_data();
        }
    }

    pub(crate) fn read(dir: &Path) -> Option<Report> {
        Report::decode(&fs::read_to_string(dir.join(STATUS)).ok()?)
    }
}

/// Fails with `NotFound` if no process was started in `dir`. Its log may have been deleted since.
pub(crate) fn expect_a_process(dir: &Path) -> io::Result<()> {
    fs::metadata(dir.join(LOG)).or_else(|_| fs::metadata(dir.join(STATUS))).map(drop)
}
