//! The system's table of processes, and signals that a reused pid cannot mislead.
//!
//! Each system has a file with the same items: `pids`, `read`, `signal` and `pid_space`.

#![allow(unsafe_code, reason = "the supervisor has no crates to wrap these calls")]

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(all(target_os = "freebsd", target_pointer_width = "64"), path = "freebsd.rs")]
mod os;

use std::{collections::HashSet, ffi::c_int, io};

#[cfg(target_os = "linux")]
pub(crate) use self::os::descendants;
pub(crate) use self::os::pid_space;
use super::{
    abi::{SIGCONT, SIGKILL, SIGTERM},
    report::Identity,
    stopping::Signal,
};

unsafe extern "C" {
    safe fn getpgid(pid: c_int) -> c_int;
    safe fn getsid(pid: c_int) -> c_int;
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
}

impl Signal {
    fn numbers(self) -> &'static [c_int] {
        match self {
            Self::Terminate => &[SIGTERM, SIGCONT],
            Self::Kill => &[SIGKILL],
        }
    }

    /// Sends it to a pid, or to a negated group. The caller must know that the number is ours.
    pub(crate) fn send_to(self, target: i32) -> io::Result<()> {
        let sent = self.numbers().iter().all(|&number| kill(target, number) == 0);
        if sent { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) id: Identity,
    pub(crate) parent: i32,
    pub(crate) group: i32,
    /// Its OS session; or its group, on a system where jobs get no session of their own.
    pub(crate) session: i32,
    /// Not a zombie.
    pub(crate) alive: bool,
}

impl Entry {
    pub(crate) fn read(pid: i32) -> Option<Self> {
        os::read(pid).ok()?
    }

    /// A process that exists, and that we may not read about.
    fn hidden(pid: i32, parent: i32) -> Option<Self> {
        let id = Identity { pid, started: Identity::HIDDEN, name: "hidden".to_owned() };
        let (group, session) = (getpgid(pid), getsid(pid));
        (group >= 0).then_some(Self { id, parent, group, session, alive: true })
    }

    /// Signals this very process, or nobody.
    pub(crate) fn signal(&self, signal: Signal) -> io::Result<()> {
        os::signal(self, signal)
    }

