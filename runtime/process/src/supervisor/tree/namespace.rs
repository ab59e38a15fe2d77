//! Linux: the tree has a PID namespace of its own, and the kernel ends it with its first process.
//!
//! That process, the init, is a fork of the supervisor. It starts the leader, reaps, and exits when
//! nobody is left or the supervisor has gone. The supervisor stays outside, where the job cannot
//! signal it, so the pids in its reports are the host's.

#![allow(unsafe_code, reason = "the supervisor is built without crates")]

use std::{
    ffi::{CStr, c_char, c_int, c_ulong, c_void},
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    ptr,
};

use super::{StartError, Tree, subreaper::Subreaper};
use crate::{
    shared::{
        abi::{
            SIGKILL, WNOHANG,
            linux::{
                CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_REC,
                MS_SLAVE,
            },
        },
        report::{Mode, Report},
        spec::{Spec, Streams},
        stopping::Signal,
        table::{self, Entry},
    },
    supervisor::{
        signals::Signals,
        sys::{self, Watch, check},
    },
};

unsafe extern "C" {
    safe fn unshare(flags: c_int) -> c_int;
    safe fn geteuid() -> u32;
    safe fn getegid() -> u32;
    fn mount(
        source: *const c_char,
        target: *const c_char,
        kind: *const c_char,
        flags: c_ulong,
        data: *const c_void,
    ) -> c_int;
}

/// What the init tells the supervisor, each with a number. Any byte sent to it asks for TERM.
const REFUSED: u8 = 0;
const NOT_LAUNCHED: u8 = 1;
const LEADER: u8 = 2;
const EXIT: u8 = 3;

fn tell(mut socket: &UnixStream, kind: u8, number: i32) {
    let [a, b, c, d] = number.to_ne_bytes();
    let _ = socket.write_all(&[kind, a, b, c, d]);
}

fn hear(mut socket: &UnixStream) -> io::Result<(u8, i32)> {
    let mut message = [0; 5];
    socket.read_exact(&mut message)?;
    let [kind, number @ ..] = message;
    Ok((kind, i32::from_ne_bytes(number)))
}

pub(super) struct Namespace {
    init: i32,
    socket: UnixStream,
    leader: i32,
    exit: Option<i32>,
    empty: bool,
}

impl Namespace {
    pub(super) fn start(spec: &Spec, streams: Streams) -> Result<Self, StartError> {
        unshare_pids().map_err(StartError::Refused)?;
        let (socket, theirs) = UnixStream::pair().map_err(StartError::Launch)?;
        let init = sys::fork().map_err(StartError::Launch)?;
        if init == 0 {
            drop(socket);
            run_init(spec, streams, &theirs);
            std::process::exit(0);
        }
        drop((theirs, streams));
        let error = match hear(&socket) {
            Ok((LEADER, leader)) => {
                sys::set_nonblocking(&socket);
                return Ok(Self { init, socket, leader, exit: None, empty: false });
            }
            Ok((REFUSED, code)) => StartError::Refused(io::Error::from_raw_os_error(code)),
            Ok((_, code)) => StartError::Launch(io::Error::from_raw_os_error(code)),
            Err(error) => StartError::Refused(error),
        };
        drop(socket);
        sys::waitpid(init, &mut 0, 0);
        Err(error)
    }
}

impl Tree for Namespace {
    fn introduce(&self, report: &mut Report) {
        (report.leader, report.mode) = (self.leader, Mode::Namespace);
        report.init = Entry::read(self.init).map(|init| init.id);
    }

    fn exit(&mut self) -> Option<i32> {
        self.empty = self.empty || sys::waitpid(self.init, &mut 0, WNOHANG) != 0;
        self.exit = self.exit.or_else(|| match hear(&self.socket) {
            Ok((_, status)) => Some(status),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            // The kernel kills whoever is left when the init dies.
            Err(_) => Some(SIGKILL),
        });
        self.exit
    }

    fn members(&mut self) -> Vec<Entry> {
        table::descendants(self.init)
    }

    fn is_empty(&self) -> bool {
        self.empty
    }

    fn signal(&mut self, signal: Signal) -> bool {
        match signal {
            Signal::Terminate => drop(self.socket.write(&[0])),
            // Unreaped, since the tree is not empty.
            Signal::Kill => drop(signal.send_to(self.init)),
        }
        true
    }

    fn watch(&self) -> Option<Watch> {
        self.exit.is_none().then(|| Watch::new(&self.socket, false))
    }
}

/// Our next child starts a PID namespace. Anyone but root needs a user namespace for that.
fn unshare_pids() -> io::Result<()> {
    let (user, group) = (geteuid(), getegid());
    if user == 0 {
        return check(unshare(CLONE_NEWPID)).map(drop);
    }
    check(unshare(CLONE_NEWUSER | CLONE_NEWPID))?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

/// Gives the namespace its own `/proc`. Returns our list of children as the host's `/proc` has it.
fn mount_proc() -> io::Result<File> {
    let children = File::open("/proc/thread-self/children")?;
    let mount = |target: &CStr, flags| {
        let kind = c"proc".as_ptr();
        // SAFETY: three C strings, and no data.
        check(unsafe { mount(kind, target.as_ptr(), kind, flags, ptr::null()) })
    };
    check(unshare(CLONE_NEWNS))?;
    // Or the new mount would spread to the host.
    mount(c"/", MS_REC | MS_SLAVE)?;
    mount(c"/proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)?;
    Ok(children)
}

fn run_init(spec: &Spec, streams: Streams, mut socket: &UnixStream) {
    let fail = |kind, error: io::Error| tell(socket, kind, error.raw_os_error().unwrap_or(0));
    let (children, mut signals) = match mount_proc().and_then(|c| Ok((c, Signals::catch()?))) {
        Ok(prepared) => prepared,
        Err(error) => return fail(REFUSED, error),
    };
    let mut tree = match super::launch(spec, streams) {
        Ok(leader) => Subreaper::new(leader),
        Err(error) => return fail(NOT_LAUNCHED, error),
    };
    // Nothing has been reaped yet, so the leader is the first child.
    let children = io::read_to_string(children).unwrap_or_default();
    let Some(Ok(leader)) = children.split_ascii_whitespace().next().map(str::parse) else { return };
    tell(socket, LEADER, leader);
    sys::set_nonblocking(socket);
    let mut told = false;
    loop {
        signals.asked_to_end();
        if let Some(status) = tree.exit().filter(|_| !told) {
            tell(socket, EXIT, status);
            told = true;
        }
        match socket.read(&mut [0]) {
            _ if tree.is_empty() => return,
            // For an init, -1 is everyone else in its namespace.
            Ok(1) if std::process::id() == 1 => drop(Signal::Terminate.send_to(-1)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return,
        }
        sys::wait(&mut [Watch::new(socket, false), signals.watch()], None);
    }
}
