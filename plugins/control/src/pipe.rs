//! Windows: named pipes that only this user can open. `socket` has the same items.
//!
//! Pipes do not live in the file system, so an empty file in the directory lists each host.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use scopetree_host::HostId;
use scopetree_host::util::create_private_dir;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::windows::named_pipe::{ClientOptions, NamedPipeServer};
use tokio::sync::Mutex;
use windows_sys::Win32::Foundation::ERROR_PIPE_BUSY;

use super::pipe_security::{create_private, owner, server_pid, this_user};

/// A pipe is busy from one client's connection until the host offers the next.
const BUSY_PATIENCE: Duration = Duration::from_secs(2);
const RETRY_EVERY: Duration = Duration::from_millis(10);

/// Either end of a pipe.
pub(super) trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

pub(super) type Stream = Box<dyn Duplex>;

#[derive(Debug)]
pub(super) struct Directory(PathBuf);

impl Directory {
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        create_private_dir(path)?;
        Self::open(path)
    }

    pub(super) fn open(path: &Path) -> io::Result<Self> {
        fs::metadata(path).map(|_| Self(path.to_owned()))
    }

    /// The hosts that are listed here, dead ones too.
    pub(super) fn hosts(&self) -> io::Result<Vec<HostId>> {
        let host = |entry: io::Result<fs::DirEntry>| {
            Some(entry.ok()?.file_name().to_str()?.strip_suffix(".pipe")?.into())
        };
        Ok(fs::read_dir(&self.0)?.filter_map(host).collect())
    }

    pub(super) fn listen(&self, host: &HostId) -> io::Result<Listener> {
        let (address, listing) = self.names(host);
        // It is listed once it listens, so a listed pipe that is missing is a dead host's.
        let next = Mutex::new(create_private(&address, true)?);
        fs::write(&listing, "")?;
        Ok(Listener { next, address, listing })
    }

    /// The connection and the host's process id, or `None` if the host is gone. A dead host's
    /// listing is deleted.
    pub(super) async fn connect(&self, host: &HostId) -> io::Result<Option<(Stream, Option<i32>)>> {
        let (address, listing) = self.names(host);
        let give_up_at = Instant::now() + BUSY_PATIENCE;
        let is_busy = |error: &io::Error| error.raw_os_error() == Some(ERROR_PIPE_BUSY as i32);
        let pipe = loop {
            match ClientOptions::new().open(&address) {
                Ok(pipe) => break pipe,
                Err(error) if is_busy(&error) && Instant::now() < give_up_at => {
                    tokio::time::sleep(RETRY_EVERY).await;
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    let _ = fs::remove_file(listing);
                    return Ok(None);
                }
                Err(error) => return Err(error),
            }
        };
        // Anyone can take the name of a host that has died.
        let owner = owner(&pipe)?;
        if owner != this_user()? {
            let message = format!("it belongs to another user ({owner})");
            return Err(io::Error::new(ErrorKind::PermissionDenied, message));
        }
        let pid = server_pid(&pipe);
        Ok(Some((Box::new(pipe), pid)))
    }

    /// The host's pipe and its listing. An id may come from the store, and must not name others.
    fn names(&self, host: &HostId) -> (String, PathBuf) {
        let name = host.as_str().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        (format!(r"\\.\pipe\scopetree-{name}"), self.0.join(name + ".pipe"))
    }
}

/// Dropping it deletes the listing.
pub(super) struct Listener {
    /// The instance of the pipe that the next client gets.
    next: Mutex<NamedPipeServer>,
    address: String,
    listing: PathBuf,
}

impl Listener {
    pub(super) async fn accept(&self) -> io::Result<Stream> {
        let mut next = self.next.lock().await;
        let connected = next.connect().await;
        let taken = std::mem::replace(&mut *next, create_private(&self.address, false)?);
        connected.map(|()| Box::new(taken) as Stream)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.listing);
    }
}
