//! Noticing that a server's files have changed.
//!
//! They are read by path a few times a second. Unlike change events, that also covers editors that
//! rename, retargeted links and network file systems.

use std::{
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;

const POLL: Duration = Duration::from_millis(200);
const MAX_BYTES: u64 = 16 << 20;

/// Refuses what cannot be watched, so that a misspelt path is not watched in vain.
pub(super) fn check(files: &[PathBuf]) -> anyhow::Result<()> {
    files.iter().try_for_each(|path| {
        open(path).map(drop).with_context(|| format!("cannot watch {}", path.display()))
    })
}

/// Resolves once the files differ from what they are now, and have stopped changing.
pub(super) fn changed(files: Vec<PathBuf>) -> impl Future<Output = ()> + Send + 'static {
    // Read before the server starts, so that no edit falls between the two.
    let original = digests(&files);
    let files: Arc<[PathBuf]> = files.into();
    async move {
        let mut seen = original.clone();
        loop {
            tokio::time::sleep(POLL).await;
            let files = files.clone();
            let Ok(now) = tokio::task::spawn_blocking(move || digests(&files)).await else {
                continue;
            };
            // An editor's save may pass through a missing file.
            if now != original && now == seen && !now.contains(&None) {
                return;
            }
            seen = now;
        }
    }
}

fn digests(files: &[PathBuf]) -> Vec<Option<u64>> {
    files.iter().map(|path| digest(path).ok()).collect()
}

fn digest(path: &Path) -> io::Result<u64> {
    let (mut content, mut hasher) = (Vec::new(), DefaultHasher::new());
    open(path)?.take(MAX_BYTES).read_to_end(&mut content)?;
    content.hash(&mut hasher);
    Ok(hasher.finish())
}

fn open(path: &Path) -> io::Result<File> {
    match path.metadata()? {
        about if !about.is_file() => Err(io::Error::other("it is not a file; list each file")),
        about if about.len() > MAX_BYTES => {
            Err(io::Error::other(format!("it has more than {MAX_BYTES} bytes")))
        }
        _ => File::open(path),
    }
}
