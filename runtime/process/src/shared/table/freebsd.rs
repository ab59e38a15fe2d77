//! FreeBSD on 64 bits: `sysctl`.

use std::{
    ffi::{c_int, c_uint, c_void},
    io, ptr,
};

use super::{Entry, Identity, Signal};

const CTL_KERN: c_int = 1;
const KERN_PROC: c_int = 14;
const KERN_PROC_PID: c_int = 1;
const KERN_PROC_PROC: c_int = 8;
const SZOMB: u8 = 5;
/// The size of `kinfo_proc`, and where its fields lie.
const SIZE: usize = 1088;
const PID: usize = 72;
const PARENT: usize = 76;
const GROUP: usize = 80;
const START: usize = 336;
const STATE: usize = 388;
const NAME: usize = 447;
/// For processes that start between measuring and listing.
const SPARE: usize = 64 * SIZE;

#[cfg(test)]
const _: () = {
    use std::mem::offset_of;

    use libc::kinfo_proc as Theirs;
    assert!(CTL_KERN == libc::CTL_KERN && KERN_PROC == libc::KERN_PROC);
    assert!(KERN_PROC_PID == libc::KERN_PROC_PID && KERN_PROC_PROC == libc::KERN_PROC_PROC);
    assert!(SZOMB == libc::SZOMB as u8 && SIZE == size_of::<Theirs>());
    assert!(PID == offset_of!(Theirs, ki_pid) && PARENT == offset_of!(Theirs, ki_ppid));
    assert!(GROUP == offset_of!(Theirs, ki_pgid) && START == offset_of!(Theirs, ki_start));
    assert!(STATE == offset_of!(Theirs, ki_stat) && NAME == offset_of!(Theirs, ki_comm));
};

unsafe extern "C" {
    fn sysctl(
        name: *const c_int,
        name_length: c_uint,
        old: *mut u8,
        old_length: &mut usize,
        new: *const c_void,
        new_length: usize,
    ) -> c_int;
}

/// Returns the answer's length. An empty buffer only measures.
fn ask(name: &[c_int], buffer: &mut [u8]) -> io::Result<usize> {
    let mut length = buffer.len();
    let old = if buffer.is_empty() { ptr::null_mut() } else { buffer.as_mut_ptr() };
    // SAFETY: each pointer goes with the length of its slice, and nothing is set.
    match unsafe { sysctl(name.as_ptr(), name.len() as c_uint, old, &mut length, ptr::null(), 0) } {
        0 => Ok(length),
        _ => Err(io::Error::last_os_error()),
    }
}

fn field<const N: usize>(info: &[u8; SIZE], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| info[offset + index])
}

pub(super) fn pids() -> io::Result<Vec<i32>> {
    let name = [CTL_KERN, KERN_PROC, KERN_PROC_PROC];
    let mut table = vec![0; ask(&name, &mut [])? + SPARE];
    let length = ask(&name, &mut table)?;
    let pids = table[..length].as_chunks().0.iter().map(|i| i32::from_ne_bytes(field(i, PID)));
    Ok(pids.filter(|pid| *pid > 0).collect())
}

pub(super) fn read(pid: i32) -> io::Result<Option<Entry>> {
    let mut info = [0; SIZE];
    if !matches!(ask(&[CTL_KERN, KERN_PROC, KERN_PROC_PID, pid], &mut info), Ok(SIZE)) {
        return Ok(None);
    }
    let [seconds, micros] = [START, START + 8].map(|at| u64::from_ne_bytes(field(&info, at)));
    let name = String::from_utf8_lossy(info[NAME..].split(|byte| *byte == 0).next().unwrap_or(&[]));
    let group = i32::from_ne_bytes(field(&info, GROUP));
    Ok(Some(Entry {
        id: Identity::new(pid, seconds * 1_000_000 + micros, &name),
        parent: i32::from_ne_bytes(field(&info, PARENT)),
        group,
        session: group,
        alive: info[STATE] != SZOMB,
    }))
}

pub(super) fn signal(entry: &Entry, signal: Signal) -> io::Result<()> {
    entry.check_and_signal(signal)
}

/// Start times are dates here, so they tell boots apart by themselves.
pub(crate) fn pid_space() -> Option<String> {
    Some("freebsd".to_owned())
}
