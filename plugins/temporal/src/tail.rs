//! The end of a job's output: all of it that travels.

use std::io;

use scopetree_host::Chunk;
use scopetree_process::{Output, render};
use serde::{Deserialize, Serialize};

/// How far from a cut an escape sequence is looked for.
const LONGEST_SEQUENCE: usize = 32;

/// Output that is not rendered yet, so that cursors are the byte offsets that they are locally.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Tail {
    start: u64,
    /// A byte that is not UTF-8 is a `?` here, which keeps the offsets.
    raw: String,
}

impl Tail {
    pub(crate) fn capture(output: &Output, max_bytes: usize) -> io::Result<Self> {
        // This leaves out a character or an escape sequence that is half written.
        let end = output.read_tail(0, 1)?.next_cursor;
        let mut chunk = output.read_bytes(end.saturating_sub(max_bytes as u64), max_bytes)?;
        if let Some(length) = end.checked_sub(chunk.start) {
            chunk.data.truncate(usize::try_from(length).unwrap_or(usize::MAX));
        }
        Ok(Self::new(chunk.start, &chunk.data))
    }

    /// Stands in for output that cannot be had.
    pub(crate) fn note(text: String) -> Self {
        Self { start: 0, raw: text }
    }

    fn new(start: u64, bytes: &[u8]) -> Self {
        let continues = |byte: &&u8| start > 0 && **byte & 0xc0 == 0x80;
        let stump = bytes.iter().take(3).take_while(continues).count();
        let mut raw = String::with_capacity(bytes.len());
        for piece in bytes[stump..].utf8_chunks() {
            raw.push_str(piece.valid());
            raw.extend(piece.invalid().iter().map(|_| '?'));
        }
        Self { start: start + stump as u64, raw }
    }

    /// How many bytes the job has written.
    pub(crate) fn end(&self) -> u64 {
        self.start.saturating_add(self.raw.len() as u64)
    }

    pub(crate) fn read(&self, cursor: u64, max_bytes: usize) -> Chunk {
        let from = self.index(cursor);
        let mut to = self.raw.floor_char_boundary(from.saturating_add(max_bytes));
        if to < self.raw.len() {
            to = self.open_sequence(to).filter(|at| *at > from).unwrap_or(to);
        }
        // At least one character, or a reader with a tiny budget would never advance.
        self.chunk(from, to.max(self.raw.ceil_char_boundary(from + 1)))
    }

    pub(crate) fn last(&self, cursor: u64, max_bytes: usize) -> Chunk {
        let from = self.index(cursor.max(self.end().saturating_sub(max_bytes as u64)));
        // Rendering drops a whole sequence, so beginning at its start adds no text.
        self.chunk(self.open_sequence(from).unwrap_or(from), self.raw.len())
    }

    fn index(&self, cursor: u64) -> usize {
        let index = usize::try_from(cursor.saturating_sub(self.start)).unwrap_or(usize::MAX);
        self.raw.ceil_char_boundary(index)
    }

    /// Where the escape sequence begins that a cut at `at` would split.
    fn open_sequence(&self, at: usize) -> Option<usize> {
        let near = self.raw.ceil_char_boundary(at.saturating_sub(LONGEST_SEQUENCE));
        let escape = near + self.raw[near..at].rfind('\x1b')?;
        render(format!("{}x", &self.raw[escape..at]).as_bytes()).is_empty().then_some(escape)
    }

    fn chunk(&self, from: usize, to: usize) -> Chunk {
        let mut chunk = Chunk::default();
        chunk.text = render(&self.raw.as_bytes()[from..to]);
        chunk.next_cursor = self.start.saturating_add(to as u64);
        (chunk.more, chunk.dropped_bytes) = (to < self.raw.len(), self.start);
        chunk
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cursors_are_offsets_into_all_that_was_written() {
        let tail = Tail::new(100, b"\xa9ab\xffcd");
        let chunk = tail.read(0, 3);
        assert_eq!((&*chunk.text, chunk.next_cursor, chunk.more), ("ab?", 104, true));
        assert_eq!(chunk.dropped_bytes, 101);
        assert_eq!(tail.last(0, 2).text, "cd");
        assert_eq!(tail.read(u64::MAX, usize::MAX).next_cursor, 106);
    }

    #[test]
    fn no_cut_splits_a_character_or_a_colour() {
        let tail = Tail::new(0, "é\x1b[32m日本\x1b[0m ok\n".repeat(3).as_bytes());
        let whole = "é日本 ok\n".repeat(3);
        for max_bytes in 6..60 {
            let (mut text, mut cursor) = (String::new(), 0);
            while cursor < tail.end() {
                let chunk = tail.read(cursor, max_bytes);
                text += &chunk.text;
                cursor = chunk.next_cursor;
            }
            assert_eq!(text, whole);
            let last = tail.last(0, max_bytes).text;
            assert!(whole.ends_with(&last) && last.len() <= max_bytes, "{last:?}");
        }
    }
}
