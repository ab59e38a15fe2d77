//! Floor 8: what answers a session's prompts, and how it talks to the host.

mod link;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use scopetree::Scope;
use tokio::sync::Notify;

pub use self::link::Link;
use crate::base::{Error, ErrorCode, deadline_in, dispose, expiry};
use crate::session::Session;

/// Runs a session's turns: the [`Agent`](crate::Agent) loop, or an outside program.
///
/// A backend only reports what happens, through its [`Link`]. The host decides when an answer is
/// final, by one rule for all backends.
///
/// ```
/// use scopetree_host::testing::TestHost;
/// use scopetree_host::{Backend, Link, Message, SessionOptions, Terminal, async_trait};
///
/// struct Shouter;
///
/// #[async_trait]
/// impl Backend for Shouter {
///     async fn run(&self, link: Link) -> anyhow::Result<()> {
///         loop {
///             link.wait_for_input().await;
///             link.turn_started();
///             let input = link.take_input().await?;
///             link.count_model_call()?;
///             let answer = input.as_ref().and_then(Message::text).unwrap_or("").to_uppercase();
///             link.record(Message::assistant(&answer, Vec::new())).await?;
///             link.turn_ended(Terminal::answer(answer)).await;
///             link.idle();
///         }
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> anyhow::Result<()> {
/// let test = TestHost::start([]).await;
/// let session = test.open(SessionOptions::new().backend(Shouter)).await;
/// assert_eq!(session.query("hello").await?.outcome().await.text, "HELLO");
/// # Ok(()) }
/// ```
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// Serves one session, from its first input until [`Link::scope`] closes.
    ///
    /// The host closes that scope to stop everything: at a ceiling, for a dropped query, or with
    /// the session. Returning ends a running query as `ended`. Either way, new input leads to a
    /// new call.
    async fn run(&self, link: Link) -> anyhow::Result<()>;

    /// Whether it passes on a message's [images](crate::Message::images). If not, which is the
    /// default, its session refuses to store any.
    fn reads_images(&self) -> bool {
        false
    }

    /// Whether the backend knows in advance that it cannot say what its model calls cost in
    /// dollars. The default is `false`.
    ///
    /// If so, a [budget](crate::Budget) in dollars is refused at once. Otherwise it is refused
    /// after the first call whose usage has no price.
    fn lacks_price(&self) -> bool {
        false
    }

    /// Whether it ends its turns with JSON in the query's [format](Link::answer_format). If not,
    /// which is the default, a query that has one is refused.
    fn gives_typed_answers(&self) -> bool {
        false
    }

    /// Whether it can continue a conversation from the stored messages alone. If not, which is the
    /// default, it cannot serve a [fork](crate::Location::fork).
    fn reads_conversation(&self) -> bool {
        false
    }
}

#[async_trait]
impl<B: Backend + ?Sized> Backend for Arc<B> {
    async fn run(&self, link: Link) -> anyhow::Result<()> {
        B::run(self, link).await
    }

    fn reads_images(&self) -> bool {
        B::reads_images(self)
    }

    fn lacks_price(&self) -> bool {
        B::lacks_price(self)
    }

    fn gives_typed_answers(&self) -> bool {
        B::gives_typed_answers(self)
    }

    fn reads_conversation(&self) -> bool {
        B::reads_conversation(self)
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
        let returned = Notify::new();
        let mut stopped_by_host = true;
        let run = async {
            let result = connection.scoped("run", async |scope| {
                let result = backend.run(Link::new(session, scope)).await;
                returned.notify_one();
                result
            });
            let result = result.await;
            stopped_by_host = connection.is_closing();
            // A turn that reaches a limit ends its query, whose stop can overtake the turn's error.
            let is_limit = |error: &Error| error.code() == ErrorCode::LimitReached;
            if let Err(cause) = connection.close().await
                && !cause.only().is_some_and(is_limit)
            {
                tracing::warn!(session = %session.id(), "the backend's cleanup failed: {cause}");
            }
            result.err().map(Error::from)
        };
        let error = tokio::select! {
            biased;
            error = run => error,
            error = overdue_cleanup(session, &connection, &returned) => {
                stopped_by_host = connection.is_closing();
                connection.request_close();
                Some(error)
            }
        };
        let store_failed = error.as_ref().is_some_and(|error| error.code() == ErrorCode::Store);
        let control = session.state().update(|state| state.disconnect(error, stopped_by_host));
        dispose("a backend's control", control);
        session.core().trace.turn_ended(None);
        session.core().save_soon();
        if store_failed {
            // Its input still calls for a turn, which must not be tried without a pause.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

/// Waits until a run that has ended has been cleaning up for too long. What hangs stays in the
/// tree and is named, and the session goes on without it (rule 6).
async fn overdue_cleanup(session: &Session, connection: &Scope, returned: &Notify) -> Error {
    tokio::select! {
        biased;
        () = connection.closing() => {}
        () = returned.notified() => {}
    }
    let limit = session.env().deadlines.close;
    expiry(deadline_in(limit)).await;
    let message = format!("the cleanup of {} did not finish within {limit:?}", connection.path());
    session.state().update(|state| state.warn(&message));
    Error::new(ErrorCode::Cancelled, message)
}
