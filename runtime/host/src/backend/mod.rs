//! Floor 8: what answers a session's prompts, and how it talks to the host.

mod link;

use std::sync::Arc;

use async_trait::async_trait;
use scopetree::Scope;

pub use self::link::Link;
use crate::base::unless_interrupted;
use crate::session::Session;

/// Runs a session's turns: the [`Agent`](crate::Agent) loop, or an outside program.
///
/// A backend only reports what happens, through its [`Link`]. The host decides when an answer is
/// final, by one rule for all backends.
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// Serves one session, from its first input until [`Link::scope`] closes.
    ///
    /// The host closes that scope to stop everything: at a ceiling, for a dropped query, or with
    /// the session. Returning ends a running query as `ended`. Either way, new input leads to a
    /// new call.
    async fn run(&self, link: Link) -> anyhow::Result<()>;
}

#[async_trait]
impl<B: Backend + ?Sized> Backend for Arc<B> {
    async fn run(&self, link: Link) -> anyhow::Result<()> {
        B::run(self, link).await
    }
}

impl std::fmt::Debug for dyn Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Backend")
    }
}

/// Runs the backend whenever there is input for it, one run at a time.
pub(crate) async fn drive(
    session: &Session,
    scope: &Scope,
    backend: &dyn Backend,
) -> anyhow::Result<()> {
    loop {
        let connection = session.state().update_when(|state| state.connect(scope)).await;
        let result = connection
            .scoped("run", async |scope| {
                let result = backend.run(Link::new(session, scope.clone())).await;
                unless_interrupted(&scope, result).await
            })
            .await;
        let stopped_by_host = connection.is_closing();
        if let Err(cause) = connection.close().await {
            tracing::warn!(session = %session.id(), "the backend's cleanup failed: {cause}");
        }
        let error = result.err().map(|cause| cause.summary());
        let _control = session.state().update(|state| state.disconnect(error, stopped_by_host));
    }
}
