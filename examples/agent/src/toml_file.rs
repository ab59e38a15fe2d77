//! The one reader of config and script files: limits, encodings, and errors that name a line.

use std::fmt::Display;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use scopetree_host::util::nearest;
use serde::Deserialize;
use serde::de::IntoDeserializer;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::text::{decode, one_line};

const MAX_BYTES: u64 = 1 << 20;
const MAX_DEPTH: usize = 32;

/// What is wrong with a file, as `path: line 3: message`.
#[derive(Debug, thiserror::Error)]
#[error("{}: {}{message}", path.display(), line.map(|n| format!("line {n}: ")).unwrap_or_default())]
pub(crate) struct FileError {
    path: PathBuf,
    line: Option<usize>,
    message: String,
}

/// What is wrong at some bytes of a file's text.
#[derive(Debug)]
pub(crate) struct Problem {
    span: Option<Range<usize>>,
    message: String,
}

impl Problem {
    pub(crate) fn at(span: Range<usize>, message: impl Display) -> Self {
        Self { span: Some(span), message: message.to_string() }
    }

    pub(crate) fn unknown(span: Range<usize>, what: &str, name: &str, known: &[&str]) -> Self {
        Self::at(span, describe_unknown(what, name, known))
    }

    /// Says where the key belongs, if the problem is that a table has one of `top_keys`.
    pub(crate) fn if_misplaced(mut self, top_keys: &[&str]) -> Self {
        let is_unknown = |key: &&&str| self.message.starts_with(&format!("unknown key `{key}`"));
        if let Some(key) = top_keys.iter().find(is_unknown) {
            self.message =
                format!("unknown key `{key}` in this table; move it above the first table");
        }
        self
    }

    fn line(&self, text: &str) -> Option<usize> {
        let before = text.bytes().take(self.span.as_ref()?.start);
        Some(before.filter(|byte| *byte == b'\n').count() + 1)
    }

    pub(crate) fn in_file(self, path: &Path, text: &str) -> FileError {
        let line = self.line(text);
        FileError { path: path.into(), line, message: one_line(&self.message, 400) }
    }
}

impl From<toml::de::Error> for Problem {
    fn from(error: toml::de::Error) -> Self {
        let message = error.message();
        // Serde lists the known keys, but only as text.
        let unknown = [("unknown field `", "key"), ("unknown variant `", "value")]
            .into_iter()
            .find_map(|(start, what)| Some((message.strip_prefix(start)?, what)));
        let message = if let Some((rest, what)) = unknown {
            let mut quoted = rest.split('`').step_by(2);
            let name = quoted.next().unwrap_or_default();
            describe_unknown(what, name, &quoted.collect::<Vec<_>>())
        } else if message.contains("recurs") {
            too_deep()
        } else {
            message
                .replacen("missing field", "missing key", 1)
                .replace("a nonzero u32", "1 or more")
        };
        Self { span: error.span(), message }
    }
}

fn describe_unknown(what: &str, name: &str, known: &[&str]) -> String {
    let hint = match nearest(name, known.iter().copied()) {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None if known.is_empty() => "there are none here".to_owned(),
        None => format!("expected one of {}", known.join(", ")),
    };
    format!("unknown {what} `{}`; {hint}", one_line(name, 64))
}

fn too_deep() -> String {
    format!("this is nested deeper than the limit of {MAX_DEPTH} levels")
}

/// The file's text, without a byte order mark and with `\n` line ends.
pub(crate) async fn read(path: &Path) -> Result<String, FileError> {
    let owned = path.to_owned();
    let text = tokio::task::spawn_blocking(move || read_now(&owned)).await;
    text.map_err(io::Error::from).flatten().map_err(|error| FileError {
        path: path.into(),
        line: None,
        message: format!("cannot read it: {error}"),
    })
}

fn read_now(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("it is larger than the limit of 1 MiB"));
    }
    let text = decode(&bytes).map_err(io::Error::other)?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The file's top table, with the place of each key and value.
pub(crate) fn parse(text: &str) -> Result<Spanned<DeTable<'_>>, Problem> {
    let table = DeTable::parse(text).map_err(|error| explain_syntax(error.into(), text))?;
    table.get_ref().values().try_for_each(|value| check_depth(value, 1))?;
    Ok(table)
}

/// Text pasted from a web page has characters that look right, and the parser does not name them.
fn explain_syntax(mut problem: Problem, text: &str) -> Problem {
    let looks_ascii =
        |c: &char| !c.is_ascii() && (c.is_whitespace() || "‘’“”\u{200b}".contains(*c));
    let line = problem.line(text).and_then(|number| text.lines().nth(number - 1));
    if let Some(odd) = line.and_then(|line| line.chars().find(looks_ascii)) {
        let code = u32::from(odd);
        problem.message += &format!(" (the line has a U+{code:04X}; use plain spaces and quotes)");
    }
    problem
}

fn check_depth(value: &Spanned<DeValue<'_>>, depth: usize) -> Result<(), Problem> {
    let inner = |value| check_depth(value, depth + 1);
    match value.get_ref() {
        _ if depth > MAX_DEPTH => Err(Problem::at(value.span(), too_deep())),
        DeValue::Table(table) => table.values().try_for_each(inner),
        DeValue::Array(array) => array.iter().try_for_each(inner),
        _ => Ok(()),
    }
}

pub(crate) fn deserialize<'a, T: Deserialize<'a>>(
    table: Spanned<DeTable<'a>>,
) -> Result<T, Problem> {
    Ok(T::deserialize(table.into_deserializer())?)
}

/// A value that is read as its flag is, so that `0` and `"0"` agree and `30` gets the same hint.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Flag<T>(pub(crate) T);

fn flag_text<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    })
}

impl<'de> Deserialize<'de> for Flag<std::time::Duration> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = flag_text(deserializer)?;
        scopetree_host::parse_duration(&text).map(Self).map_err(serde::de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Flag<scopetree_host::Ceiling> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        flag_text(deserializer)?.parse().map(Self).map_err(serde::de::Error::custom)
    }
}
