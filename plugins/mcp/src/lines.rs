//! Checks each line from a client or a server before rmcp parses it.
//!
//! rmcp drops a line that it cannot parse, which leaves a call unanswered. It also needs some
//! hundred bytes for each JSON value, however short.

use std::io;

use scopetree_host::util::check_json;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{json, value::RawValue};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio_util::io::StreamReader;

use crate::MAX_LINE_BYTES;

/// The method of the request that stands in for one that cannot be read. Its `message` says why.
pub(crate) const UNREADABLE: &str = "scopetree/unreadable";
const INVALID_REQUEST: i32 = -32600;
const PIECE_BYTES: usize = 64 << 10;
const LONGEST_ID: usize = 1024;

/// `input`, with each message that cannot be read or has over `max_values` JSON values replaced.
///
/// Under the same id, a request becomes [`UNREADABLE`] and a response becomes an error.
pub(crate) fn checked(
    input: impl AsyncRead + Send + Unpin + 'static,
    max_values: usize,
) -> impl AsyncRead + Send + Unpin + 'static {
    let start = (BufReader::new(input), true);
    let lines = futures::stream::try_unfold(start, move |(mut input, at_start)| async move {
        let mut line = Vec::new();
        let longest = if at_start { MAX_LINE_BYTES } else { PIECE_BYTES };
        if (&mut input).take(longest as u64).read_until(b'\n', &mut line).await? == 0 {
            return io::Result::Ok(None);
        }
        // A line that is too long passes in pieces, and rmcp refuses it.
        let at_end = line.ends_with(b"\n");
        if at_start && at_end {
            line = check(line, max_values);
        }
        Ok(Some((io::Cursor::new(line), (input, at_end))))
    });
    StreamReader::new(Box::pin(lines))
}

/// Skipping a value checks much less than reading it does, so this is found in most broken lines.
#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    id: &'a RawValue,
    method: Option<IgnoredAny>,
}

pub(crate) fn check(line: Vec<u8>, max_values: usize) -> Vec<u8> {
    let json = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
    let Err(error) = check_json(json, max_values) else {
        return line;
    };
    let message = format!("the message cannot be read: {error}");
    let text = String::from_utf8_lossy(json);
    let envelope = serde_json::from_str::<Envelope<'_>>(&text).ok();
    let Some(Envelope { id, method }) = envelope.filter(|e| e.id.get().len() <= LONGEST_ID) else {
        return b"\n".into();
    };
    let rest = match method {
        Some(_) => format!(r#""method":"{UNREADABLE}","params":{}"#, json!({ "message": message })),
        None => format!(r#""error":{}"#, json!({ "code": INVALID_REQUEST, "message": message })),
    };
    format!("{{\"jsonrpc\":\"2.0\",\"id\":{id},{rest}}}\n").into()
}
