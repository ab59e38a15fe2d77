//! What the log needs of the file system. `unix` has the same items.

#![allow(unsafe_code, reason = "std cannot lock a range, or ask for free space")]

use std::{
    fs::File,
    io,
    os::windows::{ffi::OsStrExt, io::AsRawHandle},
    path::Path,
    ptr,
};

use windows_sys::Win32::{
    Foundation::ERROR_DISK_FULL,
    Storage::FileSystem::{GetDiskFreeSpaceExW, LockFile, UnlockFile},
};

pub(crate) const DISK_FULL: i32 = ERROR_DISK_FULL.cast_signed();
/// A lock keeps readers from its range, so it covers one byte that no log reaches.
const LOCKED_OFFSET_HIGH: u32 = 1 << 30;

/// It is as private as its directory.
pub(crate) fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).open(path)
}

/// Makes others' locks fail, and lets them read. Some file systems have no locks.
pub(crate) fn lock(file: &File) {
    // SAFETY: the handle is open.
    unsafe { LockFile(file.as_raw_handle(), 0, LOCKED_OFFSET_HIGH, 1, 0) };
}

pub(crate) fn unlock(file: File) {
    // SAFETY: the handle is open.
    unsafe { UnlockFile(file.as_raw_handle(), 0, LOCKED_OFFSET_HIGH, 1, 0) };
}

/// The bytes that are available on the directory's disk, and its size.
pub(crate) fn space(dir: &Path) -> Option<(u64, u64)> {
    let dir: Vec<u16> = dir.as_os_str().encode_wide().chain([0]).collect();
    let (mut free, mut size) = (0, 0);
    // SAFETY: the name ends with NUL, and the last result may be left out.
    let known = unsafe { GetDiskFreeSpaceExW(dir.as_ptr(), &mut free, &mut size, ptr::null_mut()) };
    (known != 0).then_some((free, size))
}
