//! Starts a program as the leader of a new OS session.
//!
//! `std` can only do that in `pre_exec`, which forks: tens of milliseconds in a large host.

#![allow(unsafe_code, reason = "posix_spawn has no safe wrapper, and the supervisor has no crates")]

use std::{
    ffi::{CStr, CString, c_char, c_int, c_short},
    io,
    os::fd::{AsRawFd, BorrowedFd},
    ptr,
};

use super::abi::{self, O_RDWR, Opaque, POSIX_SPAWN_SETSIGDEF, POSIX_SPAWN_SETSIGMASK};

#[cfg(any(target_os = "linux", target_os = "android", target_vendor = "apple"))]
const NEW_SESSION: c_int = abi::POSIX_SPAWN_SETSID;
/// The BSDs have no flag for a session, so this asks for a process group.
#[cfg(not(any(target_os = "linux", target_os = "android", target_vendor = "apple")))]
const NEW_SESSION: c_int = abi::POSIX_SPAWN_SETPGROUP;
const NEW_SESSION_DEFAULT_SIGNALS: c_short =
    (NEW_SESSION | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK) as c_short;

unsafe extern "C" {
    fn posix_spawn(
        pid: &mut c_int,
        path: *const c_char,
        actions: &Opaque,
        attributes: &Opaque,
        argv: *const *const c_char,
        envp: *const *const c_char,
    ) -> c_int;
    fn posix_spawnattr_init(attributes: &mut Opaque) -> c_int;
    fn posix_spawnattr_destroy(attributes: &mut Opaque) -> c_int;
    fn posix_spawnattr_setflags(attributes: &mut Opaque, flags: c_short) -> c_int;
    fn posix_spawnattr_setsigmask(attributes: &mut Opaque, signals: &Opaque) -> c_int;
    fn posix_spawnattr_setsigdefault(attributes: &mut Opaque, signals: &Opaque) -> c_int;
    fn posix_spawn_file_actions_init(actions: &mut Opaque) -> c_int;
    fn posix_spawn_file_actions_destroy(actions: &mut Opaque) -> c_int;
    fn posix_spawn_file_actions_adddup2(actions: &mut Opaque, from: c_int, to: c_int) -> c_int;
    fn posix_spawn_file_actions_addchdir_np(actions: &mut Opaque, path: *const c_char) -> c_int;
    fn posix_spawn_file_actions_addopen(
        actions: &mut Opaque,
        fd: c_int,
        path: *const c_char,
        flags: c_int,
        mode: u32,
    ) -> c_int;
    pub(crate) safe fn sigfillset(signals: &mut Opaque) -> c_int;
}

/// Where one of the three standard streams leads.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stream<'a> {
    /// A descriptor above 2, or it could be overwritten before its turn.
    Fd(BorrowedFd<'a>),
    /// A device, opened in the new session: a terminal becomes the controlling one.
    Open(&'a CStr),
}

pub(crate) const NULL: Stream<'static> = Stream::Open(c"/dev/null");

/// What to execute.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Program {
    pub(crate) path: CString,
    pub(crate) cwd: CString,
    pub(crate) argv: Vec<CString>,
    pub(crate) env: Vec<CString>,
}

impl Program {
    /// Returns the pid of a child that the caller must reap.
    pub(crate) fn launch(&self, streams: [Stream<'_>; 3]) -> io::Result<i32> {
        let pointers = |strings: &[CString]| -> Vec<_> {
            strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
        };
        let (argv, env) = (pointers(&self.argv), pointers(&self.env));
        let check = |code| if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) };
        let (mut attributes, mut actions, mut all) = (Opaque::new(), Opaque::new(), Opaque::new());
        sigfillset(&mut all);
        let mut pid = 0;
        // SAFETY: both structures are initialised before use, never move, and are destroyed once.
        // The strings and both null-terminated arrays outlive the call.
        unsafe {
            check(posix_spawnattr_init(&mut attributes))?;
            let result = check(posix_spawn_file_actions_init(&mut actions)).and_then(|()| {
                let result = (|| {
                    check(posix_spawnattr_setflags(&mut attributes, NEW_SESSION_DEFAULT_SIGNALS))?;
                    check(posix_spawnattr_setsigmask(&mut attributes, &Opaque::new()))?;
                    check(posix_spawnattr_setsigdefault(&mut attributes, &all))?;
                    check(posix_spawn_file_actions_addchdir_np(&mut actions, self.cwd.as_ptr()))?;
                    for (to, stream) in (0..).zip(streams) {
                        check(match stream {
                            Stream::Fd(fd) => {
                                posix_spawn_file_actions_adddup2(&mut actions, fd.as_raw_fd(), to)
                            }
                            Stream::Open(path) => {
                                let path = path.as_ptr();
                                posix_spawn_file_actions_addopen(&mut actions, to, path, O_RDWR, 0)
                            }
                        })?;
                    }
                    let (path, argv, env) = (self.path.as_ptr(), argv.as_ptr(), env.as_ptr());
                    check(posix_spawn(&mut pid, path, &actions, &attributes, argv, env))
                })();
                posix_spawn_file_actions_destroy(&mut actions);
                result
            });
            posix_spawnattr_destroy(&mut attributes);
            result.map(|()| pid)
        }
    }
}
