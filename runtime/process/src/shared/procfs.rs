//! Finds processes in `/proc`, and signals them in a way that a reused pid cannot mislead.

#![allow(unsafe_code, reason = "the supervisor has no crates to wrap pidfds for it")]

use std::{
    collections::HashSet,
    ffi::{c_int, c_long},
    fs, io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::Path,
    sync::LazyLock,
};

use super::{report::Identity, stopping::Signal};

const ENOMEM: i32 = 12;
const ENFILE: i32 = 23;
const EMFILE: i32 = 24;
const SYS_PIDFD_SEND_SIGNAL: c_long = 424;
const SYS_PIDFD_OPEN: c_long = 434;

/// Whether `/proc` belongs to another PID namespace, so that its numbers name strangers in ours.
static FOREIGN: LazyLock<bool> = LazyLock::new(|| {
    let own = std::process::id().to_string();
    fs::read_link("/proc/self").is_ok_and(|link| link != Path::new(&own))
});

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    safe fn getpgid(pid: c_int) -> c_int;
}

impl Signal {
    pub(crate) fn numbers(self) -> &'static [c_int] {
        match self {
            Self::Terminate => &[15, 18],
            Self::Kill => &[9],
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) id: Identity,
    pub(crate) parent: i32,
    pub(crate) group: i32,
    pub(crate) session: i32,
    /// Not a zombie.
    pub(crate) alive: bool,
}

impl Entry {
    pub(crate) fn read(pid: i32) -> Option<Self> {
        Self::try_read(pid).ok()?
    }

    /// Fails only for want of memory or descriptors, which says nothing about the process.
    fn try_read(pid: i32) -> io::Result<Option<Self>> {
        if *FOREIGN {
            return Ok(None);
        }
        match fs::read(format!("/proc/{pid}/stat")) {
            Ok(stat) => Ok(Self::parse(pid, &String::from_utf8_lossy(&stat))),
            Err(error) if matches!(error.raw_os_error(), Some(ENOMEM | ENFILE | EMFILE)) => {
                Err(error)
            }
            Err(_) => Ok(None),
        }
    }

    fn parse(pid: i32, stat: &str) -> Option<Self> {
        // The name is the process's own choice, and may hold spaces and brackets.
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<_> = rest.split_ascii_whitespace().take(20).collect();
        let [state, parent, group, session, .., threads, _, started] = fields[..] else {
            return None;
        };
        let name = name.replace(char::is_control, "?");
        Some(Self {
            id: Identity { pid, started: started.parse().ok()?, name },
            parent: parent.parse().ok()?,
            group: group.parse().ok()?,
            session: session.parse().ok()?,
            // A process whose main thread has ended shows as a zombie while its others run.
            alive: !matches!(state, "Z" | "X") || !matches!(threads, "0" | "1"),
        })
    }

    /// Signals this very process through a pidfd, or nobody.
    pub(crate) fn signal(&self, signal: Signal) -> io::Result<()> {
        let check = |code| if code < 0 { Err(io::Error::last_os_error()) } else { Ok(code) };
        let none: c_long = 0;
        // SAFETY: the call takes two integers, and returns a new descriptor that we alone own.
        let pidfd = unsafe {
            let fd = check(syscall(SYS_PIDFD_OPEN, c_long::from(self.id.pid), none))?;
            OwnedFd::from_raw_fd(fd as c_int)
        };
        if Self::read(self.id.pid).is_none_or(|now| now.id.started != self.id.started) {
            return Ok(());
        }
        for &number in signal.numbers() {
            let (fd, number) = (c_long::from(pidfd.as_raw_fd()), c_long::from(number));
            // SAFETY: integers only; the null `siginfo` asks for an ordinary signal.
            check(unsafe { syscall(SYS_PIDFD_SEND_SIGNAL, fd, number, none, none) })?;
        }
        Ok(())
    }
}

/// Every process that this user can see.
pub(crate) fn all() -> io::Result<Vec<Entry>> {
    pids()?.into_iter().filter_map(|pid| Entry::try_read(pid).transpose()).collect()
}

fn pids() -> io::Result<Vec<i32>> {
    let entries = fs::read_dir("/proc")?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

/// The live processes of a group.
pub(crate) fn group(group: i32) -> io::Result<Vec<Entry>> {
    // One call rules out most processes, which is much cheaper than reading about each.
    let likely = pids()?.into_iter().filter(|pid| getpgid(*pid) == group);
    let members: io::Result<Vec<_>> =
        likely.filter_map(|pid| Entry::try_read(pid).transpose()).collect();
    Ok(members?.into_iter().filter(|entry| entry.alive && entry.group == group).collect())
}

/// The live processes under `roots`, parents first.
pub(crate) fn descendants(roots: &[i32]) -> Vec<Entry> {
    // Some kernels are built without the lists of children.
    let everyone =
        (!Path::new("/proc/thread-self/children").exists()).then(|| all().unwrap_or_default());
    let mut seen: HashSet<_> = roots.iter().copied().collect();
    let (mut found, mut parents) = (Vec::new(), roots.to_vec());
    while let Some(parent) = parents.pop() {
        let children = match &everyone {
            Some(everyone) => everyone.iter().filter(|e| e.parent == parent).cloned().collect(),
            None => children(parent),
        };
        for child in children {
            // A pid that went to a stranger since it was listed has a parent outside the tree.
            if seen.contains(&child.parent) && seen.insert(child.id.pid) {
                parents.push(child.id.pid);
                found.push(child);
            }
        }
    }
    found.retain(|entry| entry.alive);
    found
}

fn children(pid: i32) -> Vec<Entry> {
    let mut children = Vec::new();
    // Each thread has a list of its own.
    for task in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
        let list = fs::read_to_string(task.path().join("children")).unwrap_or_default();
        let pids = list.split_ascii_whitespace().filter_map(|pid| pid.parse().ok());
        children.extend(pids.filter_map(Entry::read));
    }
    children
}
