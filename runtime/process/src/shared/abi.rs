//! The C constants and structures that the supervisor needs, since it cannot use the `libc` crate.
//!
//! The assertions at the end hold each against that crate, for whichever target tests are built.

#![allow(dead_code, reason = "each system uses a part")]

use std::ffi::{c_int, c_short, c_ulong};

const LINUX: bool = cfg!(any(target_os = "linux", target_os = "android"));
const APPLE: bool = cfg!(target_vendor = "apple");

const fn by_system(linux: c_int, apple: c_int, bsd: c_int) -> c_int {
    match (LINUX, APPLE) {
        (true, _) => linux,
        (_, true) => apple,
        _ => bsd,
    }
}

/// Declares constants that have the same name in `libc`.
macro_rules! constants {
    ($($(#[$only:meta])? $name:ident: $kind:ty = $value:expr;)*) => {$(
        $(#[$only])?
        pub(crate) const $name: $kind = $value;
        #[cfg(test)]
        $(#[$only])?
        const _: () = assert!($name as i64 == libc::$name as i64);
    )*};
}

constants! {
    ENOMEM: c_int = 12;
    ENFILE: c_int = 23;
    EMFILE: c_int = 24;
    ENOSPC: c_int = 28;

    SIGINT: c_int = 2;
    SIGKILL: c_int = 9;
    SIGTERM: c_int = 15;
    SIGCHLD: c_int = by_system(17, 20, 20);
    SIGCONT: c_int = by_system(18, 19, 19);
    SIG_SETMASK: c_int = by_system(2, 3, 3);

    O_RDWR: c_int = 2;
    O_NONBLOCK: c_int = by_system(0o4000, 4, 4);
    F_SETFL: c_int = 4;
    POLLIN: c_short = 1;
    POLLOUT: c_short = 4;
    POLLHUP: c_short = 0x10;

    WNOHANG: c_int = 1;
    WEXITED: c_int = by_system(4, 4, 16);
    WNOWAIT: c_int = by_system(0x100_0000, 0x20, 8);
    P_PID: c_int = by_system(1, 1, 0);
    CLD_EXITED: c_int = 1;
    CLD_KILLED: c_int = 2;
    CLD_DUMPED: c_int = 3;

    POSIX_SPAWN_SETPGROUP: c_int = 2;
    POSIX_SPAWN_SETSIGDEF: c_int = by_system(4, 4, 0x10);
    POSIX_SPAWN_SETSIGMASK: c_int = by_system(8, 8, 0x20);
    #[cfg(any(target_os = "linux", target_os = "android"))]
    POSIX_SPAWN_SETSID: c_int = 0x80;
}

/// From Apple's `spawn.h`. `libc` lacks it.
#[cfg(target_vendor = "apple")]
pub(crate) const POSIX_SPAWN_SETSID: c_int = 0x400;

#[cfg(target_os = "linux")]
#[allow(non_upper_case_globals, reason = "they have C's names")]
pub(crate) mod linux {
    use std::ffi::{c_int, c_long, c_ulong};

    constants! {
        F_SETPIPE_SZ: c_int = 1031;
        PR_SET_NAME: c_int = 15;
        PR_SET_CHILD_SUBREAPER: c_int = 36;
        __WALL: c_int = 0x4000_0000;

        SYS_pidfd_send_signal: c_long = 424;
        SYS_pidfd_open: c_long = 434;
        SYS_close_range: c_long = 436;

        CLONE_NEWNS: c_int = 0x2_0000;
        CLONE_NEWUSER: c_int = 0x1000_0000;
        CLONE_NEWPID: c_int = 0x2000_0000;
        MS_NOSUID: c_ulong = 2;
        MS_NODEV: c_ulong = 4;
        MS_NOEXEC: c_ulong = 8;
        MS_REC: c_ulong = 0x4000;
        MS_SLAVE: c_ulong = 0x8_0000;
    }
}

/// Room for a C structure whose fields we never touch.
#[repr(C, align(16))]
pub(crate) struct Opaque([u8; 512]);

impl Opaque {
    pub(crate) const fn new() -> Self {
        Self([0; 512])
    }
}

#[repr(C)]
pub(crate) struct PollFd {
    pub(crate) fd: c_int,
    pub(crate) events: c_short,
    pub(crate) ready: c_short,
}

#[cfg(target_os = "linux")]
pub(crate) type PollCount = c_ulong;
#[cfg(not(target_os = "linux"))]
pub(crate) type PollCount = std::ffi::c_uint;

#[cfg(target_os = "freebsd")]
pub(crate) type WaitId = i64;
#[cfg(not(target_os = "freebsd"))]
pub(crate) type WaitId = u32;

/// The start of `siginfo_t` as `waitid` fills it, with room for the rest.
#[repr(C)]
#[derive(Default)]
pub(crate) struct ChildInfo {
    pub(crate) signal: c_int,
    pub(crate) error: c_int,
    pub(crate) code: c_int,
    #[cfg(target_os = "linux")]
    pub(crate) union_start: [usize; 0],
    pub(crate) pid: c_int,
    pub(crate) user: u32,
    pub(crate) status: c_int,
    pub(crate) rest: [u64; 16],
}

#[cfg(target_vendor = "apple")]
pub(crate) type Blocks = u32;
#[cfg(not(target_vendor = "apple"))]
pub(crate) type Blocks = u64;

/// The start of `statvfs`, with room for the rest.
#[cfg(not(target_os = "freebsd"))]
#[repr(C)]
#[derive(Default)]
pub(crate) struct Statvfs {
    block: c_ulong,
    pub(crate) fragment: c_ulong,
    pub(crate) total: Blocks,
    free: Blocks,
    pub(crate) available: Blocks,
    rest: [u64; 32],
}

#[cfg(target_os = "freebsd")]
#[repr(C)]
#[derive(Default)]
pub(crate) struct Statvfs {
    pub(crate) available: Blocks,
    free: Blocks,
    pub(crate) total: Blocks,
    files: [u64; 3],
    block_and_flags: [c_ulong; 2],
    pub(crate) fragment: c_ulong,
    rest: [u64; 32],
}

#[cfg(test)]
const _: () = {
    use std::mem::offset_of;

    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    use libc::statvfs;
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    use libc::statvfs64 as statvfs;

    const fn holds<Ours, Theirs>() -> bool {
        size_of::<Ours>() >= size_of::<Theirs>() && align_of::<Ours>() >= align_of::<Theirs>()
    }
    assert!(holds::<Opaque, libc::posix_spawnattr_t>());
    assert!(holds::<Opaque, libc::posix_spawn_file_actions_t>());
    assert!(holds::<Opaque, libc::sigset_t>());

    assert!(size_of::<PollFd>() == size_of::<libc::pollfd>());
    assert!(offset_of!(PollFd, events) == offset_of!(libc::pollfd, events));
    assert!(offset_of!(PollFd, ready) == offset_of!(libc::pollfd, revents));
    assert!(size_of::<PollCount>() == size_of::<libc::nfds_t>());
    assert!(size_of::<WaitId>() == size_of::<libc::id_t>());

    assert!(holds::<ChildInfo, libc::siginfo_t>());
    assert!(offset_of!(ChildInfo, code) == offset_of!(libc::siginfo_t, si_code));
    #[cfg(not(target_os = "linux"))]
    assert!(offset_of!(ChildInfo, pid) == offset_of!(libc::siginfo_t, si_pid));
    #[cfg(not(target_os = "linux"))]
    assert!(offset_of!(ChildInfo, status) == offset_of!(libc::siginfo_t, si_status));

    assert!(holds::<Statvfs, statvfs>());
    assert!(offset_of!(Statvfs, fragment) == offset_of!(statvfs, f_frsize));
    assert!(offset_of!(Statvfs, total) == offset_of!(statvfs, f_blocks));
    assert!(offset_of!(Statvfs, available) == offset_of!(statvfs, f_bavail));
};

/// On Linux, `libc` gives these fields only through methods.
#[cfg(all(test, target_os = "linux"))]
#[test]
#[allow(unsafe_code, reason = "it reads one C structure as another")]
fn a_childs_fields_lie_where_libc_reads_them() {
    let ours = ChildInfo { pid: 7, status: 9, ..ChildInfo::default() };
    // SAFETY: ours is at least as large and as aligned, and any integers are valid there.
    let theirs = unsafe {
        let theirs = &*std::ptr::from_ref(&ours).cast::<libc::siginfo_t>();
        (theirs.si_pid(), theirs.si_status())
    };
    assert_eq!(theirs, (7, 9));
}
