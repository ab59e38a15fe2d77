//! Copies of the supervisor that have no name, which Linux can run through `/proc`.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::PathBuf,
};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::supervisor_image;

pub(super) fn path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

pub(super) fn in_memory() -> io::Result<File> {
    let (name, flags) = ("scopetree-supervisor", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
    // Kernels before 6.3 do not know the flag, and do not need it.
    let memfd = memfd_create(name, flags | MemfdFlags::EXEC).or_else(|_| memfd_create(name, flags));
    let mut file = File::from(memfd?);
    file.write_all(supervisor_image())?;
    fcntl_add_seals(
        &file,
        SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE,
    )?;
    Ok(file)
}

/// A file with no name, reopened to read, since one that is open for writing cannot be run.
pub(super) fn in_a_file() -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    file.set_permissions(fs::Permissions::from_mode(0o500))?;
    file.write_all(supervisor_image())?;
    File::open(path(&file))
}
