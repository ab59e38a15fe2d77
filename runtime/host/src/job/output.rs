use std::path::PathBuf;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

/// A job's output. Cursors are byte offsets from its start, and reading consumes nothing.
#[async_trait]
pub trait Output: Send + Sync + 'static {
    /// Reads up to `max_bytes` of text from `cursor` on.
    async fn read(&self, cursor: u64, max_bytes: usize) -> anyhow::Result<Chunk>;

    /// Reads the last `max_bytes` of what comes after `cursor`.
    async fn tail(&self, cursor: u64, max_bytes: usize) -> anyhow::Result<Chunk>;

    /// Waits until a read from `cursor` would find something, which may be never. Cancel safe.
    async fn grown(&self, cursor: u64);

    /// The file that holds the raw bytes.
    fn log_path(&self) -> Option<PathBuf> {
        None
    }

    /// What a person would see on the job's terminal, if it has one.
    async fn screen(&self) -> anyhow::Result<Option<String>> {
        Ok(None)
    }
}

impl std::fmt::Debug for dyn Output {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Output")
    }
}

/// A piece of a job's output.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Chunk {
    /// The text, cut on character boundaries.
    pub text: String,
    /// Where the next read should start.
    pub next_cursor: u64,
    /// Whether there is output past `next_cursor`.
    pub more: bool,
    /// How many bytes of the job's output were not kept.
    pub dropped_bytes: u64,
}

/// The [`Output`] of a job that has only a finished text.
#[derive(Debug, Clone, Default)]
pub(super) struct TextOutput(String);

impl TextOutput {
    pub(super) fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    fn start_at(&self, cursor: u64) -> usize {
        self.0.ceil_char_boundary(usize::try_from(cursor).unwrap_or(usize::MAX))
    }

    fn chunk(&self, start: usize, end: usize) -> Chunk {
        let text = self.0[start..end].to_owned();
        Chunk { text, next_cursor: end as u64, more: end < self.0.len(), dropped_bytes: 0 }
    }
}

#[async_trait]
impl Output for TextOutput {
    async fn read(&self, cursor: u64, max_bytes: usize) -> anyhow::Result<Chunk> {
        let start = self.start_at(cursor);
        let end = self.0.floor_char_boundary(start.saturating_add(max_bytes));
        // At least one character, or a reader with a tiny budget would never advance.
        Ok(self.chunk(start, end.max(self.0.ceil_char_boundary(start + 1))))
    }

    async fn tail(&self, cursor: u64, max_bytes: usize) -> anyhow::Result<Chunk> {
        let from = cursor.max(self.0.len().saturating_sub(max_bytes) as u64);
        Ok(self.chunk(self.start_at(from), self.0.len()))
    }

    async fn grown(&self, cursor: u64) {
        if self.start_at(cursor) == self.0.len() {
            std::future::pending().await
        }
    }
}
