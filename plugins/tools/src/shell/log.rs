//! A process's captured output as a job's output.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Weak,
};

use scopetree_host::{Chunk, Output, async_trait};

use super::terminal::Terminal;

/// An empty file in the directory of a job that has a terminal.
const TERMINAL_MARK: &str = "terminal";
/// A larger read renders its text on a blocking thread.
const LARGEST_QUICK_READ: usize = 256 << 10;

pub(super) struct Log {
    pub(super) output: scopetree_process::Output,
    /// The emulator that follows the job, for as long as one does.
    pub(super) terminal: Weak<Terminal>,
}

/// Lets any later reader of the job's directory know that the output is a terminal's.
pub(super) fn mark_as_terminal(dir: &Path) {
    // Without the mark, only the screen of the ended job is unavailable.
    let _ = std::fs::File::create(dir.join(TERMINAL_MARK));
}

type Read =
    fn(&scopetree_process::Output, u64, usize) -> io::Result<scopetree_process::Chunk<String>>;

impl Log {
    async fn read_with(&self, read: Read, cursor: u64, max_bytes: usize) -> anyhow::Result<Chunk> {
        let read = if max_bytes <= LARGEST_QUICK_READ {
            read(&self.output, cursor, max_bytes)?
        } else {
            let output = self.output.clone();
            tokio::task::spawn_blocking(move || read(&output, cursor, max_bytes)).await??
        };
        let mut chunk = Chunk::default();
        (chunk.text, chunk.next_cursor) = (read.data, read.next_cursor);
        (chunk.more, chunk.dropped_bytes) = (read.more, read.dropped_bytes);
        Ok(chunk)
    }
}

#[async_trait]
impl Output for Log {
    async fn read(&self, cursor: u64, max_bytes: usize) -> anyhow::Result<Chunk> {
        self.read_with(scopetree_process::Output::read, cursor, max_bytes).await
    }

    async fn tail(&self, cursor: u64, max_bytes: usize) -> anyhow::Result<Chunk> {
        self.read_with(scopetree_process::Output::read_tail, cursor, max_bytes).await
    }

    /// After an error it returns, and the caller's read reports that.
    async fn grown(&self, cursor: u64) {
        let mut written = cursor;
        while let Ok(now) = self.output.wait_past(written).await {
            // Half a character is nothing to read yet.
            if !self.output.read(cursor, 0).is_ok_and(|chunk| chunk.next_cursor <= cursor) {
                return;
            }
            if now <= written {
                return std::future::pending().await;
            }
            written = now;
        }
    }

    fn log_path(&self) -> Option<PathBuf> {
        Some(self.output.path())
    }

    async fn screen(&self) -> anyhow::Result<Option<String>> {
        let mark = self.output.path().with_file_name(TERMINAL_MARK);
        match self.terminal.upgrade() {
            Some(terminal) => terminal.screen().await.map(Some),
            None if tokio::fs::metadata(mark).await.is_ok() => {
                Terminal::new(self.output.clone(), None).screen().await.map(Some)
            }
            None => Ok(None),
        }
    }
}
