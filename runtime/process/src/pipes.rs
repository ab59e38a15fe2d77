//! The host's ends of a process's stdin and stdout.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::sys::{self, Reader, Writer};

/// What a terminal takes for the end of the input.
const CONTROL_D: &[u8] = b"\x04";
/// A terminal that collects lines drops what is past 4,095 bytes of one, or 1,023 on other systems.
const LONGEST_LINE: usize = if cfg!(target_os = "linux") { 4000 } else { 1000 };

/// Writes to a process's stdin. Nothing is buffered.
///
/// Shutting down or dropping a pipe gives the process the end of its input. Shutting down a
/// terminal types Ctrl-D, and leaves it open. A line that is too long for a terminal is handed over
/// in parts, so that all of it arrives.
#[derive(Debug)]
pub struct InputPipe {
    writer: Option<Writer>,
    terminal: bool,
    mid_line: bool,
    /// At most this many bytes wait in the terminal for the end of their line.
    collected: usize,
    /// The last byte was text, so at least that one waits.
    after_text: bool,
}

impl InputPipe {
    pub(crate) fn new(writer: Writer, terminal: bool) -> Self {
        Self { writer: Some(writer), terminal, mid_line: false, collected: 0, after_text: false }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let writer = self.writer.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        let count = ready!(Pin::new(writer).poll_write(cx, bytes))?;
        let ends_line = |byte: &u8| matches!(byte, b'\n' | b'\r' | 0x04);
        if let Some(last) = bytes[..count].last() {
            self.mid_line = !ends_line(last);
            self.after_text = !last.is_ascii_control() || *last == b'\t';
            let since_end = bytes[..count].iter().rev().position(ends_line);
            self.collected = since_end.unwrap_or(self.collected.saturating_add(count));
        }
        Poll::Ready(Ok(count))
    }
}

impl AsyncWrite for InputPipe {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if !self.terminal || !self.writer.as_ref().is_some_and(sys::collects_lines) {
            let sent = self.poll_send(cx, bytes);
            self.collected = 0;
            return sent;
        }
        // After text, Ctrl-D hands the line over. With nothing waiting it would end the input.
        let continues = bytes.first().is_some_and(|byte| *byte != CONTROL_D[0]);
        if self.collected >= LONGEST_LINE && self.after_text && continues {
            ready!(self.poll_send(cx, CONTROL_D))?;
        }
        let room = LONGEST_LINE.saturating_sub(self.collected).max(1);
        self.poll_send(cx, &bytes[..bytes.len().min(room)])
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.terminal {
            self.writer = None;
            return Poll::Ready(Ok(()));
        }
        // In mid-line, the first Ctrl-D only hands the line over.
        if self.mid_line {
            ready!(self.poll_send(cx, CONTROL_D))?;
        }
        self.poll_send(cx, CONTROL_D).map_ok(drop)
    }
}

/// Reads a process's stdout. It ends when no process holds the other end.
#[derive(Debug)]
pub struct OutputPipe(pub(crate) Reader);

impl AsyncRead for OutputPipe {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Pipes {
    pub(crate) stdin: Option<InputPipe>,
    pub(crate) stdout: Option<OutputPipe>,
}
