use std::io;

use crate::tree::{Kind, Origin, role};
use crate::{Fiber, Scope};

/// The request to stop that [`Scope::close_on_signal`] received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// `SIGINT`, or Ctrl-C on Windows.
    Interrupt,
    /// `SIGTERM`, or Ctrl-Break on Windows.
    Terminate,
}

impl Signal {
    /// The status with which a shell expects a program to exit after this signal: 130 or 143.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Interrupt => 130,
            Self::Terminate => 143,
        }
    }
}

impl Scope {
    /// Requests the close on `SIGINT` or `SIGTERM`. The handlers are in place on return.
    ///
    /// Joining the fiber tells which signal came, or fails as interrupted if the scope closed for
    /// another reason. As with all of tokio's signal handling, these signals no longer end the process
    /// for the rest of its life, so bound the close with [`close_within`](Self::close_within).
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime that has I/O enabled.
    #[track_caller]
    pub fn close_on_signal(&self) -> io::Result<Fiber<Signal>> {
        #[cfg(unix)]
        let (mut interrupt, mut terminate) = {
            use tokio::signal::unix::{SignalKind, signal};
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
        };
        #[cfg(windows)]
        let (mut interrupt, mut terminate) =
            (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_break()?);

        let scope = self.clone();
        let origin = Origin::here("close_on_signal", Kind::Fiber).with_role(role::WATCHER);
        Ok(self.fork_from(origin, async move |_| {
            let signal = tokio::select! {
                _ = interrupt.recv() => Signal::Interrupt,
                _ = terminate.recv() => Signal::Terminate,
            };
            scope.request_close();
            Ok(signal)
        }))
    }
}