    /// For systems without pidfds. To hit a stranger, the pid would have to be freed and handed
    /// out again between two consecutive calls.
    fn check_and_signal(&self, signal: Signal) -> io::Result<()> {
        if self.id.started == Identity::HIDDEN {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        if is_alive(&self.id) { signal.send_to(self.id.pid) } else { Ok(()) }
    }
}

/// Whether this very process is known to be alive.
pub(crate) fn is_alive(id: &Identity) -> bool {
    Entry::read(id.pid).is_some_and(|now| now.alive && now.id.is(id))
}

/// Like [`is_alive`], but a hidden process counts for as long as a hidden one has its pid.
pub(crate) fn may_be_alive(id: &Identity) -> bool {
    if id.started != Identity::HIDDEN {
        return is_alive(id);
    }
    getpgid(id.pid) >= 0 && Entry::read(id.pid).is_none_or(|now| now.id.started == id.started)
}

fn read_all(pids: impl IntoIterator<Item = i32>) -> io::Result<Vec<Entry>> {
    pids.into_iter().filter_map(|pid| os::read(pid).transpose()).collect()
}

/// The live processes of a group.
pub(crate) fn group(group: i32) -> io::Result<Vec<Entry>> {
    // One call rules out most processes, which is much cheaper than reading about each.
    let mut members = read_all(os::pids()?.into_iter().filter(|pid| getpgid(*pid) == group))?;
    members.retain(|entry| entry.alive && entry.group == group);
    Ok(members)
}

/// The live processes that can be traced to the `known` ones, or to `sessions` that are ours.
pub(crate) fn relatives(known: &[Identity], sessions: &[i32]) -> io::Result<Vec<Entry>> {
    Census::default().relatives(known, sessions)
}

/// Makes repeated searches cheap: a stranger never becomes a relative, so it is read about once.
#[derive(Default)]
pub(crate) struct Census {
    /// Each with its session, which gives away most reuse of a pid.
    strangers: HashSet<(i32, i32)>,
}

impl Census {
    /// See [`relatives`].
    pub(crate) fn relatives(
        &mut self,
        known: &[Identity],
        sessions: &[i32],
    ) -> io::Result<Vec<Entry>> {
        let mut listed: HashSet<_> =
            os::pids()?.into_iter().map(|pid| (pid, getsid(pid))).collect();
        let mut unknown = read_all(listed.difference(&self.strangers).map(|(pid, _)| *pid))?;
        // A job may have started the process that asks, which must not end itself.
        let own = Entry::read(std::process::id().cast_signed()).map(|own| own.session);
        unknown.retain(|entry| Some(entry.session) != own);
        let found = trace(unknown, known, sessions);
        let pids: HashSet<_> = found.iter().map(|entry| entry.id.pid).collect();
        listed.retain(|(pid, _)| !pids.contains(pid));
        self.strangers = listed;
        Ok(found)
    }
}

/// A process gets into a session only by birth or by making it, so a member's session is ours.
fn trace(mut others: Vec<Entry>, known: &[Identity], sessions: &[i32]) -> Vec<Entry> {
    let mut sessions: HashSet<_> = sessions.iter().copied().collect();
    let (mut found, mut parents) = (Vec::new(), HashSet::new());
    let mut next: Vec<_> =
        others.extract_if(.., |entry| known.iter().any(|id| id.is(&entry.id))).collect();
    loop {
        parents.extend(next.iter().map(|entry| entry.id.pid));
        // Zero stands for a session outside this PID namespace.
        sessions.extend(next.iter().map(|entry| entry.session).filter(|session| *session > 0));
        found.extend(next.into_iter().filter(|entry| entry.alive));
        let related = |e: &mut Entry| parents.contains(&e.parent) || sessions.contains(&e.session);
        next = others.extract_if(.., related).collect();
        if next.is_empty() {
            // Parents first, or one might exit for want of its child before it is signalled.
            found.sort_by_key(|entry| (entry.id.started, entry.id.pid));
            return found;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two families fork, leave their sessions and exit, among so few pids that all are reused.
    #[test]
    fn tracing_finds_the_known_and_their_children_and_never_a_stranger() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let born = |pid, started, parent, session, name: &str| {
                let id = Identity { pid, started, name: name.to_owned() };
                Entry { id, parent, group: session, session, alive: true }
            };
            let mut world = vec![born(2, 1, 1, 2, "ours"), born(3, 1, 1, 3, "stranger")];
            let mut known = vec![world[0].id.clone()];
            for now in 2..200 {
                let (index, pid) = (random.usize(..world.len()), random.i32(2..14));
                let actor = world[index].clone();
                let is_free = !world.iter().any(|e| e.id.pid == pid || e.session == pid);
                match random.u8(..6) {
                    0..3 if is_free => {
                        world.push(born(pid, now, actor.id.pid, actor.session, &actor.id.name));
                    }
                    3 => world[index].session = actor.id.pid,
                    4 if world.len() > 1 => {
                        world.remove(index);
                        let orphans = world.iter_mut().filter(|e| e.parent == actor.id.pid);
                        orphans.for_each(|orphan| orphan.parent = 1);
                    }
                    5 => {
                        let found = trace(world.clone(), &known, &[]);
                        assert!(found.iter().all(|entry| entry.id.name == "ours"), "seed {seed}");
                        let is_found = |pid| found.iter().any(|entry| entry.id.pid == pid);
                        for entry in &world {
                            let expected = known.contains(&entry.id) || is_found(entry.parent);
                            assert!(is_found(entry.id.pid) || !expected, "seed {seed}");
                        }
                        known.extend(found.into_iter().map(|entry| entry.id));
                    }
                    _ => {}
                }
            }
        }
    }
}
