//! A question to the person at the terminal. It works although the prompt was piped to stdin.

use std::fs::File;
use std::io::{self, Read, Write};
use std::time::Duration;

use super::{LAST_LINE, LastLine, make_room};

/// A blocking read could not be cancelled, and would take the next question's answer.
const POLL: Duration = Duration::from_millis(30);

pub(crate) struct Keyboard(File);

impl Keyboard {
    /// `None` unless stderr is a terminal that this process may read from.
    #[cfg(unix)]
    pub(crate) fn open() -> Option<Self> {
        use rustix::fs::{Mode, OFlags};
        use rustix::termios::{QueueSelector, tcflush, tcgetpgrp, ttyname};

        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let name = ttyname(io::stderr(), Vec::new()).ok()?;
        // After `su`, the terminal belongs to another user, and opens only as `/dev/tty`.
        let terminal = rustix::fs::open(name, flags, Mode::empty())
            .or_else(|_| rustix::fs::open("/dev/tty", flags, Mode::empty()))
            .ok()?;
        // A read from the background would suspend the whole host.
        if tcgetpgrp(&terminal).is_ok_and(|group| group != rustix::process::getpgrp()) {
            return None;
        }
        // What was typed before the question is no answer to it.
        tcflush(&terminal, QueueSelector::IFlush).ok()?;
        Some(Self(terminal.into()))
    }

    #[cfg(not(unix))]
    pub(crate) fn open() -> Option<Self> {
        None
    }

    /// Shows `question` on stderr, and returns the line that is typed.
    pub(crate) async fn ask(&mut self, question: String) -> io::Result<String> {
        let question = format!("{}{question}", make_room());
        *LAST_LINE.lock() = LastLine::Question;
        tokio::task::spawn_blocking(move || io::stderr().write_all(question.as_bytes())).await??;
        let mut line = [0; 4096];
        loop {
            match self.0.read(&mut line) {
                Ok(count) => {
                    if line[..count].ends_with(b"\n") {
                        *LAST_LINE.lock() = LastLine::Empty;
                    }
                    return Ok(String::from_utf8_lossy(&line[..count]).into_owned());
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    tokio::time::sleep(POLL).await;
                }
                Err(error) => return Err(error),
            }
        }
    }
}
