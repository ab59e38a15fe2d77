//! The `project` plugin.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use scopetree_host::{Activation, Needs, Plugin, async_trait};
use serde::Deserialize;

const GUIDE: &str = "AGENTS.md";
const MAX_BYTES: usize = 64 << 10;

/// The `project` plugin: tells the model its directory, its system, the date, and what the
/// directory's `AGENTS.md` says.
///
/// All of it is read when the plugin starts. The file is UTF-8, or UTF-16 with a byte order mark,
/// and its first 64 KiB are used. It may be a link, but only to another `.md` file: a repository
/// could otherwise have any of your files sent to the model. Trouble with it is a `tracing` warning.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Project {}

impl Project {
    /// The plugin, which has no settings.
    pub fn new() -> Self {
        Self::default()
    }
}

#[async_trait]
impl Plugin for Project {
    fn id(&self) -> &str {
        "project"
    }

    fn needs(&self) -> Option<Needs> {
        Some(Needs::nothing())
    }

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        let cwd = plugin.location().cwd().to_owned();
        let describe = plugin.scope().blocking("read", move |_| Ok(describe(&cwd)));
        Ok(plugin.instructions(describe.await?)?)
    }
}

fn describe(cwd: &Path) -> String {
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    let (today, name) =
        (jiff::ZonedDateTime::now().date(), serde_json::Value::from(cwd.to_string_lossy()));
    let facts = format!("You work in the directory {name}, on {os} ({arch}). The date is {today}.");
    let path = cwd.join(GUIDE);
    let guide = read_guide(&path).unwrap_or_else(|error| {
        if error.kind() != ErrorKind::NotFound || path.is_symlink() {
            tracing::warn!("{} is left out: {error}", path.display());
        }
        String::new()
    });
    match guide.trim() {
        "" => facts,
        guide => format!("{facts}\n\nThe project's {GUIDE} gives these instructions:\n\n{guide}"),
    }
}

fn read_guide(path: &Path) -> io::Result<String> {
    let target = path.canonicalize()?;
    if !target.is_file() || !target.extension().is_some_and(|end| end.eq_ignore_ascii_case("md")) {
        return Err(io::Error::other("it is neither a file nor a link to an .md file"));
    }
    let mut bytes = Vec::new();
    let is_cut =
        File::open(target)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes[..bytes.len().min(MAX_BYTES)]);
    let mut text = text.replace("\r\n", "\n").replace('\r', "\n");
    if is_cut {
        tracing::warn!(
            "{} is over the limit of 64 KiB, so the model gets its start",
            path.display()
        );
        text += "\n[The file goes on. Read the rest if you need it.]";
    } else if is_malformed {
        tracing::warn!("{} is not UTF-8, so some of its characters are lost", path.display());
    }
    Ok(text)
}
