use std::any::Any;
use std::error::Error;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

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
    /// Work was refused because its scope was closing or closed.
    Closed,
}

/// One thing that went wrong, and where. A [`Cause`] holds one or more.
#[derive(Clone)]
pub struct Reason {
    event: Arc<Event>,
    /// Errors that wrapped this reason in `anyhow` context on its way up, innermost first.
    contexts: Vec<Arc<anyhow::Error>>,
}

struct Event {
    what: What,
    site: Site,
    logged: AtomicBool,
}

pub(crate) enum What {
    Failure(anyhow::Error),
    Panic(String),
    Interruption,
    Closed,
}

impl What {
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
        let event = Event { what, site, logged: AtomicBool::new(false) };
        Self { event: Arc::new(event), contexts: Vec::new() }
    }

    /// Which sort of reason this is.
    pub fn kind(&self) -> ReasonKind {
        match self.event.what {
            What::Failure(_) => ReasonKind::Failure,
            What::Panic(_) => ReasonKind::Panic,
            What::Interruption => ReasonKind::Interruption,
            What::Closed => ReasonKind::Closed,
        }
    }

    /// The error, if this is a [`ReasonKind::Failure`].
    pub fn error(&self) -> Option<&anyhow::Error> {
        match &self.event.what {
            What::Failure(error) => Some(error),
            _ => None,
        }
    }

    /// The first `E` in this reason's error, its context or its chain of sources.
    pub fn find<E: Error + Send + Sync + 'static>(&self) -> Option<&E> {
        let contexts = self.contexts.iter().rev().map(|context| &**context);
        contexts.chain(self.error()).find_map(|error| {
            error.downcast_ref().or_else(|| {
                error.chain().find_map(|link| match link.downcast_ref::<Cause>() {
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
            What::Failure(error) => parts.extend(error.chain().map(|link| {
                link.downcast_ref::<Cause>().map_or_else(|| link.to_string(), Cause::summary)
            })),
            What::Panic(text) => parts.push(format!("panicked: {text}")),
            What::Interruption => parts.push("interrupted".to_owned()),
            What::Closed => parts.push("the scope is closed".to_owned()),
        }
        parts.join(": ")
    }

    /// Whether somebody must hear of it. Interruptions and refusals are how a close normally goes.
    pub(crate) fn is_fault(&self) -> bool {
        matches!(self.event.what, What::Failure(_) | What::Panic(_))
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

    /// True only once, however many scopes the reason passes through.
    pub(crate) fn take_turn_to_log(&self) -> bool {
        !self.event.logged.swap(true, Ordering::Relaxed)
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
