use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::process::Command;

use crate::{Running, eventually};

/// A run whose stdout and stderr are a pseudo-terminal.
#[derive(Debug)]
pub struct Terminal {
    /// The process.
    pub run: Running,
    keys: File,
    shown: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Terminal {
    /// Starts a [`Sandbox`](crate::Sandbox)'s command on a terminal that is `columns` wide.
    pub fn start(mut command: Command, columns: u16) -> Self {
        let ours = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        rustix::io::fcntl_setfd(&ours, rustix::io::FdFlags::CLOEXEC).unwrap();
        grantpt(&ours).and_then(|()| unlockpt(&ours)).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let theirs = rustix::fs::open(ptsname(&ours, Vec::new()).unwrap(), flags, Mode::empty());
        let theirs = theirs.unwrap();
        let size = Winsize { ws_row: 24, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        tcsetwinsize(&theirs, size).unwrap();
        command.env("TERM", "xterm").stdout(theirs.try_clone().unwrap()).stderr(theirs);

        let (run, keys) = (Running::start(&mut command), File::from(ours));
        let (shown, reader) = collect(keys.try_clone().unwrap());
        Self { run, keys, shown, reader }
    }

    /// All that has been written to the terminal, escape sequences included.
    pub fn shown(&self) -> String {
        String::from_utf8_lossy(&self.shown.lock().unwrap()).into_owned()
    }

    /// Waits until `text` has been written `times` times.
    pub async fn until(&self, text: &str, times: usize) {
        eventually(text, || (self.shown().matches(text).count() >= times).then_some(())).await;
    }

    /// Types `keys`.
    pub fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for the exit, which must be with `code`, and returns all that was shown.
    pub async fn finish(mut self, code: i32) -> String {
        let exit = self.run.exit_code().await;
        eventually("the terminal to close", || self.reader.is_finished().then_some(())).await;
        assert_eq!(exit, Some(code), "{}", self.shown());
        self.shown()
    }
}

/// Reads `source` to its end on a thread.
pub(crate) fn collect(
    mut source: impl Read + Send + 'static,
) -> (Arc<Mutex<Vec<u8>>>, JoinHandle<()>) {
    let all = Arc::<Mutex<Vec<u8>>>::default();
    let collected = all.clone();
    let reader = std::thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = source.read(&mut buffer) {
            collected.lock().unwrap().extend(&buffer[..count]);
        }
    });
    (all, reader)
}
