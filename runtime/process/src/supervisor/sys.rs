//! The system calls that `std` lacks.

#![allow(unsafe_code, reason = "the supervisor is built without crates")]

use std::{
    ffi::c_int,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    time::Duration,
};

#[cfg(target_os = "linux")]
use crate::shared::abi::linux::{F_SETPIPE_SZ, PR_SET_NAME, SYS_close_range};
use crate::shared::abi::{
    CLD_DUMPED, CLD_EXITED, CLD_KILLED, ChildInfo, F_SETFL, O_NONBLOCK, P_PID, POLLHUP, POLLIN,
    POLLOUT, PollCount, PollFd, WEXITED, WNOHANG, WNOWAIT, WaitId,
};

/// How far descriptors are closed one by one, where no call closes them all.
const USUAL_DESCRIPTORS: c_int = 1024;

unsafe extern "C" {
    #[cfg(target_os = "linux")]
    pub(super) fn prctl(option: c_int, ...) -> c_int;
    #[cfg(target_os = "linux")]
    fn syscall(number: std::ffi::c_long, ...) -> std::ffi::c_long;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn poll(fds: *mut Watch, count: PollCount, timeout_ms: c_int) -> c_int;
    #[link_name = "fork"]
    fn fork_process() -> c_int;
    fn dup2(from: c_int, to: c_int) -> c_int;
    fn close(fd: c_int) -> c_int;
    safe fn waitid(kind: c_int, id: WaitId, info: &mut ChildInfo, options: c_int) -> c_int;
    pub(super) safe fn waitpid(pid: c_int, status: &mut c_int, options: c_int) -> c_int;
}

pub(super) fn check(code: c_int) -> io::Result<c_int> {
    if code < 0 { Err(io::Error::last_os_error()) } else { Ok(code) }
}

/// Closes what the host leaked to us, so that neither we nor the job hold it open.
pub(super) fn close_inherited() {
    #[cfg(target_os = "linux")]
    {
        let [first, last, flags] = [3, c_int::MAX, 0].map(std::ffi::c_long::from);
        // SAFETY: called first thing, when nothing owns a descriptor above 2.
        if unsafe { syscall(SYS_close_range, first, last, flags) } == 0 {
            return;
        }
    }
    for fd in 3..USUAL_DESCRIPTORS {
        // SAFETY: as above.
        unsafe { close(fd) };
    }
}

/// A program that runs from memory would be listed by its descriptor's number.
#[cfg(target_os = "linux")]
pub(super) fn set_name() {
    // SAFETY: the option takes a C string.
    unsafe { prctl(PR_SET_NAME, c"scopetree-sup".as_ptr()) };
}

/// Takes over one of the standard streams, and leaves `/dev/null` in its place.
pub(super) fn take_stream(stream: impl AsFd) -> io::Result<OwnedFd> {
    let taken = stream.as_fd().try_clone_to_owned()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    // SAFETY: both descriptors are open, and the standard one stays open.
    check(unsafe { dup2(null.as_raw_fd(), stream.as_fd().as_raw_fd()) })?;
    Ok(taken)
}

/// Returns the child's pid, or zero in the child.
pub(super) fn fork() -> io::Result<i32> {
    // SAFETY: the supervisor has one thread.
    check(unsafe { fork_process() })
}

pub(super) fn set_nonblocking(file: &impl AsRawFd) {
    // SAFETY: the descriptor is open, and the command takes an integer.
    unsafe { fcntl(file.as_raw_fd(), F_SETFL, O_NONBLOCK) };
}

/// A larger pipe means fewer switches between writer and reader. A refusal costs only speed.
#[cfg(target_os = "linux")]
pub(super) fn enlarge_pipe(file: &File, size: c_int) {
    // SAFETY: the descriptor is open, and the command takes an integer.
    unsafe { fcntl(file.as_raw_fd(), F_SETPIPE_SZ, size) };
}

#[cfg(not(target_os = "linux"))]
pub(super) fn enlarge_pipe(_: &File, _: c_int) {}

/// A child's status as `waitpid` encodes it, if it has exited. It stays unreaped.
pub(super) fn peek_exit(child: i32) -> Option<i32> {
    let mut info = ChildInfo::default();
    waitid(P_PID, child as WaitId, &mut info, WEXITED | WNOHANG | WNOWAIT);
    match info.code {
        _ if info.pid == 0 => None,
        CLD_EXITED => Some((info.status & 0xff) << 8),
        CLD_KILLED | CLD_DUMPED => Some(info.status),
        // macOS reports a suspended child unasked.
        _ => None,
    }
}

#[repr(transparent)]
pub(super) struct Watch(PollFd);

impl Watch {
    pub(super) fn new(fd: &impl AsRawFd, writing: bool) -> Self {
        let events = if writing { POLLIN | POLLOUT } else { POLLIN };
        Self(PollFd { fd: fd.as_raw_fd(), events, ready: 0 })
    }
}

/// Whether the other end is closed, although what it sent may still be unread.
pub(super) fn has_hung_up(socket: &impl AsRawFd) -> bool {
    let mut watches = [Watch::new(socket, false)];
    wait(&mut watches, Some(Duration::ZERO));
    watches[0].0.ready & POLLHUP != 0
}

pub(super) fn wait(watches: &mut [Watch], timeout: Option<Duration>) {
    let millis = |time: Duration| time.as_micros().div_ceil(1000).try_into().unwrap_or(c_int::MAX);
    // SAFETY: the pointer and the count describe the slice.
    unsafe { poll(watches.as_mut_ptr(), watches.len() as PollCount, timeout.map_or(-1, millis)) };
}
