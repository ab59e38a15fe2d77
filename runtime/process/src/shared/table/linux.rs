//! Linux: `/proc` and pidfds.

use std::{
    collections::HashSet,
    ffi::{c_int, c_long},
    fs, io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
    sync::LazyLock,
};

use super::{Entry, Identity, Signal};
use crate::shared::abi::{
    EMFILE, ENFILE, ENOMEM,
    linux::{SYS_pidfd_open, SYS_pidfd_send_signal},
};

/// Whether `/proc` belongs to another PID namespace, so that its numbers name strangers in ours.
static FOREIGN: LazyLock<bool> = LazyLock::new(|| {
    let own = std::process::id().to_string();
    fs::read_link("/proc/self").is_ok_and(|link| link != Path::new(&own))
});

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
}

pub(super) fn pids() -> io::Result<Vec<i32>> {
    let entries = fs::read_dir("/proc")?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

/// Fails only for want of memory or descriptors, which says nothing about the process.
pub(super) fn read(pid: i32) -> io::Result<Option<Entry>> {
    if *FOREIGN {
        return Ok(None);
    }
    match fs::read(format!("/proc/{pid}/stat")) {
        Ok(stat) => Ok(parse(pid, &String::from_utf8_lossy(&stat))),
        Err(error) if matches!(error.raw_os_error(), Some(ENOMEM | ENFILE | EMFILE)) => Err(error),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(Entry::hidden(pid, 0)),
        Err(_) => Ok(None),
    }
}

fn parse(pid: i32, stat: &str) -> Option<Entry> {
    // The name is the process's own choice, and may hold spaces and brackets.
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    let fields: Vec<_> = rest.split_ascii_whitespace().take(20).collect();
    let [state, parent, group, session, .., threads, _, started] = fields[..] else {
        return None;
    };
    Some(Entry {
        id: Identity::new(pid, started.parse().ok()?, name),
        parent: parent.parse().ok()?,
        group: group.parse().ok()?,
        session: session.parse().ok()?,
        // A process whose main thread has ended shows as a zombie while its others run.
        alive: !matches!(state, "Z" | "X") || !matches!(threads, "0" | "1"),
    })
}

pub(super) fn signal(entry: &Entry, signal: Signal) -> io::Result<()> {
    let (pid, none): (_, c_long) = (entry.id.pid, 0);
    // SAFETY: the call takes two integers.
    let fd = unsafe { syscall(SYS_pidfd_open, c_long::from(pid), none) };
    // SAFETY: a new descriptor, which we alone own.
    let pidfd = (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as c_int) });
    let is_the_same = match entry.id.started {
        Identity::HIDDEN if entry.parent == 0 => return Err(io::ErrorKind::PermissionDenied.into()),
        Identity::HIDDEN => child_pids(entry.parent).contains(&pid),
        _ => super::is_alive(&entry.id),
    };
    if !is_the_same {
        return Ok(());
    }
    // Linux before 5.3, and some sandboxes.
    let Some(pidfd) = pidfd else { return signal.send_to(pid) };
    for &number in signal.numbers() {
        let (fd, number) = (c_long::from(pidfd.as_raw_fd()), c_long::from(number));
        // SAFETY: integers only; the null `siginfo` asks for an ordinary signal.
        if unsafe { syscall(SYS_pidfd_send_signal, fd, number, none, none) } < 0 {
            return entry.check_and_signal(signal);
        }
    }
    Ok(())
}

/// The boot and the PID namespace. Pids and start times mean nothing outside them.
pub(crate) fn pid_space() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    // A kernel without namespaces has no such file.
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino());
    (!*FOREIGN).then(|| format!("{}/{namespace}", boot.trim()))
}

/// The live processes under `root`, parents first.
pub(crate) fn descendants(root: i32) -> Vec<Entry> {
    if *FOREIGN {
        return Vec::new();
    }
    // Some kernels are built without the lists of children.
    let everyone = (!Path::new("/proc/thread-self/children").exists())
        .then(|| pids().and_then(super::read_all).unwrap_or_default());
    let (mut found, mut parents, mut seen) = (Vec::new(), vec![root], HashSet::from([root]));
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

/// Under `hidepid`, a parent lists children that cannot be read about, such as `ssh-agent`.
fn children(parent: i32) -> Vec<Entry> {
    let entry = |pid| {
        let readable = Entry::read(pid).filter(|entry| entry.id.started != Identity::HIDDEN);
        readable.or_else(|| Entry::hidden(pid, parent))
    };
    child_pids(parent).into_iter().filter_map(entry).collect()
}

fn child_pids(parent: i32) -> Vec<i32> {
    let mut pids = Vec::new();
    // Each thread has a list of its own.
    for task in fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten() {
        let list = fs::read_to_string(task.path().join("children")).unwrap_or_default();
        pids.extend(list.split_ascii_whitespace().filter_map(|pid| pid.parse::<i32>().ok()));
    }
    pids
}
