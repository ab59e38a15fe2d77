//! How full a disk is.

#![allow(unsafe_code, reason = "std cannot ask, and the supervisor has no crates")]

use std::{
    ffi::{c_int, c_ulong},
    fs::File,
    os::fd::AsRawFd,
};

#[cfg(target_vendor = "apple")]
type Blocks = u32;
#[cfg(not(target_vendor = "apple"))]
type Blocks = u64;

/// The start of C's `statvfs`, with room for the rest.
#[repr(C)]
#[derive(Default)]
struct Statvfs {
    block: c_ulong,
    fragment: c_ulong,
    total: Blocks,
    free: Blocks,
    available: Blocks,
    rest: [u64; 32],
}

unsafe extern "C" {
    #[cfg_attr(all(target_os = "linux", target_env = "gnu"), link_name = "fstatvfs64")]
    safe fn fstatvfs(fd: c_int, stat: &mut Statvfs) -> c_int;
}

/// The bytes that are available on the file's disk, and its size.
#[allow(clippy::useless_conversion, reason = "the types differ between systems")]
pub(crate) fn space(file: &File) -> Option<(u64, u64)> {
    let mut stat = Statvfs::default();
    let known = cfg!(any(target_os = "linux", target_vendor = "apple"))
        && fstatvfs(file.as_raw_fd(), &mut stat) == 0;
    let bytes = |blocks: Blocks| u64::from(blocks).saturating_mul(stat.fragment.into());
    known.then(|| (bytes(stat.available), bytes(stat.total)))
}
