//! Small things that the host needs, and that plugins and stores tend to need too.

use std::fs::DirBuilder;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

pub use super::error::describe;
pub use super::json::check_json;
use super::shorten;

/// The candidate that `wanted` is most likely a misspelling of, for a "did you mean" hint.
pub fn nearest<'a>(wanted: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let wanted = shorten(wanted, 128).to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&wanted, candidate), candidate))
        // The first measure misses a slip in a short word.
        .filter(|(likeness, near)| *likeness > 0.7 || strsim::osa_distance(&wanted, near) == 1)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// Creates a directory and its missing parents, on Unix for this user alone.
///
/// One that exists keeps its permissions.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => io::ErrorKind::NotADirectory.into(),
        _ => error,
    })
}

/// Whether the host of a URL, such as `localhost` or `[::1]`, is this machine. No name is looked up.
pub fn is_loopback(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// A duration in the unit of statuses and records. One that is too long gives the largest number.
pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Whether `character` is legal in a JSON string but can affect a terminal or a line splitter: DEL,
/// the C1 controls, line separators, and changes of writing direction.
pub fn is_high_control(character: char) -> bool {
    matches!(
        character,
        '\x7f'..='\u{9f}' | '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    )
}

/// The same JSON with each [high control](is_high_control) escaped, so that it is safe to print.
pub fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len() + 1);
    for character in json.chars() {
        match is_high_control(character) {
            true => escaped += &format!("\\u{:04x}", u32::from(character)),
            false => escaped.push(character),
        }
    }
    escaped
}
