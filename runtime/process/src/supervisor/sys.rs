//! The Linux calls that `std` lacks.

#![allow(unsafe_code, reason = "the supervisor is built without crates")]

use std::{
    ffi::{c_int, c_long, c_short, c_ulong},
    fs::File,
    io::{self, Read},
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
    ptr,
    time::Duration,
};

use crate::shared::launch::{Opaque, sigfillset};

const SIGINT: u32 = 2;
const SIGTERM: u32 = 15;
const O_NONBLOCK: c_int = 0o4000;
const O_CLOEXEC: c_int = 0o2_000_000;
const F_SETFL: c_int = 4;
const F_SETPIPE_SZ: c_int = 1031;
const PR_SET_NAME: c_int = 15;
const PR_SET_CHILD_SUBREAPER: c_int = 36;
const SYS_CLOSE_RANGE: c_long = 436;
const WNOHANG: c_int = 1;
/// Also waits for children that were cloned with an unusual exit signal.
const WALL: c_int = 0x4000_0000;

unsafe extern "C" {
    fn prctl(option: c_int, ...) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
    fn sigprocmask(how: c_int, set: &Opaque, old: *mut Opaque) -> c_int;
    fn signalfd(fd: c_int, set: &Opaque, flags: c_int) -> c_int;
    fn poll(fds: *mut Watch, count: c_ulong, timeout_ms: c_int) -> c_int;
    fn fork() -> c_int;
    fn dup2(from: c_int, to: c_int) -> c_int;
    safe fn waitpid(pid: c_int, status: &mut c_int, options: c_int) -> c_int;
    pub(super) safe fn kill(pid: c_int, signal: c_int) -> c_int;
}

fn check(code: c_int) -> io::Result<c_int> {
    if code < 0 { Err(io::Error::last_os_error()) } else { Ok(code) }
}

/// Closes what the host leaked to us, so that neither we nor the job hold it open.
pub(super) fn close_inherited() {
    // SAFETY: called first thing, when nothing owns a descriptor above 2.
    unsafe { syscall(SYS_CLOSE_RANGE, 3 as c_long, c_long::from(c_int::MAX), 0 as c_long) };
}

/// Takes over one of the standard streams, and leaves `/dev/null` in its place.
pub(super) fn take_stream(stream: impl std::os::fd::AsFd) -> io::Result<OwnedFd> {
    let taken = stream.as_fd().try_clone_to_owned()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    // SAFETY: both descriptors are open, and the standard one stays open.
    check(unsafe { dup2(null.as_raw_fd(), stream.as_fd().as_raw_fd()) })?;
    Ok(taken)
}

/// Goes on in a process that is not the host's child, so that the host has nothing left to reap.
pub(super) fn leave_parent() -> io::Result<()> {
    // SAFETY: the supervisor has one thread.
    if check(unsafe { fork() })? != 0 {
        std::process::exit(0);
    }
    Ok(())
}

/// From now on, orphans anywhere below become our children.
pub(super) fn become_subreaper() -> io::Result<()> {
    // SAFETY: the first option takes a C string, the second an integer.
    unsafe {
        prctl(PR_SET_NAME, c"scopetree-sup".as_ptr());
        check(prctl(PR_SET_CHILD_SUBREAPER, 1 as c_ulong)).map(drop)
    }
}

pub(super) fn set_nonblocking(file: &File) {
    // SAFETY: the descriptor is open, and the command takes an integer.
    unsafe { fcntl(file.as_raw_fd(), F_SETFL, O_NONBLOCK) };
}

/// A larger pipe means fewer switches between writer and reader. A refusal costs only speed.
pub(super) fn enlarge_pipe(file: &File, size: c_int) {
    // SAFETY: the descriptor is open, and the command takes an integer.
    unsafe { fcntl(file.as_raw_fd(), F_SETPIPE_SZ, size) };
}

/// Every signal, blocked and read as data, so that only KILL can end the supervisor.
pub(super) struct Signals(pub(super) File);

impl Signals {
    pub(super) fn block_all() -> io::Result<Self> {
        let mut all = Opaque::new();
        sigfillset(&mut all);
        // SAFETY: the set is initialised, and `signalfd` returns a descriptor that we alone own.
        unsafe {
            check(sigprocmask(0, &all, ptr::null_mut()))?;
            Ok(Self(File::from_raw_fd(check(signalfd(-1, &all, O_NONBLOCK | O_CLOEXEC))?)))
        }
    }

    /// Consumes what is pending. Returns whether a signal asked us to end.
    pub(super) fn asked_to_end(&mut self) -> bool {
        let mut records = [0; 128 * 8];
        let count = self.0.read(&mut records).unwrap_or(0);
        let mut numbers = records[..count].chunks(128).filter_map(|record| record.first_chunk());
        numbers.any(|number| matches!(u32::from_ne_bytes(*number), SIGINT | SIGTERM))
    }
}

pub(super) enum Reaped {
    Child { pid: i32, status: i32 },
    NoneYet,
    NoChildren,
}

pub(super) fn reap() -> Reaped {
    let mut status = 0;
    match waitpid(-1, &mut status, WNOHANG | WALL) {
        0 => Reaped::NoneYet,
        pid if pid > 0 => Reaped::Child { pid, status },
        _ => Reaped::NoChildren,
    }
}

/// C's `pollfd`.
#[repr(C)]
pub(super) struct Watch {
    fd: RawFd,
    events: c_short,
    ready: c_short,
}

impl Watch {
    pub(super) fn new(fd: &impl AsRawFd, writing: bool) -> Self {
        Self { fd: fd.as_raw_fd(), events: if writing { 1 | 4 } else { 1 }, ready: 0 }
    }
}

/// Whether the other end is closed, although what it sent may still be unread.
pub(super) fn has_hung_up(socket: &impl AsRawFd) -> bool {
    const POLLHUP: c_short = 0x10;
    let mut watches = [Watch::new(socket, false)];
    wait(&mut watches, Some(Duration::ZERO));
    watches[0].ready & POLLHUP != 0
}

pub(super) fn wait(watches: &mut [Watch], timeout: Option<Duration>) {
    let millis = |time: Duration| time.as_micros().div_ceil(1000).try_into().unwrap_or(c_int::MAX);
    // SAFETY: the pointer and the count describe the slice.
    unsafe { poll(watches.as_mut_ptr(), watches.len() as c_ulong, timeout.map_or(-1, millis)) };
}
