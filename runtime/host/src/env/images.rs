//! The files of images: a directory for each session, which goes when the session's record does.

use std::io::{self, Write as _};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;

use super::Env;
use crate::base::{Error, ErrorCode, SessionId, create_private_dir};
use crate::data::Image;

/// A newer directory is left alone, since its session may belong to another host's memory store.
const LEAST_AGE: Duration = Duration::from_secs(60 * 60);

impl Env {
    pub(crate) async fn write_image(
        self: &Arc<Self>,
        session: &SessionId,
        data: Vec<u8>,
    ) -> Result<Image, Error> {
        let image = Image::describing(&data)?;
        let (each, all) =
            (Image::MAX_BYTES.min(self.limits.message_bytes), self.limits.image_bytes);
        if data.len() > each {
            return Err(Error::limit("bytes in an image", each, "make it smaller"));
        }
        let failed =
            |error| Error::new(ErrorCode::Store, format!("cannot store an image: {error}"));
        let (env, session, name) = (self.clone(), session.clone(), image.id().to_owned());
        let write = move || {
            env.files.create_temporary()?;
            let dir = env.image_dir(&session)?;
            create_private_dir(&dir)?;
            let fits = size_of_files(&dir)? + data.len() as u64 <= all as u64;
            if fits {
                // The message that names it is durable, so it must be too.
                let mut file = tempfile::NamedTempFile::new_in(&dir)?;
                file.write_all(&data)?;
                file.as_file().sync_data()?;
                file.persist(dir.join(name))?;
            }
            Ok(fits)
        };
        if !blocking(write).await.map_err(failed)? {
            return Err(Error::limit("bytes of images in a session", all, "start a new session"));
        }
        Ok(image)
    }

    pub(crate) async fn read_image(
        &self,
        session: &SessionId,
        image: &Image,
    ) -> Result<Vec<u8>, Error> {
        let path = self.image_dir(session).and_then(|dir| Ok(dir.join(plain_name(image.id())?)));
        blocking(|| std::fs::read(path?)).await.map_err(|error| {
            let id = crate::base::shorten(image.id(), 64);
            Error::new(ErrorCode::Failed, format!("cannot read the image {id:?}: {error}"))
        })
    }

    /// Gives the session `to` its own copies of `images`.
    pub(crate) async fn copy_images(
        &self,
        from: &SessionId,
        to: &SessionId,
        images: Vec<Image>,
    ) -> Result<(), Error> {
        if images.is_empty() {
            return Ok(());
        }
        let (from, to) = (self.image_dir(from), self.image_dir(to));
        let copy = move || {
            let (from, to) = (from?, to?);
            create_private_dir(&to)?;
            // A tool's result may list an image that was never stored.
            let names = images.iter().filter_map(|image| plain_name(image.id()).ok());
            names
                .filter(|name| from.join(name).exists())
                .try_for_each(|name| std::fs::copy(from.join(name), to.join(name)).map(drop))
        };
        let copied = blocking(copy).await;
        copied
            .map_err(|error| Error::new(ErrorCode::Store, format!("cannot copy an image: {error}")))
    }

    /// Deletes the images of the sessions that the store no longer has.
    pub(crate) async fn prune_images(&self) -> anyhow::Result<()> {
        let Some(root) = self.files.images() else { return Ok(()) };
        let old = self.blocking.run(move || old_directories(&root)).await;
        for (session, dir) in old.transpose()?.unwrap_or_default() {
            if self.store.session(&session).await.map_err(Error::store)?.is_none() {
                // Another host may be deleting it too. What is left is found again.
                let _ = blocking(|| std::fs::remove_dir_all(dir)).await;
            }
        }
        Ok(())
    }

    fn image_dir(&self, session: &SessionId) -> io::Result<PathBuf> {
        Ok(self.files.images().ok_or(io::ErrorKind::NotFound)?.join(plain_name(session)?))
    }
}

/// A tool's result can name any image, and must not reach another file by it.
fn plain_name(id: &str) -> io::Result<&str> {
    let is_plain =
        !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    is_plain.then_some(id).ok_or_else(|| io::ErrorKind::InvalidFilename.into())
}

fn size_of_files(dir: &Path) -> io::Result<u64> {
    Ok(std::fs::read_dir(dir)?.filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len())).sum())
}

fn old_directories(root: &Path) -> io::Result<Vec<(SessionId, PathBuf)>> {
    if !root.is_dir() {
        return Ok(Vec::new());
    }
    let if_old = |entry: std::fs::DirEntry| {
        let age = entry.metadata().ok()?.modified().ok()?.elapsed().ok()?;
        let name = entry.file_name().into_string().ok().filter(|name| name.starts_with("ses"))?;
        (age > LEAST_AGE).then(|| (name.into(), entry.path()))
    };
    Ok(std::fs::read_dir(root)?.flatten().filter_map(if_old).collect())
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    spawn_blocking(work).await?
}
