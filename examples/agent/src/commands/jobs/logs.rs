//! `scopetree jobs logs`.

use std::io::IsTerminal;
use std::time::Duration;

use scopetree_host::store::JobRecord;
use scopetree_host::{Chunk, Output};
use tokio::time::{Instant, timeout_at};

use super::inspector::{Inspector, needs_resume, resume_hint};
use crate::console;
use crate::exit::{Exit, Failure};
use crate::listing::{json_line, write_failure};
use crate::text::printable;

const CHUNK_BYTES: usize = 256 << 10;
/// How often a follower asks whether the job has ended.
const CHECK_EVERY: Duration = Duration::from_millis(500);

pub(super) async fn run(
    inspector: &Inspector,
    id: &str,
    follow: bool,
    json: bool,
) -> Result<Exit, Failure> {
    let location = inspector.location(&inspector.job(id).await?.session).await?;
    let mut reader = Reader { cursor: 0, dropped_bytes: 0, json };
    let (job, output) = loop {
        inspector.settle(&[inspector.job(id).await?]).await?;
        // The state is read before the output, so that nothing written before the end is missed.
        let job = inspector.job(id).await?;
        let output = location.job(id).await?.output();
        let is_last = !follow || job.status.state.has_ended();
        let next_check = Instant::now() + CHECK_EVERY;
        loop {
            if let Some(exit) = reader.print_new(&*output).await? {
                return Ok(exit);
            }
            if is_last || timeout_at(next_check, output.grown(reader.cursor)).await.is_err() {
                break;
            }
        }
        if is_last || console::is_closed() || awaits_resume(inspector, &job).await? {
            break (job, output);
        }
    };
    if awaits_resume(inspector, &job).await? {
        tracing::warn!("{} has not ended: {}", job.status.job, resume_hint(&job));
    }
    if reader.dropped_bytes > 0 {
        tracing::warn!(
            "{} bytes from the middle of the output were not kept",
            reader.dropped_bytes
        );
    }
    if job.status.containment.is_some() && output.log_path().is_none() {
        tracing::warn!("the log is no longer kept, so this is only its end");
    }
    Ok(Exit::Success)
}

async fn awaits_resume(inspector: &Inspector, job: &JobRecord) -> Result<bool, Failure> {
    Ok(needs_resume(job) && inspector.session(&job.session).await?.owner.is_none())
}

struct Reader {
    cursor: u64,
    dropped_bytes: u64,
    json: bool,
}

impl Reader {
    /// Prints up to where the output ends now, so that a job which floods cannot keep it here.
    /// Gives an exit if stdout has lost its reader.
    async fn print_new(&mut self, output: &dyn Output) -> Result<Option<Exit>, Failure> {
        let end = output.tail(self.cursor, 1).await?.next_cursor;
        loop {
            let chunk = output.read(self.cursor, CHUNK_BYTES).await?;
            if chunk.next_cursor <= self.cursor {
                return Ok(None);
            }
            (self.cursor, self.dropped_bytes) = (chunk.next_cursor, chunk.dropped_bytes);
            if let Err(error) = console::print(self.render(chunk)?).await {
                return write_failure(error).map(Some);
            }
            if self.cursor >= end {
                return Ok(None);
            }
        }
    }

    fn render(&self, chunk: Chunk) -> anyhow::Result<String> {
        match () {
            () if self.json => json_line(&chunk),
            () if std::io::stdout().is_terminal() => Ok(printable(&chunk.text)),
            () => Ok(chunk.text),
        }
    }
}
