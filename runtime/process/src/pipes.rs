//! The host's ends of a process's stdin and stdout.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::sys::{Reader, Writer};

/// What a terminal takes for the end of the input.
const CONTROL_D: &[u8] = b"\x04";

/// Writes to a process's stdin. Nothing is buffered.
///
/// Shutting down or dropping a pipe gives the process the end of its input. Shutting down a
/// terminal types Ctrl-D, and leaves it open.
#[derive(Debug)]
pub struct InputPipe {
    writer: Option<Writer>,
    terminal: bool,
    mid_line: bool,
}

impl InputPipe {
    pub(crate) fn new(writer: Writer, terminal: bool) -> Self {
        Self { writer: Some(writer), terminal, mid_line: false }
    }
}

impl AsyncWrite for InputPipe {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let writer = self.writer.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        let count = ready!(Pin::new(writer).poll_write(cx, bytes))?;
        if let Some(last) = bytes[..count].last() {
            self.mid_line = !matches!(last, b'\n' | b'\r' | 0x04);
        }
        Poll::Ready(Ok(count))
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
            ready!(self.as_mut().poll_write(cx, CONTROL_D))?;
        }
        self.poll_write(cx, CONTROL_D).map_ok(drop)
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
