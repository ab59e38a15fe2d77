//! A system whose processes cannot be listed.

use std::io;

use super::{Entry, Signal};

pub(super) fn pids() -> io::Result<Vec<i32>> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(super) fn read(_: i32) -> io::Result<Option<Entry>> {
    Ok(None)
}

pub(super) fn signal(entry: &Entry, signal: Signal) -> io::Result<()> {
    entry.check_and_signal(signal)
}

pub(crate) fn pid_space() -> Option<String> {
    None
}
