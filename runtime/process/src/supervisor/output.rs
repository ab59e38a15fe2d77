//! Moves a job's output from its pipe or terminal to the log.

use std::{
    fs::File,
    io::{self, Read},
};

use super::sys::{self, Watch};
use crate::shared::{capture::Capture, report::Report, spec::Spec};

const READ_SIZE: usize = 256 * 1024;
const FLOOD_PIPE_SIZE: usize = 1024 * 1024;
/// A pipe's usual size. A read this large means that the writer had to wait.
const FULL_PIPE: usize = 64 * 1024;

pub(super) struct Output {
    /// `None` once the output has ended.
    open: Option<(File, Capture)>,
    buffer: Vec<u8>,
    flooded: bool,
    is_terminal: bool,
    sync: bool,
}

impl Output {
    pub(super) fn new(source: File, capture: Capture, spec: &Spec) -> Self {
        sys::set_nonblocking(&source);
        Self {
            open: Some((source, capture)),
            buffer: vec![0; READ_SIZE],
            flooded: false,
            is_terminal: spec.terminal.is_some(),
            sync: spec.detached,
        }
    }

    pub(super) fn watch(&self) -> Option<Watch> {
        self.open.as_ref().map(|(source, _)| Watch::new(source, false))
    }

    pub(super) fn read_some(&mut self, report: &mut Report) {
        self.read(1, report);
    }

    /// Reads all that has been written so far.
    pub(super) fn drain(&mut self, report: &mut Report) {
        self.read(2 * FLOOD_PIPE_SIZE, report);
    }

    /// Reads until the source runs dry or `enough` bytes came, since a writer may never pause.
    fn read(&mut self, enough: usize, report: &mut Report) {
        let mut total = 0;
        while let Some((source, capture)) = self.open.as_mut().filter(|_| total < enough) {
            match source.read(&mut self.buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // A terminal ends with an error.
                Ok(0) | Err(_) => return self.end(report),
                Ok(count) => {
                    if count >= FULL_PIPE && !std::mem::replace(&mut self.flooded, true) {
                        sys::enlarge_pipe(source, FLOOD_PIPE_SIZE as i32);
                    }
                    capture.append(&self.buffer[..count]);
                    (report.written, report.capture_error) = (capture.written, capture.error);
                    total += count;
                }
            }
        }
    }

    pub(super) fn end(&mut self, report: &mut Report) {
        if let Some((source, capture)) = self.open.take() {
            capture.finish(self.sync);
            // Closing a terminal would hang up on a leader that has only closed its streams.
            if self.is_terminal {
                std::mem::forget(source);
            }
        }
        report.output_ended = true;
    }
}
