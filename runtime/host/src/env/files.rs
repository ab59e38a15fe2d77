use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::base::{JobId, create_private_dir};

/// The directories in which jobs keep their logs, one per job.
#[derive(Debug)]
pub(crate) enum JobFiles {
    Kept(PathBuf),
    /// Made when first needed, and deleted with the host.
    Temporary(Mutex<Option<tempfile::TempDir>>),
}

impl JobFiles {
    pub(crate) fn new(state_dir: Option<&Path>) -> Self {
        state_dir
            .map_or_else(|| Self::Temporary(Mutex::default()), |dir| Self::Kept(dir.join("jobs")))
    }

    /// Where the job's directory is, if it has one.
    pub(crate) fn path(&self, job: &JobId) -> Option<PathBuf> {
        // Ids come back from the store, and a directory named by one gets deleted.
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        let name = Some(job.as_str()).filter(|id| !id.is_empty() && id.bytes().all(plain))?;
        match self {
            Self::Kept(root) => Some(root.join(name)),
            Self::Temporary(root) => root.lock().as_ref().map(|root| root.path().join(name)),
        }
    }

    /// The directory that has one for each session's images.
    pub(super) fn images(&self) -> Option<PathBuf> {
        match self {
            Self::Kept(root) => Some(root.with_file_name("images")),
            Self::Temporary(root) => root.lock().as_ref().map(|root| root.path().join("images")),
        }
    }

    pub(super) fn create_temporary(&self) -> io::Result<()> {
        if let Self::Temporary(root) = self
            && let root @ None = &mut *root.lock()
        {
            *root = Some(tempfile::Builder::new().prefix("scopetree-").tempdir()?);
        }
        Ok(())
    }

    pub(crate) fn create(&self, job: &JobId) -> io::Result<PathBuf> {
        self.create_temporary()?;
        let path = self.path(job).ok_or(io::ErrorKind::InvalidFilename)?;
        create_private_dir(&path).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot create {}: {error}", path.display()))
        })?;
        Ok(path)
    }

    /// The size of the job's files. Not 0 if it has a directory, so that retention finds it.
    pub(crate) fn size(&self, job: &JobId) -> u64 {
        let Some(Ok(entries)) = self.path(job).map(std::fs::read_dir) else { return 0 };
        1 + entries.filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len())).sum::<u64>()
    }

    /// The size of the job's large files. The small ones may hold its exit, or say what it left.
    pub(crate) fn size_of_logs(&self, job: &JobId) -> u64 {
        self.logs(job).map(|(_, bytes)| bytes).sum()
    }

    /// The names stay, since a runner may know its job by them.
    pub(crate) fn empty_logs(&self, job: &JobId) {
        for (path, _) in self.logs(job) {
            if let Err(error) = std::fs::write(&path, "") {
                tracing::warn!("cannot empty {}: {error}", path.display());
            }
        }
    }

    fn logs(&self, job: &JobId) -> impl Iterator<Item = (PathBuf, u64)> {
        const SMALL_FILE: u64 = 16 << 10;
        let entries = self.path(job).and_then(|dir| std::fs::read_dir(dir).ok());
        let files = entries.into_iter().flatten().flatten();
        let sizes = files.filter_map(|file| Some((file.path(), file.metadata().ok()?.len())));
        sizes.filter(|(_, bytes)| *bytes > SMALL_FILE)
    }

    pub(crate) fn remove(&self, job: &JobId) {
        // An empty one goes without a descriptor, the lack of which may be why it is empty.
        if let Some(path) = self.path(job)
            && std::fs::remove_dir(&path).is_err()
            && let Err(error) = std::fs::remove_dir_all(&path)
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!("cannot delete {}: {error}", path.display());
        }
    }

    pub(crate) fn is_temporary(&self) -> bool {
        matches!(self, Self::Temporary(_))
    }

    pub(crate) fn remove_temporary(&self) {
        if let Self::Temporary(root) = self {
            drop(root.lock().take());
        }
    }
}
