//! Lines to and from the client, within limits. The protocol's crate sets none.

use std::io;

use agent_client_protocol::Error;
use agent_client_protocol::ErrorCode;
use futures::{Sink, Stream};
use scopetree_host::util::{check_json, escape_json};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, watch};

/// Room for a prompt with several images.
const MAX_LINE_BYTES: usize = 32 << 20;
const MAX_VALUES: usize = 1 << 16;
/// With this much unwritten, updates wait.
const PAUSE_AT_BYTES: usize = 1 << 20;
/// Responses do not wait, so a client that asks and never reads is cut off.
const GIVE_UP_AT_BYTES: usize = 64 << 20;
/// Where a message that is cut off or broken still shows its id.
const HEAD_BYTES: usize = 1024;

/// The lines that the client has yet to read.
#[derive(Debug, Clone)]
pub(crate) struct Outbox {
    lines: mpsc::UnboundedSender<String>,
    bytes: watch::Sender<usize>,
}

impl Outbox {
    /// Also gives the future that writes the lines. It ends when a write fails.
    pub(crate) fn new(
        mut output: impl AsyncWrite + Send + Unpin,
    ) -> (Self, impl Future<Output = io::Result<()>> + Send) {
        let (lines, mut queued) = mpsc::unbounded_channel::<String>();
        let bytes = watch::Sender::new(0);
        let outbox = Self { lines, bytes: bytes.clone() };
        let writer = async move {
            while let Some(line) = queued.recv().await {
                output.write_all(line.as_bytes()).await?;
                output.flush().await?;
                bytes.send_modify(|bytes| *bytes -= line.len());
            }
            Ok(())
        };
        (outbox, writer)
    }

    pub(crate) fn sink(self) -> impl Sink<String, Error = io::Error> + Send {
        futures::sink::unfold(self, |outbox, line: String| {
            std::future::ready(outbox.push(&line).map(|()| outbox))
        })
    }

    pub(crate) async fn wait_for_capacity(&self) {
        let _ = self.bytes.subscribe().wait_for(|bytes| *bytes < PAUSE_AT_BYTES).await;
    }

    pub(crate) async fn wait_until_empty(&self) {
        let _ = self.bytes.subscribe().wait_for(|bytes| *bytes == 0).await;
    }

    fn push(&self, line: &str) -> io::Result<()> {
        if *self.bytes.borrow() > GIVE_UP_AT_BYTES {
            return Err(io::Error::other("the client has left 64 MiB unread"));
        }
        let line = escape_json(line) + "\n";
        self.bytes.send_modify(|bytes| *bytes += line.len());
        self.lines.send(line).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// The client's messages. One that cannot be read is answered here, under its id if it shows one.
pub(crate) fn incoming(
    input: impl AsyncRead + Send + Unpin,
    outbox: Outbox,
) -> impl Stream<Item = io::Result<String>> + Send {
    futures::stream::try_unfold((BufReader::new(input), outbox), async |(mut input, outbox)| {
        loop {
            // What is read waits in a queue without a limit, until the dispatch loop has its turn.
            tokio::task::yield_now().await;
            let Some(line) = read_line(&mut input).await? else { return Ok(None) };
            let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            if line.is_empty() {
                continue;
            }
            let problem = match check(line) {
                Ok(text) => return Ok(Some((text.to_owned(), (input, outbox)))),
                Err(problem) => problem,
            };
            let Envelope { id, method } = Envelope::of(line).unwrap_or_default();
            let error = Error::new(ErrorCode::PARSE_ERROR, format!("cannot read it: {problem}"));
            let response = json!({ "jsonrpc": "2.0", "id": id, "error": error }).to_string();
            if method.is_none() && !id.is_null() {
                // It was the answer to a request of ours, which fails rather than waits.
                return Ok(Some((response, (input, outbox))));
            }
            outbox.push(&response)?;
        }
    })
}

/// Of a line past the limit, one byte more than the limit is kept.
async fn read_line(input: &mut BufReader<impl AsyncRead + Unpin>) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    let count = input.take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut line).await?;
    let mut is_whole = line.ends_with(b"\n") || count <= MAX_LINE_BYTES;
    while !is_whole {
        let mut piece = Vec::new();
        input.take(64 << 10).read_until(b'\n', &mut piece).await?;
        is_whole = piece.is_empty() || piece.ends_with(b"\n");
    }
    Ok((count > 0).then_some(line))
}

fn check(line: &[u8]) -> anyhow::Result<&str> {
    anyhow::ensure!(line.len() <= MAX_LINE_BYTES, "it is longer than the limit of 32 MiB");
    check_json(line, MAX_VALUES)?;
    Ok(str::from_utf8(line)?)
}

#[derive(Default, Deserialize)]
struct Envelope {
    #[serde(deserialize_with = "number_or_string")]
    id: Value,
    method: Option<IgnoredAny>,
}

impl Envelope {
    /// Skipping a value checks less than reading it does. Failing that, the id is usually first.
    fn of(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(line).ok().or_else(|| {
            let head = String::from_utf8_lossy(&line[..line.len().min(HEAD_BYTES)]);
            let (before, _) = head.split_once("\"params\"")?;
            serde_json::from_str(&format!("{before}\"params\":null}}")).ok()
        })
    }
}

fn number_or_string<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    let text = <&serde_json::value::RawValue>::deserialize(deserializer)?.get();
    let id = (text.len() <= HEAD_BYTES).then(|| serde_json::from_str::<Value>(text).ok()).flatten();
    Ok(id.filter(|id| id.is_number() || id.is_string()).unwrap_or_default())
}
