//! Ctrl-C and SIGTERM.

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use scopetree::{Scope, Signal};

/// Once this exists, a signal no longer ends the process, so every long wait must heed it.
///
/// A command only has to clean up and return: the exit code becomes the signal's by itself.
/// Further signals are ignored, since the cleanup has deadlines of its own.
#[derive(Clone)]
pub(crate) struct Signals(Shared<BoxFuture<'static, Option<Signal>>>);

impl Signals {
    pub(crate) fn listen(scope: &Scope) -> std::io::Result<Self> {
        let listener = scope.child("signals").close_on_signal()?;
        Ok(Self(listener.join().map(Result::ok).boxed().shared()))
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
