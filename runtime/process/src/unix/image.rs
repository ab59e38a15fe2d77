//! Runs the embedded supervisor, from wherever the system allows.

use std::{
    env,
    ffi::CString,
    fs::File,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use rustix::io::Errno;

use crate::{
    shared::launch::{Program, Stream},
    supervisor_image,
};

/// Names an installed copy of the supervisor.
const PATH_VARIABLE: &str = "SCOPETREE_SUPERVISOR";

/// Where the supervisor can be run from.
struct Place {
    path: PathBuf,
    /// Kept open for good: the one descriptor that this crate never returns.
    unnamed: Option<File>,
}

#[cfg(target_os = "linux")]
fn places() -> impl Iterator<Item = io::Result<Place>> {
    use super::unnamed::{in_a_file, in_memory, path};
    let place = |file| Place { path: path(&file), unnamed: Some(file) };
    let makers = [in_memory, in_a_file].into_iter().filter(|_| Path::new("/proc/self").exists());
    makers.map(move |make| make().map(place))
}

#[cfg(not(target_os = "linux"))]
fn places() -> impl Iterator<Item = io::Result<Place>> {
    let path = super::installed::install(supervisor_image(), &env::temp_dir());
    std::iter::once(path.map(|path| Place { path, unnamed: None }))
}

enum Image {
    Untried,
    Ready(Arc<Place>),
    Unavailable,
}

static IMAGE: Mutex<Image> = Mutex::new(Image::Untried);

/// Returns the supervisor's pid, or `None` if this system cannot run one.
pub(super) fn launch(streams: [Stream<'_>; 3]) -> io::Result<Option<i32>> {
    let run = |path: &Path| {
        let (path, argv) = (path.as_os_str().as_bytes(), vec![c"scopetree-supervisor".into()]);
        Program { path: CString::new(path)?, cwd: c"/".into(), argv, env: Vec::new() }
            .launch(streams)
    };
    if let Some(path) = env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty()) {
        let named = |error: io::Error| {
            io::Error::new(error.kind(), format!("{PATH_VARIABLE}={}: {error}", path.display()))
        };
        return run(path.as_ref()).map(Some).map_err(named);
    }
    let mut image = IMAGE.lock();
    match &*image {
        Image::Unavailable => return Ok(None),
        // The system may clean up its temporary directory.
        Image::Ready(place) if place.unnamed.is_some() || place.path.exists() => {
            let place = place.clone();
            drop(image);
            return run(&place.path).map(Some);
        }
        Image::Ready(_) | Image::Untried => {}
    }
    if !supervisor_image().is_empty() {
        for place in places() {
            match place.and_then(|place| Ok((run(&place.path)?, place))) {
                Ok((pid, place)) => {
                    *image = Image::Ready(Arc::new(place));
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
