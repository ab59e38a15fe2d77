//! Ctrl-C, SIGTERM and SIGHUP.

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use scopetree::Scope;

/// A request to stop, as the exit code with which a shell expects the program to answer it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Signal(u8);

impl Signal {
    const HANG_UP: Self = Self(129);

    pub(crate) fn exit_code(self) -> u8 {
        self.0
    }
}

/// Once this exists, a signal no longer ends the process, so every long wait must heed it.
///
/// A command only has to clean up and return: the exit code becomes the signal's by itself.
/// Further signals are ignored, since the cleanup has deadlines of its own.
#[derive(Clone)]
pub(crate) struct Signals(Shared<BoxFuture<'static, Option<Signal>>>);

impl Signals {
    pub(crate) fn listen(scope: &Scope) -> std::io::Result<Self> {
        let scope = scope.child("signals");
        let stop = scope.close_on_signal()?.join();
        let stop = stop.map(|signal| Some(Signal(signal.ok()?.exit_code())));
        let hang_up = hang_up()?;
        let first = async move {
            tokio::select! {
                biased;
                signal = stop => signal,
                () = hang_up => Some(Signal::HANG_UP),
            }
        };
        Ok(Self(first.boxed().shared()))
    }

    /// The first signal, at once if it has come already. Cancel safe.
    pub(crate) async fn wait(&self) -> Signal {
        match self.0.clone().await {
            Some(signal) => signal,
            None => std::future::pending().await,
        }
    }

    pub(crate) fn received(&self) -> Option<Signal> {
        self.0.clone().now_or_never().flatten()
    }

    /// Runs `work`, and drops it if a signal comes first.
    pub(crate) async fn or_stop<T>(&self, work: impl Future<Output = T>) -> Result<T, Signal> {
        tokio::select! {
            biased;
            signal = self.wait() => Err(signal),
            done = work => Ok(done),
        }
    }
}

/// Waits for SIGHUP, unless the program was started with it ignored, as by `nohup`.
#[cfg(unix)]
fn hang_up() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let listener = (!ignores_hang_up()).then(|| signal(SignalKind::hangup())).transpose()?;
    Ok(async move {
        match listener {
            Some(mut listener) => listener.recv().map(drop).await,
            None => std::future::pending().await,
        }
    })
}

#[cfg(not(unix))]
fn hang_up() -> std::io::Result<impl Future<Output = ()>> {
    Ok(std::future::pending())
}

#[cfg(unix)]
#[expect(unsafe_code, reason = "no safe interface reads a signal's disposition")]
fn ignores_hang_up() -> bool {
    // SAFETY: all zeroes are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
