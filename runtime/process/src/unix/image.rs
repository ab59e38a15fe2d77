//! Runs the embedded supervisor, from wherever the system allows.

use std::{
    env,
    ffi::CString,
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStringExt, fs::PermissionsExt},
    },
    path::Path,
    sync::Arc,
};

use parking_lot::Mutex;
use rustix::{
    fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create},
    io::Errno,
};

use crate::{
    shared::launch::{Program, Stream},
    supervisor_image,
};

/// Names an installed copy of the supervisor.
const PATH_VARIABLE: &str = "SCOPETREE_SUPERVISOR";

enum Image {
    Untried,
    /// Kept open for good: the one descriptor that this crate never returns.
    Ready(Arc<File>),
    Unavailable,
}

static IMAGE: Mutex<Image> = Mutex::new(Image::Untried);

/// Returns the supervisor's pid, or `None` if this system cannot run one.
pub(super) fn launch(streams: [Stream<'_>; 3]) -> io::Result<Option<i32>> {
    let run = |path: Vec<u8>| {
        let argv = vec![c"scopetree-supervisor".into()];
        Program { path: CString::new(path)?, cwd: c"/".into(), argv, env: Vec::new() }
            .launch(streams)
    };
    let run_file = |file: &File| run(format!("/proc/self/fd/{}", file.as_raw_fd()).into());
    if let Some(path) = env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty()) {
        let named = |error: io::Error| {
            io::Error::new(error.kind(), format!("{PATH_VARIABLE}={}: {error}", path.display()))
        };
        return run(path.clone().into_vec()).map(Some).map_err(named);
    }
    let mut image = IMAGE.lock();
    match &*image {
        Image::Unavailable => return Ok(None),
        Image::Ready(file) => {
            let file = file.clone();
            drop(image);
            return run_file(&file).map(Some);
        }
        Image::Untried => {}
    }
    if !supervisor_image().is_empty() && Path::new("/proc/self").exists() {
        for place in [in_memory, in_a_file] {
            match place().and_then(|file| Ok((run_file(&file)?, file))) {
                Ok((pid, file)) => {
                    *image = Image::Ready(Arc::new(file));
                    return Ok(Some(pid));
                }
                Err(error) if may_pass(&error) => return Err(error),
                Err(error) => tracing::debug!(%error, "the supervisor cannot run from here"),
            }
        }
    }
    tracing::warn!("cannot run the supervisor, so using process groups; see {PATH_VARIABLE}");
    *image = Image::Unavailable;
    Ok(None)
}

/// A shortage is no reason to do without the supervisor from then on.
fn may_pass(error: &io::Error) -> bool {
    let shortages =
        [Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::AGAIN, Errno::NOSPC, Errno::TXTBSY];
    Errno::from_io_error(error).is_some_and(|errno| shortages.contains(&errno))
}

fn in_memory() -> io::Result<File> {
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
fn in_a_file() -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    file.set_permissions(fs::Permissions::from_mode(0o500))?;
    file.write_all(supervisor_image())?;
    File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}
