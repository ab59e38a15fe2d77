//! Where the prompt comes from.

use std::io::IsTerminal;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use crate::exit::Failure;
use crate::text::decode;

/// The host's own limit on a message.
pub(super) const MAX_BYTES: u64 = 8 << 20;
/// An orchestrator may leave stdin open and never write, and a resume needs no prompt.
const OPTIONAL_WAIT: Duration = Duration::from_secs(1);

/// What to do without a prompt on the command line.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fallback<'a> {
    None,
    /// Use the script's own, and leave stdin alone.
    Script(&'a str),
    /// Go on with what the resumed session owes.
    CarryOn,
}

pub(super) async fn read(given: Option<String>, fallback: Fallback<'_>) -> Result<String, Failure> {
    let optional = fallback == Fallback::CarryOn;
    let prompt = match (given, fallback) {
        (Some(prompt), _) if prompt == "-" => read_stdin(false).await?,
        (Some(prompt), _) => prompt,
        (None, Fallback::Script(prompt)) => prompt.to_owned(),
        (None, _) if std::io::stdin().is_terminal() => String::new(),
        (None, _) => read_stdin(optional).await?,
    };
    if prompt.trim().is_empty() && !optional {
        return Err(Failure::usage("there is no prompt: pass one as an argument or on stdin"));
    }
    Ok(prompt)
}

async fn read_stdin(optional: bool) -> Result<String, Failure> {
    let refuse = |why: &dyn std::fmt::Display| Failure::usage(format!("the prompt on stdin {why}"));
    let mut stdin = BufReader::new(tokio::io::stdin());
    if optional && tokio::time::timeout(OPTIONAL_WAIT, stdin.fill_buf()).await.is_err() {
        tracing::warn!("stdin is silent, so there is no new prompt; pass - to wait for one");
        return Ok(String::new());
    }
    let mut bytes = Vec::new();
    let read = stdin.take(MAX_BYTES + 1).read_to_end(&mut bytes).await;
    read.map_err(|error| refuse(&format_args!("cannot be read: {error}")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(refuse(&"is larger than the limit of 8 MiB"));
    }
    let text = decode(&bytes).map_err(|why| refuse(&format_args!("cannot be read: {why}")))?;
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}
