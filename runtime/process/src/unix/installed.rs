//! A copy of the supervisor on disk, for systems that run only programs that have a name.

use std::{
    fs,
    hash::{DefaultHasher, Hasher},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

/// Puts `image` in a private directory under `parent`, unless it is there. Hosts share the copy,
/// since macOS scans each new program before it first runs.
pub(super) fn install(image: &[u8], parent: &Path) -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let dir = std::path::absolute(parent)?.join(format!("scopetree-{user}"));
    let created = fs::DirBuilder::new().mode(0o700).create(&dir);
    let found = fs::symlink_metadata(&dir).map_err(|error| created.err().unwrap_or(error))?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
        let message = format!("{} is not a private directory", dir.display());
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
    }
    let mut hasher = DefaultHasher::new();
    hasher.write(image);
    let path = dir.join(format!("scopetree-sup-{:016x}", hasher.finish()));
    if !fs::read(&path).is_ok_and(|installed| installed == image) {
        let mut draft = tempfile::NamedTempFile::new_in(&dir)?;
        draft.write_all(image)?;
        draft.as_file().set_permissions(fs::Permissions::from_mode(0o700))?;
        draft.persist(&path)?;
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_shared_and_repaired_and_must_be_private() -> io::Result<()> {
        let parent = tempfile::tempdir()?;
        let path = install(b"one", parent.path())?;
        let first = path.metadata()?.ino();
        assert_eq!(install(b"one", parent.path())?.metadata()?.ino(), first);
        assert_ne!(install(b"two", parent.path())?, path);
        fs::write(&path, "cut")?;
        assert_eq!(fs::read(install(b"one", parent.path())?)?, b"one");
        fs::set_permissions(path.parent().unwrap(), fs::Permissions::from_mode(0o777))?;
        let error = install(b"one", parent.path()).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::PermissionDenied);
        Ok(())
    }
}
