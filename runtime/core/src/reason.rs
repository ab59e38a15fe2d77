use std::any::Any;
use std::error::Error;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::Cause;

/// Context added further up than this many times is left out, so that deep trees stay linear.
const MAX_CONTEXTS: usize = 32;

/// Which sort of thing a [`Reason`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReasonKind {
    /// A body or finalizer returned an error. A timeout is the error [`TimedOut`](crate::TimedOut).
    Failure,
    /// A body or finalizer panicked.
    Panic,
    /// A body was stopped before it finished.
    Interruption,
    /// Work was refused because its scope was closing or closed, or an error was a [`Refusal`].
    Closed,
}

/// An error that means "refused because I am shutting down".
///
/// An error that is a `Refusal`, or has one among its [sources](Error::source), is treated like the
/// error with which a closed scope refuses work. It is never retried. It counts as a normal ending
/// in code that is itself being closed, and as a failure anywhere else.
///
/// ```
/// use scopetree::{Refusal, Scope};
///
/// #[derive(Debug, thiserror::Error)]
/// enum PoolError {
///     #[error("the pool is shutting down")]
///     ShuttingDown(#[source] Refusal),
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let app = Scope::root("app");
/// let query = app.fork("query", async |_| Err::<(), _>(PoolError::ShuttingDown(Refusal).into()));
/// let cause = query.join().await.unwrap_err();
/// assert!(cause.is_closed() && cause.find::<PoolError>().is_some());
/// # }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error("refused while closing")]
pub struct Refusal;

/// One thing that went wrong, and where. A [`Cause`] holds one or more.
#[derive(Clone)]
pub struct Reason {
    event: Arc<Event>,
    /// Errors that wrapped this reason in `anyhow` context on its way up, innermost first.
    contexts: Vec<Arc<anyhow::Error>>,
    pub(crate) weight: Weight,
}

/// How much a reason matters where it is now. That can change on its way up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Weight {
    /// It is how a close normally goes.
    Normal,
    /// Somebody must hear of it, unless a combinator tolerates it.
    Fault,
    /// A finalizer ended with it, and nothing tolerates that.
    FailedCleanup,
}

/// Who will be given a failure that is being logged.
#[derive(Clone, Copy)]
pub(crate) enum Heard {
    AfterCleanup,
    IfJoined,
    ByNobody,
}

struct Event {
    what: What,
    site: Site,
    /// 0 until it is logged, 1 once it has been for information, and 2 once as a problem.
    logged: AtomicU8,
}

pub(crate) enum What {
    Failure(anyhow::Error),
    Panic(String),
    /// `by_owner`: the scope above closed, as against somebody stopping this very body.
    Interruption {
        by_owner: bool,
    },
    Closed(Option<anyhow::Error>),
}

/// The error and its sources, as far as the first `Cause`, which speaks for the rest.
fn links(error: &anyhow::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    let mut has_ended = false;
    error.chain().take_while(move |link| !std::mem::replace(&mut has_ended, link.is::<Cause>()))
}

/// The text of each link that adds something.
fn messages(error: &anyhow::Error) -> Vec<String> {
    let mut told: Vec<String> = Vec::new();
    for link in links(error) {
        if link.is::<Refusal>() && !told.is_empty() {
            break;
        }
        let cause = link.downcast_ref::<Cause>();
        let text = cause.map_or_else(|| link.to_string(), Cause::summary);
        // Some errors print their source themselves.
        if !told.last().is_some_and(|last| *last == text || last.ends_with(&format!(": {text}"))) {
            told.push(text);
        }
    }
    told
}

impl What {
    pub(crate) fn error(error: anyhow::Error) -> Self {
        let is_refusal = |link: &(dyn Error + 'static)| {
            link.is::<Refusal>() || link.downcast_ref().is_some_and(Cause::is_only_refusals)
        };
        let is_refusal = error.is::<Refusal>() || links(&error).any(is_refusal);
        if is_refusal { Self::Closed(Some(error)) } else { Self::Failure(error) }
    }

    pub(crate) fn panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        Self::Panic(text.unwrap_or("a value that is not text").to_owned())
    }
}

/// A place in the tree and in the source.
pub(crate) struct Site {
    pub(crate) path: String,
    pub(crate) location: &'static Location<'static>,
}

impl Reason {
    pub(crate) fn new(what: What, site: Site) -> Self {
        let is_fault = matches!(what, What::Failure(_) | What::Panic(_));
        let weight = if is_fault { Weight::Fault } else { Weight::Normal };
        let event = Event { what, site, logged: AtomicU8::new(0) };
        Self { event: Arc::new(event), contexts: Vec::new(), weight }
    }

