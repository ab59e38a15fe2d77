//! The `cd` and `export` that last for a session.
//!
//! Each call has a shell of its own. A foreground one writes its directory and its exports to a file
//! as it exits, and what differs from its start is applied to the session's later calls.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use parking_lot::{Mutex, MutexGuard};
use scopetree_host::{Error, Message, Session};
use tokio::sync::OnceCell;

use super::{environment::Environment, exports, wrapper::LONGEST_STRING};

/// Variables that a shell changes by itself.
const VOLATILE: &[&str] = &["_", "BASHOPTS", "PS1", "PS2", "PWD", "SHELLOPTS", "SHLVL"];
/// Past this, exports are not kept: too large an environment would fail every later call.
const MAX_EXPORTED: usize = 256 << 10;
const MAX_FILE: u64 = 16 << 20;

/// What a session's calls have changed.
#[derive(Debug, Default)]
pub(super) struct Memory {
    changes: Mutex<Changes>,
    restored: OnceCell<()>,
}

#[derive(Debug, Default)]
pub(super) struct Changes {
    pub(super) cwd: Option<PathBuf>,
    /// `None` for a variable that was unset.
    pub(super) env: BTreeMap<OsString, Option<OsString>>,
}

impl Memory {
    pub(super) fn lock(&self) -> MutexGuard<'_, Changes> {
        self.changes.lock()
    }

    /// Goes back to the directory of the conversation's last `cd`, the first time that it is called.
    pub(super) async fn restore(&self, session: &Session) -> Result<(), Error> {
        let restore = async || {
            self.lock().cwd =
                session.messages().await?.iter().rev().find_map(|message| match message {
                    Message::ToolResult { tool, output, .. } if tool == super::ID => {
                        output["cwd"].as_str().map(PathBuf::from)
                    }
                    _ => None,
                });
            Ok(())
        };
        self.restored.get_or_try_init(restore).await.copied()
    }
}

impl Changes {
    fn set(&mut self, name: &OsString, value: Option<&OsString>) {
        let size =
            |name: &OsString, value: Option<&OsString>| name.len() + value.map_or(0, |v| v.len());
        let others = self.env.iter().filter(|(other, _)| *other != name);
        let used: usize = others.map(|(name, value)| size(name, value.as_ref())).sum();
        let needed = size(name, value);
        if value.is_none() || (needed <= LONGEST_STRING && used + needed <= MAX_EXPORTED) {
            self.env.insert(name.clone(), value.cloned());
        }
    }
}

/// One call's part in the session's memory.
#[derive(Debug)]
pub(super) struct Recording {
    file: PathBuf,
    /// `None` once the call is over.
    start: Mutex<Option<Start>>,
    moved_to: OnceLock<PathBuf>,
}

/// The time in which a call can change its session. A job that outlives its call changes nothing.
pub(super) struct Foreground(pub(super) Option<Arc<Recording>>);

impl Foreground {
    /// Gives the new directory, if the call has changed that.
    pub(super) fn end(mut self) -> Option<PathBuf> {
        let recording = self.0.take()?;
        recording.collect();
        recording.moved_to.get().cloned()
    }
}

impl Drop for Foreground {
    fn drop(&mut self) {
        self.0.iter().for_each(|recording| recording.collect());
    }
}

#[derive(Debug)]
pub(super) struct Start {
    pub(super) memory: Arc<Memory>,
    pub(super) cwd: PathBuf,
    pub(super) environment: Environment,
}

impl Recording {
    pub(super) fn new(job_dir: &Path, start: Start) -> Self {
        Self {
            file: job_dir.join("shell-state"),
            start: Mutex::new(Some(start)),
            moved_to: OnceLock::new(),
        }
    }

    pub(super) fn file(&self) -> &Path {
        &self.file
    }

    /// Applies what the shell has saved, if this is the first call, and deletes the file.
    pub(super) fn collect(&self) {
        // Held throughout, so that whoever comes second finds the changes applied.
        let mut start = self.start.lock();
        let mut saved = Vec::new();
        let _ = File::open(&self.file).and_then(|file| file.take(MAX_FILE).read_to_end(&mut saved));
        let _ = fs::remove_file(&self.file);
        let parts: Vec<_> = saved.split(|byte| *byte == 0).collect();
        if let (Some(start), [[cwd @ .., b'\n'], listing, []]) = (start.take(), &parts[..])
            && let Some(cwd) = start.remember(os_string(cwd).into(), listing)
        {
            let _ = self.moved_to.set(cwd);
        }
    }
}

impl Start {
    /// Gives `cwd` back if it is a change.
    fn remember(self, cwd: PathBuf, listing: &[u8]) -> Option<PathBuf> {
        let listed = exports::parse(listing);
        let end: Environment = listed.iter().map(|(k, v)| (os_string(k), os_string(v))).collect();
        let moved = cwd.canonicalize().is_ok_and(|cwd| self.cwd.canonicalize().ok() != Some(cwd));
        let mut changes = self.memory.lock();
        if moved {
            changes.cwd = Some(cwd.clone());
        }
        for name in end.keys().chain(self.environment.keys()).filter(|name| is_lasting(name)) {
            if end.get(name) != self.environment.get(name) {
                changes.set(name, end.get(name));
            }
        }
        moved.then_some(cwd)
    }
}

/// A shell passes on a variable whose name it cannot spell, but does not list it.
fn is_lasting(name: &OsString) -> bool {
    name.to_str().is_some_and(|name| {
        name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && name.starts_with(|c: char| !c.is_ascii_digit())
            && !name.starts_with("__st_")
            && !VOLATILE.contains(&name)
    })
}

fn os_string(bytes: &[u8]) -> OsString {
    #[cfg(unix)]
    return std::os::unix::ffi::OsStringExt::from_vec(bytes.to_vec());
    #[cfg(not(unix))]
    return String::from_utf8_lossy(bytes).into_owned().into();
}
