//! `--attach`: files that go with the prompt.

use std::path::{Path, PathBuf};

use scopetree_host::{Image, QueryOptions, Session};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::prompt::MAX_BYTES;
use crate::exit::Failure;
use crate::text::{decode, one_line};

const STDIN: &str = "-";

#[derive(Default)]
pub(super) struct Attachments {
    /// To follow the prompt.
    pub(super) text: String,
    images: Vec<(PathBuf, Vec<u8>)>,
}

impl Attachments {
    pub(super) async fn read(paths: &[PathBuf]) -> Result<Self, Failure> {
        let mut all = Self::default();
        for path in paths {
            let data = read(path).await.map_err(|error| refuse(path, error))?;
            if Image::media_type_of(&data).is_some() {
                all.images.push((path.clone(), data));
                continue;
            }
            let text = decode(&data).ok().filter(|text| !text.contains('\0'));
            let text = text.ok_or_else(|| {
                refuse(path, "it is neither UTF-8 text nor a PNG, JPEG, GIF or WebP image")
            })?;
            all.text += &quote(path, &text);
            if all.text.len() as u64 > MAX_BYTES {
                return Err(refuse(path, "the prompt would pass the limit of 8 MiB"));
            }
        }
        Ok(all)
    }

    pub(super) async fn add_images(
        self,
        session: &Session,
        mut options: QueryOptions,
    ) -> Result<QueryOptions, Failure> {
        for (path, data) in self.images {
            let image = session.store_image(data).await.map_err(|error| refuse(&path, error))?;
            options = options.image(image);
        }
        Ok(options)
    }
}

pub(super) fn reads_stdin(paths: &[PathBuf]) -> bool {
    paths.iter().any(|path| path == STDIN)
}

/// For a run that has its prompt from elsewhere. It takes nothing from stdin.
pub(super) fn warn_of_unread_stdin() {
    #[cfg(unix)]
    if !std::io::IsTerminal::is_terminal(&std::io::stdin())
        && rustix::io::ioctl_fionread(std::io::stdin()).is_ok_and(|bytes| bytes > 0)
    {
        tracing::warn!(
            "the input on stdin was not read; pass `--attach -` to add it to the prompt"
        );
    }
}

async fn read(path: &Path) -> std::io::Result<Vec<u8>> {
    let source: Box<dyn AsyncRead + Unpin + Send> = if path == STDIN {
        Box::new(tokio::io::stdin())
    } else {
        Box::new(tokio::fs::File::open(path).await?)
    };
    let mut data = Vec::new();
    if source.take(MAX_BYTES + 1).read_to_end(&mut data).await? as u64 > MAX_BYTES {
        return Err(std::io::Error::other("it is larger than the limit of 8 MiB"));
    }
    Ok(data)
}

/// The file cannot close its element, and so pass for the user's own words.
fn quote(path: &Path, text: &str) -> String {
    let name = if path == STDIN { "stdin".into() } else { path.to_string_lossy() };
    let text = text.replace("</attachment", "&lt;/attachment");
    let name = serde_json::Value::from(name);
    format!("\n\n<attachment name={name}>\n{}\n</attachment>", text.trim_end_matches(['\r', '\n']))
}

fn refuse(path: &Path, why: impl std::fmt::Display) -> Failure {
    Failure::usage(format!("cannot attach {}: {why}", one_line(&path.to_string_lossy(), 200)))
}