    /// Which sort of reason this is.
    pub fn kind(&self) -> ReasonKind {
        match self.event.what {
            What::Failure(_) => ReasonKind::Failure,
            What::Panic(_) => ReasonKind::Panic,
            What::Interruption { .. } => ReasonKind::Interruption,
            What::Closed(_) => ReasonKind::Closed,
        }
    }

    /// The error, if this is a [`ReasonKind::Failure`] or an error that was a [`Refusal`].
    pub fn error(&self) -> Option<&anyhow::Error> {
        match &self.event.what {
            What::Failure(error) | What::Closed(Some(error)) => Some(error),
            _ => None,
        }
    }

    /// The first `E` in this reason's error, its context or its chain of sources.
    pub fn find<E: Error + Send + Sync + 'static>(&self) -> Option<&E> {
        let contexts = self.contexts.iter().rev().map(|context| &**context);
        contexts.chain(self.error()).find_map(|error| {
            error.downcast_ref().or_else(|| {
                links(error).find_map(|link| match link.downcast_ref::<Cause>() {
                    Some(nested) => nested.find(),
                    None => link.downcast_ref(),
                })
            })
        })
    }

    /// The path of the scope in which it happened. Only the last 32 names of a longer path are kept.
    pub fn path(&self) -> &str {
        &self.event.site.path
    }

    /// Where the scope, fiber or finalizer concerned was created.
    pub fn location(&self) -> &'static Location<'static> {
        self.event.site.location
    }

    /// The message with its context and sources, and without a path or location.
    pub fn message(&self) -> String {
        let contexts = self.contexts.iter().rev().flat_map(|context| {
            context.chain().take_while(|link| !link.is::<Cause>()).map(ToString::to_string)
        });
        let mut parts: Vec<String> = contexts.collect();
        match &self.event.what {
            What::Failure(error) | What::Closed(Some(error)) => {
                parts.extend(messages(error));
            }
            What::Panic(text) => parts.push(format!("panicked: {text}")),
            What::Interruption { .. } => parts.push("interrupted".to_owned()),
            What::Closed(None) => parts.push("the scope is closed".to_owned()),
        }
        parts.join(": ")
    }

    /// Whether somebody must hear of it.
    pub(crate) fn is_fault(&self) -> bool {
        self.weight != Weight::Normal
    }

    /// Whether a race or a retry may go on in spite of it.
    pub(crate) fn is_tolerable(&self) -> bool {
        self.weight != Weight::FailedCleanup && self.kind() != ReasonKind::Panic
    }

    /// Whether it says that a closing scope did not do the work: at all, or to its end.
    pub(crate) fn comes_from_a_close(&self) -> bool {
        matches!(self.event.what, What::Closed(_) | What::Interruption { by_owner: true })
    }

    pub(crate) fn is_same_event(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.event, &other.event)
    }

    pub(crate) fn with_context(&self, context: &Arc<anyhow::Error>) -> Self {
        let mut reason = self.clone();
        if reason.contexts.len() < MAX_CONTEXTS {
            reason.contexts.push(context.clone());
        }
        reason
    }

    /// Logs it once as a problem, however many scopes it passes through.
    pub(crate) fn log(&self, heard: Heard) {
        match heard {
            Heard::AfterCleanup if self.take_turn_to_log(1) => {
                tracing::info!(target: "scopetree", "failure that waits for cleanup: {self}");
            }
            Heard::IfJoined if self.take_turn_to_log(2) => {
                tracing::warn!(target: "scopetree", "failure not joined yet: {self}");
            }
            Heard::ByNobody if self.take_turn_to_log(2) => {
                tracing::error!(target: "scopetree", "failure that nobody joined: {self}");
            }
            _ => {}
        }
    }

    pub(crate) fn log_omitted(&self) {
        if self.take_turn_to_log(2) {
            tracing::error!(target: "scopetree", "failure that is only counted: {self}");
        }
    }

    fn take_turn_to_log(&self, level: u8) -> bool {
        self.event.logged.fetch_max(level, Ordering::Relaxed) < level
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (message, at) = (self.message(), self.location());
        match self.path() {
            "" => write!(f, "{message} (at {}:{})", at.file(), at.line()),
            path => write!(f, "{message} (in {path}, at {}:{})", at.file(), at.line()),
        }
    }
}

impl fmt::Debug for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
