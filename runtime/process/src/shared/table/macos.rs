//! macOS: `libproc`.

use std::{ffi::c_int, io, ptr};

use super::{Entry, Identity, Signal, getsid};

const PROC_PIDTBSDINFO: c_int = 3;
const SZOMB: u32 = 5;
/// For processes that start between counting and listing.
const SPARE_PIDS: usize = 256;

/// `proc_bsdinfo`.
#[repr(C)]
#[derive(Default)]
struct Info {
    flags: u32,
    status: u32,
    exit_and_pid: [u32; 2],
    parent: i32,
    owners: [u32; 7],
    name: [u8; 16],
    long_name: [u8; 32],
    files: u32,
    group: i32,
    terminal_and_nice: [u32; 4],
    start_seconds: u64,
    start_micros: u64,
}

#[cfg(test)]
const _: () = {
    use std::mem::offset_of;

    use libc::proc_bsdinfo as Theirs;
    assert!(PROC_PIDTBSDINFO == libc::PROC_PIDTBSDINFO && SZOMB == libc::SZOMB);
    assert!(size_of::<Info>() == size_of::<Theirs>());
    assert!(offset_of!(Info, status) == offset_of!(Theirs, pbi_status));
    assert!(offset_of!(Info, parent) == offset_of!(Theirs, pbi_ppid));
    assert!(offset_of!(Info, name) == offset_of!(Theirs, pbi_comm));
    assert!(offset_of!(Info, group) == offset_of!(Theirs, pbi_pgid));
    assert!(offset_of!(Info, start_seconds) == offset_of!(Theirs, pbi_start_tvsec));
    assert!(offset_of!(Info, start_micros) == offset_of!(Theirs, pbi_start_tvusec));
};

unsafe extern "C" {
    fn proc_listallpids(pids: *mut c_int, bytes: c_int) -> c_int;
    fn proc_pidinfo(pid: c_int, flavor: c_int, arg: u64, info: &mut Info, bytes: c_int) -> c_int;
}

pub(super) fn pids() -> io::Result<Vec<i32>> {
    let check = |count| usize::try_from(count).ok().filter(|count| *count > 0);
    // SAFETY: without a buffer, it only counts.
    let count = check(unsafe { proc_listallpids(ptr::null_mut(), 0) });
    let mut pids = vec![0; count.ok_or_else(io::Error::last_os_error)? + SPARE_PIDS];
    // SAFETY: the pointer and the size describe the vector.
    let count = check(unsafe { proc_listallpids(pids.as_mut_ptr(), size_of_val(&*pids) as c_int) });
    pids.truncate(count.ok_or_else(io::Error::last_os_error)?);
    pids.retain(|pid| *pid > 0);
    Ok(pids)
}

pub(super) fn read(pid: i32) -> io::Result<Option<Entry>> {
    let (mut info, size) = (Info::default(), size_of::<Info>() as c_int);
    // SAFETY: the size is that of the structure.
    if unsafe { proc_pidinfo(pid, PROC_PIDTBSDINFO, 0, &mut info, size) } != size {
        let is_anothers = io::Error::last_os_error().kind() == io::ErrorKind::PermissionDenied;
        return Ok(is_anothers.then(|| Entry::hidden(pid, 0)).flatten());
    }
    let name = String::from_utf8_lossy(info.name.split(|byte| *byte == 0).next().unwrap_or(&[]));
    Ok(Some(Entry {
        id: Identity::new(pid, info.start_seconds * 1_000_000 + info.start_micros, &name),
        parent: info.parent,
        group: info.group,
        session: getsid(pid),
        alive: info.status != SZOMB,
    }))
}

pub(super) fn signal(entry: &Entry, signal: Signal) -> io::Result<()> {
    entry.check_and_signal(signal)
}

/// Start times are dates here, so they tell boots apart by themselves.
pub(crate) fn pid_space() -> Option<String> {
    Some("macos".to_owned())
}
