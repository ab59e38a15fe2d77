//! A host is alive while it holds the lock on its file. The kernel lets go when the process ends,
//! however it ends, and no process id is involved. Programs that it runs do not inherit the file.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind::NotFound};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use scopetree_host::HostId;
use scopetree_host::util::create_private_dir;

use crate::open::create_private_file;

#[derive(Debug)]
pub(crate) struct Hosts {
    dir: PathBuf,
    joined: Mutex<HashMap<HostId, File>>,
}

impl Hosts {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self { dir, joined: Mutex::default() }
    }

    pub(crate) fn join(&self, host: &HostId) -> io::Result<()> {
        create_private_dir(&self.dir)?;
        let path = self.path(host);
        while !self.joined.lock().contains_key(host) {
            if is_locked(&path)? {
                return Err(io::Error::other(format!("{host} has already joined elsewhere")));
            }
            remove(&path)?;
            let file = create_private_file(&path)?;
            file.lock()?;
            // A sweep may have taken the file for a dead host's before it was locked.
            if path.try_exists()? {
                self.joined.lock().insert(host.clone(), file);
            }
        }
        Ok(())
    }

    pub(crate) fn leave(&self, host: &HostId) -> io::Result<()> {
        let Some(file) = self.joined.lock().remove(host) else { return Ok(()) };
        // Closing is not enough while a child between fork and exec has a copy.
        #[cfg(unix)]
        file.unlock()?;
        drop(file);
        remove(&self.path(host))
    }

    /// An error is never taken for a death.
    pub(crate) fn is_alive(&self, host: &HostId) -> io::Result<bool> {
        if self.joined.lock().contains_key(host) {
            return Ok(true);
        }
        is_locked(&self.path(host))
    }

    /// Deletes dead hosts' files. The caller holds the database's write lock, so that no second
    /// sweep can delete a file that [`join`](Self::join) has made again.
    pub(crate) fn sweep(&self) {
        let paths = fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|file| file.path());
        for path in paths.filter(|path| path.extension().is_some_and(|end| end == "lock")) {
            if let Ok(file) = File::open(&path)
                && file.try_lock_shared().is_ok()
            {
                let _ = remove(&path);
            }
        }
    }

    fn path(&self, host: &HostId) -> PathBuf {
        let escape = |byte: u8| match byte {
            b'a'..=b'z' | b'0'..=b'9' | b'_' => char::from(byte).to_string(),
            _ => format!("%{byte:02x}"),
        };
        self.dir.join(host.as_str().bytes().map(escape).collect::<String>() + ".lock")
    }
}

/// Probes share the lock, so they never take each other for the host.
fn is_locked(path: &Path) -> io::Result<bool> {
    match File::open(path).map(|file| file.try_lock_shared()) {
        Ok(Ok(())) => Ok(false),
        Ok(Err(TryLockError::WouldBlock)) => Ok(true),
        Err(error) if error.kind() == NotFound => Ok(false),
        Ok(Err(TryLockError::Error(error))) | Err(error) => Err(error),
    }
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == NotFound { Ok(()) } else { Err(error) })
}
