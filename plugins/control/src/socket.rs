//! Unix sockets in a directory that only this user can enter.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use scopetree_host::HostId;
use scopetree_host::util::create_private_dir;
use tokio::net::{UnixListener, UnixStream};

pub(super) type Stream = UnixStream;

const PRIVATE: u32 = 0o700;
/// The shortest limit on a socket's path among Unix systems.
const ADDRESS_BYTES: usize = 103;

#[derive(Debug)]
pub(super) struct Directory {
    path: PathBuf,
    handle: File,
}

impl Directory {
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        create_private_dir(path)?;
        let directory = Self::open(path)?;
        directory.handle.set_permissions(fs::Permissions::from_mode(PRIVATE))?;
        Ok(directory)
    }

    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        require_same_user(handle.metadata()?.uid())?;
        Ok(Self { path: path.to_owned(), handle })
    }

    /// The hosts that have a socket here, dead ones too.
    pub(super) fn hosts(&self) -> io::Result<Vec<HostId>> {
        let host = |entry: io::Result<fs::DirEntry>| {
            Some(entry.ok()?.file_name().to_str()?.strip_suffix(".sock")?.into())
        };
        Ok(fs::read_dir(&self.path)?.filter_map(host).collect())
    }

    pub(super) fn listen(&self, host: &HostId) -> io::Result<Listener> {
        // It gets its name once it listens, so a named socket that refuses is a dead host's.
        let draft = format!("{host}.new");
        let socket = UnixListener::bind(self.address(&draft))?;
        let mut listener = Listener { socket, path: self.path.join(draft) };
        fs::set_permissions(&listener.path, fs::Permissions::from_mode(0o600))?;
        let path = self.path.join(socket_name(host));
        fs::rename(&listener.path, &path)?;
        listener.path = path;
        Ok(listener)
    }

    /// The connection and the host's process id, or `None` if the host is gone. A dead host's
    /// socket is deleted.
    pub(super) async fn connect(&self, host: &HostId) -> io::Result<Option<(Stream, Option<i32>)>> {
        let name = socket_name(host);
        let stream = match UnixStream::connect(self.address(&name)).await {
            Ok(stream) => stream,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                let _ = fs::remove_file(self.path.join(name));
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        let peer = stream.peer_cred()?;
        require_same_user(peer.uid())?;
        // A process in another namespace shows as 0.
        Ok(Some((stream, peer.pid().filter(|pid| *pid > 0))))
    }

    fn address(&self, name: &str) -> PathBuf {
        let path = self.path.join(name);
        if cfg!(target_os = "linux") && path.as_os_str().len() > ADDRESS_BYTES {
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&self.handle);
            return format!("/proc/self/fd/{descriptor}/{name}").into();
        }
        path
    }
}

/// Dropping it deletes the socket.
pub(super) struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

impl Listener {
    /// The next connection from this user. Anyone else's is closed unread.
    pub(super) async fn accept(&self) -> io::Result<Stream> {
        loop {
            let (stream, _) = self.socket.accept().await?;
            if stream.peer_cred().and_then(|peer| require_same_user(peer.uid())).is_ok() {
                return Ok(stream);
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// An id may come from the store, and must not name a file elsewhere.
fn socket_name(host: &HostId) -> String {
    format!("{}.sock", host.as_str().replace('/', "_"))
}

fn require_same_user(uid: u32) -> io::Result<()> {
    if uid == rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    Err(io::Error::new(ErrorKind::PermissionDenied, format!("it belongs to another user ({uid})")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_user_is_accepted() {
        let me = rustix::process::geteuid().as_raw();
        assert!(require_same_user(me).is_ok());
        assert_eq!(require_same_user(me ^ 1).unwrap_err().kind(), ErrorKind::PermissionDenied);
    }
}
