//! What the log needs of the file system. `windows` has the same items.

#![allow(unsafe_code, reason = "std cannot ask for free space, and the supervisor has no crates")]

use std::{
    ffi::c_int,
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::Path,
};

use super::abi::{Blocks, ENOSPC, Statvfs};

pub(crate) const DISK_FULL: i32 = ENOSPC;

unsafe extern "C" {
    #[cfg_attr(all(target_os = "linux", target_env = "gnu"), link_name = "fstatvfs64")]
    safe fn fstatvfs(fd: c_int, stat: &mut Statvfs) -> c_int;
}

pub(crate) fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

/// Makes others' locks fail, and lets them read. Some file systems have no locks.
pub(crate) fn lock(file: &File) {
    let _ = file.lock();
}

/// Closing is not enough while a child between fork and exec has a copy.
pub(crate) fn unlock(file: File) {
    let _ = file.unlock();
}

/// The bytes that are available on the directory's disk, and its size.
#[allow(clippy::useless_conversion, reason = "the types differ between systems")]
pub(crate) fn space(dir: &Path) -> Option<(u64, u64)> {
    let (dir, mut stat) = (File::open(dir).ok()?, Statvfs::default());
    let known = cfg!(any(target_os = "linux", target_os = "freebsd", target_vendor = "apple"))
        && fstatvfs(dir.as_raw_fd(), &mut stat) == 0;
    let bytes = |blocks: Blocks| u64::from(blocks).saturating_mul(stat.fragment.into());
    known.then(|| (bytes(stat.available), bytes(stat.total)))
}
