//! The screen of a job that has a terminal, and the answers to its questions.

use std::{fmt::Write, num::NonZeroU16, sync::Arc, time::Duration};

use scopetree_process::{InputPipe, Output};
use tokio::{io::AsyncWriteExt, sync::Mutex};
use vt100::{Callbacks, Parser, Screen};

/// The size that [`Stdin::Pty`](scopetree_process::Stdin::Pty) has.
const ROWS: NonZeroU16 = NonZeroU16::new(40).unwrap();
const COLUMNS: NonZeroU16 = NonZeroU16::new(120).unwrap();
/// An emulator that is further behind than this skips ahead, so a flood costs it little.
const LONGEST_BACKLOG: u64 = 256 << 10;
/// One escape sequence can repeat a character 65,535 times, so a step is kept short.
const STEP_BYTES: usize = 1024;
/// How long a program that asks may leave the answer unread.
const ANSWER_PATIENCE: Duration = Duration::from_secs(1);

/// An emulator that reads a job's output.
pub(super) struct Terminal {
    output: Output,
    emulator: Arc<Mutex<Emulator>>,
    stdin: Option<Arc<Mutex<InputPipe>>>,
}

struct Emulator {
    parser: Parser<Answers>,
    cursor: u64,
}

impl Terminal {
    /// Without `stdin`, it answers nothing.
    pub(super) fn new(output: Output, stdin: Option<Arc<Mutex<InputPipe>>>) -> Self {
        let parser = Parser::new_with_callbacks(ROWS, COLUMNS, 0, Answers::default());
        Self { output, emulator: Arc::new(Mutex::new(Emulator { parser, cursor: 0 })), stdin }
    }

    /// Keeps up with the output until that ends or cannot be read.
    pub(super) async fn follow(&self) {
        while let Ok(seen) = self.catch_up().await
            && self.output.wait_past(seen).await.is_ok_and(|written| written > seen)
        {}
    }

    /// What a person would see now.
    pub(super) async fn screen(&self) -> anyhow::Result<String> {
        self.catch_up().await?;
        let contents = self.emulator.lock().await.parser.screen().contents();
        Ok(contents.lines().map(|line| line.trim_end().to_owned() + "\n").collect())
    }

    /// Reads what has been written so far, and returns how much that is.
    async fn catch_up(&self) -> anyhow::Result<u64> {
        let written = self.output.written()?;
        loop {
            let (mut emulator, output) =
                (self.emulator.clone().lock_owned().await, self.output.clone());
            if emulator.cursor >= written {
                return Ok(written);
            }
            let step = tokio::task::spawn_blocking(move || emulator.step(&output, written));
            let answers = step.await??;
            if let Some(stdin) = self.stdin.as_ref().filter(|_| !answers.is_empty()) {
                let answer = async { stdin.lock().await.write_all(answers.as_bytes()).await };
                let _ = tokio::time::timeout(ANSWER_PATIENCE, answer).await;
            }
        }
    }
}

impl Emulator {
    /// Reads on towards `written`, and returns the answers that are owed.
    fn step(&mut self, output: &Output, written: u64) -> std::io::Result<String> {
        let from = self.cursor.max(written.saturating_sub(LONGEST_BACKLOG));
        let chunk = output.read_bytes(from, STEP_BYTES)?;
        // Nothing is left to read where the disk took nothing.
        self.cursor = if chunk.data.is_empty() { written } else { chunk.next_cursor };
        self.parser.process(&chunk.data);
        Ok(std::mem::take(&mut self.parser.callbacks_mut().0))
    }
}

/// What a terminal would type in reply. No answer is itself a question, so an echo starts no loop.
#[derive(Default)]
struct Answers(String);

impl Callbacks for Answers {
    fn unhandled_csi(
        &mut self,
        screen: &mut Screen,
        prefix: Option<u8>,
        _: Option<u8>,
        parameters: &[&[u16]],
        action: char,
    ) {
        let (row, column) = screen.cursor_position();
        let (row, column) = (row + 1, (column + 1).min(COLUMNS.get()));
        let _ = match (prefix, parameters, action) {
            (None, [[5]], 'n') => write!(self.0, "\x1b[0n"),
            (None, [[6]], 'n') => write!(self.0, "\x1b[{row};{column}R"),
            (Some(b'?'), [[6]], 'n') => write!(self.0, "\x1b[?{row};{column}R"),
            // It says that it is a VT220.
            (None, [] | [[0]], 'c') => write!(self.0, "\x1b[?62;22c"),
            (Some(b'>'), [] | [[0]], 'c') => write!(self.0, "\x1b[>1;10;0c"),
            (None, [[18]], 't') => write!(self.0, "\x1b[8;{ROWS};{COLUMNS}t"),
            _ => Ok(()),
        };
    }

    /// Its colours are white on black.
    fn unhandled_osc(&mut self, _: &mut Screen, parameters: &[&[u8]]) {
        self.0 += match parameters {
            [b"10", b"?"] => "\x1b]10;rgb:ffff/ffff/ffff\x1b\\",
            [b"11", b"?"] => "\x1b]11;rgb:0000/0000/0000\x1b\\",
            _ => "",
        };
    }
}
