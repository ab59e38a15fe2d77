//! Splits the CLI's output into lines, and reads each as a message.

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};

use crate::Message;

#[derive(Debug, PartialEq)]
pub(crate) enum Line {
    Message(Message),
    Unreadable(Unreadable),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Unreadable {
    /// Its first few characters.
    pub(crate) start: String,
    /// The request that it makes, on which the CLI now waits.
    pub(crate) request_id: Option<String>,
    /// It is what is left of a `result`.
    pub(crate) was_result: bool,
}

pub(crate) struct Lines<R> {
    reader: BufReader<R>,
    partial: Vec<u8>,
    limit: usize,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub(crate) fn new(reader: R, limit: usize) -> Self {
        Self { reader: BufReader::with_capacity(64 << 10, reader), partial: Vec::new(), limit }
    }

    /// The next line that is not blank, with or without its newline. Cancel safe.
    pub(crate) async fn next(&mut self) -> anyhow::Result<Option<Line>> {
        loop {
            let bytes = self.reader.fill_buf().await.context("cannot read Claude Code's output")?;
            let (ended, newline) = (bytes.is_empty(), bytes.iter().position(|&byte| byte == b'\n'));
            let piece = &bytes[..newline.unwrap_or(bytes.len())];
            ensure!(
                self.partial.len() + piece.len() <= self.limit,
                "Claude Code wrote a line longer than the limit of {} bytes",
                self.limit
            );
            self.partial.extend_from_slice(piece);
            let used = piece.len() + usize::from(newline.is_some());
            self.reader.consume(used);
            if newline.is_some() || ended {
                let line = std::mem::take(&mut self.partial);
                if !line.trim_ascii().is_empty() {
                    return Ok(Some(parse(&line)));
                } else if ended {
                    return Ok(None);
                }
            }
        }
    }

    /// Discards the rest, so that the writer is never blocked.
    pub(crate) async fn discard(&mut self) {
        let _ = tokio::io::copy_buf(&mut self.reader, &mut tokio::io::sink()).await;
    }
}

fn parse(line: &[u8]) -> Line {
    /// What can still be read of a line that is nested too deeply for a `Value`.
    #[derive(Deserialize)]
    struct Envelope {
        r#type: String,
        request_id: String,
    }
    let text = String::from_utf8_lossy(line);
    match serde_json::from_str(&text).or_else(|_| serde_json::from_str(&mend_surrogates(&text))) {
        Ok(value @ Value::Object(_)) => Line::Message(value.into()),
        _ => Line::Unreadable(Unreadable {
            start: text.chars().take(120).collect(),
            request_id: (serde_json::from_str::<Envelope>(&text).ok())
                .filter(|envelope| envelope.r#type == "control_request")
                .map(|envelope| envelope.request_id),
            // Inside a string these quotes would be escaped. The cost comes long before the type.
            was_result: [r#""type":"result""#, r#""total_cost_usd":"#]
                .iter()
                .any(|mark| text.contains(mark)),
        }),
    }
}

/// JavaScript cuts strings between the halves of a surrogate pair, and escapes the half that is
/// left. No Rust string can hold one, so it becomes U+FFFD.
fn mend_surrogates(json: &str) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let (mut mended, mut rest) = (String::with_capacity(json.len()), json);
    while let Some(at) = rest.find('\\') {
        mended.push_str(&rest[..at]);
        rest = &rest[at..];
        let (length, replacement) = match (unit(rest), rest.get(6..).and_then(unit)) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000)) => (12, None),
            (Some(0xD800..0xE000), _) => (6, Some("\\ufffd")),
            _ => (if rest.starts_with("\\\\") { 2 } else { 1 }, None),
        };
        mended.push_str(replacement.unwrap_or(&rest[..length]));
        rest = &rest[length..];
    }
    mended + rest
}

#[cfg(test)]
mod tests;
