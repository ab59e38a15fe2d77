mod reasons;

use std::error::Error;
use std::panic::Location;
use std::sync::Arc;
use std::{fmt, mem};

pub(crate) use self::reasons::{MAX_REASONS, Omitted, Reasons, keep_notes};
use crate::TimedOut;
use crate::reason::{Reason, ReasonKind, Site, What};

/// Everything that went wrong in a scope: each failure, panic and interruption, with its path.
///
/// A cause keeps its first 64 [reasons](Self::reasons) and logs and [counts](Self::omitted) the rest.
/// Passing one up through `?` does not nest it: the next scope takes its reasons over, along with
/// any `anyhow` context added on the way. `Display` and `Debug` print a report for a developer;
/// [`summary`](Self::summary) gives one line for an end user.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let result = scopetree::scoped("import", async |scope| {
///     scope.defer(async |_| anyhow::bail!("could not unlock"))?;
///     Ok("x".parse::<u32>()?)
/// });
/// let cause = result.await.unwrap_err();
/// assert!(cause.find::<std::num::ParseIntError>().is_some());
/// assert_eq!(cause.summary(), "invalid digit found in string; could not unlock");
/// assert_eq!(cause.reasons()[0].path(), "import");
/// # }
/// ```
#[derive(Clone)]
pub struct Cause(Arc<Reasons>);

impl Cause {
    /// A cause that holds one failure, for [`Scope::close_with`](crate::Scope::close_with) or a
    /// function that returns a `Cause` of its own. An error that is a `Cause` already is kept as is.
    #[track_caller]
    pub fn new(error: impl Into<anyhow::Error>) -> Self {
        let location = Location::caller();
        Self::from_error(error.into(), || Site { path: String::new(), location })
    }

    pub(crate) fn single(what: What, site: Site) -> Self {
        Self(Arc::new(Reasons { kept: vec![Reason::new(what, site)], ..Reasons::default() }))
    }

    pub(crate) fn from_error(mut error: anyhow::Error, site: impl FnOnce() -> Site) -> Self {
        // A cause that is only the source or the context of another error stays inside that.
        let link = error.chain().enumerate().find_map(|(n, link)| Some((n, link.downcast_ref()?)));
        let is_whole =
            |(_, link): &(_, &Self)| error.downcast_ref().is_some_and(|c| link.is_same(c));
        let has_context = link.filter(is_whole).map(|(contexts, _)| contexts > 0);
        match (has_context, error.downcast_mut::<Self>()) {
            (Some(false), Some(inner)) => inner.clone(),
            (Some(true), Some(inner)) => {
                // Hollow the wrapper out, or each level would keep all the levels below it alive.
                let inner = mem::replace(inner, Self(Arc::default()));
                let context = Arc::new(error);
                inner.changed(|reason| *reason = reason.with_context(&context))
            }
            _ => Self::single(What::error(error), site()),
        }
    }

    /// The reasons of `self`, then those of `other` that `self` does not hold already.
    #[must_use]
    pub fn and(&self, other: &Cause) -> Self {
        let mut reasons = Reasons::default();
        reasons.add(self);
        reasons.add(other);
        reasons.finish_and_log().unwrap_or_else(|| self.clone())
    }

    /// Each thing that went wrong: the body's own ending first, then the rest as they happened.
    pub fn reasons(&self) -> &[Reason] {
        &self.0.kept
    }

    /// The latest errors that a race or a retry had tolerated before it was stopped, oldest first.
    ///
    /// They explain, for example, why a retry timed out. They appear in the report and the
    /// [`summary`](Self::summary), and no other method looks at them.
    pub fn notes(&self) -> &[Reason] {
        &self.0.notes
    }

    /// How many more failures there were than [`reasons`](Self::reasons) holds.
    pub fn omitted(&self) -> usize {
        self.0.omitted.all
    }

    /// The first error of type `E`, looking through context and sources.
    ///
    /// Other things may have gone wrong too. To recover, use [`only`](Self::only) or [`Catch`].
    pub fn find<E: Error + Send + Sync + 'static>(&self) -> Option<&E> {
        self.reasons().iter().find_map(Reason::find)
    }

    /// The first error of type `E`, provided that every reason is a failure with such an error.
    pub fn only<E: Error + Send + Sync + 'static>(&self) -> Option<&E> {
        let is_match = |reason: &Reason| reason.error().is_some() && reason.find::<E>().is_some();
        self.is_all(is_match).then(|| self.find()).flatten()
    }

    /// Whether the work was interrupted and nothing else went wrong.
    pub fn is_interrupted(&self) -> bool {
        self.is_all(|reason| reason.kind() == ReasonKind::Interruption)
    }

    /// Whether some work was refused because its scope was closing or closed.
    pub fn is_closed(&self) -> bool {
        self.has(ReasonKind::Closed)
    }

    /// Whether some [`timeout`](crate::Scope::timeout) ran out.
    pub fn is_timeout(&self) -> bool {
        self.find::<TimedOut>().is_some()
    }

    /// Whether something panicked, also among what was [omitted](Self::omitted).
    pub fn is_panic(&self) -> bool {
        self.has(ReasonKind::Panic) || self.0.omitted.panics > 0
    }

    /// One line with each distinct message and its context, and no paths or locations.
    ///
    /// Interruptions are mentioned only if nothing else went wrong.
    pub fn summary(&self) -> String {
        let has_fault = self.reasons().iter().any(Reason::is_fault);
        let mut messages = Vec::new();
        for reason in self.reasons().iter().filter(|reason| reason.is_fault() || !has_fault) {
            let message = one_line(reason);
            if !messages.contains(&message) {
                messages.push(message);
            }
        }
        if self.omitted() > 0 {
            messages.push(format!("{} more not shown", self.omitted()));
        }
        let summary = messages.join("; ");
        match self.notes().last() {
            Some(note) => format!("{summary} (last error: {})", one_line(note)),
            None => summary,
        }
    }

    fn has(&self, kind: ReasonKind) -> bool {
        self.reasons().iter().any(|reason| reason.kind() == kind)
    }

    fn is_all(&self, test: impl Fn(&Reason) -> bool) -> bool {
        self.omitted() == 0 && self.reasons().iter().all(test)
    }

    pub(crate) fn is_only_refusals(&self) -> bool {
        let is_refusal = |r: &Reason| r.kind() == ReasonKind::Closed && r.is_tolerable();
        self.is_closed() && self.is_all(is_refusal)
    }

    /// Whether it holds no panic and no failed finalizer, so that a race may go on.
    pub(crate) fn is_tolerable(&self) -> bool {
        self.0.omitted.intolerable == 0 && self.reasons().iter().all(Reason::is_tolerable)
    }

    /// Whether it holds ordinary errors alone, so that trying again makes sense.
    pub(crate) fn is_recoverable(&self) -> bool {
        self.is_tolerable() && self.reasons().iter().all(|r| r.kind() == ReasonKind::Failure)
    }

    fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

fn one_line(reason: &Reason) -> String {
    let message = reason.message();
    let lines = message.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty());
    lines.collect::<Vec<_>>().join(" ")
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indented = |reason: &Reason| reason.to_string().replace('\n', "\n    ");
        if let ([reason], 0) = (self.reasons(), self.omitted()) {
            reason.fmt(f)?;
        } else {
            write!(f, "{} things went wrong:", self.count().all)?;
            self.reasons().iter().try_for_each(|reason| write!(f, "\n  - {}", indented(reason)))?;
            if self.omitted() > 0 {
                write!(f, "\n  - {} more not shown", self.omitted())?;
            }
        }
        self.notes().iter().try_for_each(|note| write!(f, "\n  earlier: {}", indented(note)))
    }
}

impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for Cause {
    /// The first error among the reasons.
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.reasons().iter().find_map(Reason::error).map(|error| &**error as _)
    }
}

/// Recovery from one type of error, for a `Result<T, Cause>`.
pub trait Catch<T>: sealed::Sealed {
    /// Turns the error into a value if [nothing but](Cause::only) an `E` went wrong.
    ///
    /// A panic, an interruption or another error beside the `E` leaves the cause as it is.
    ///
    /// ```
    /// use scopetree::Catch;
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let port = scopetree::scoped("parse", async |_| Ok("http".parse::<u16>()?)).await;
    /// assert_eq!(port.catch(|_: &std::num::ParseIntError| 80).unwrap(), 80);
    /// # }
    /// ```
    fn catch<E>(self, handler: impl FnOnce(&E) -> T) -> Result<T, Cause>
    where
        E: Error + Send + Sync + 'static;
}

impl<T> Catch<T> for Result<T, Cause> {
    fn catch<E>(self, handler: impl FnOnce(&E) -> T) -> Result<T, Cause>
    where
        E: Error + Send + Sync + 'static,
    {
        self.or_else(|cause| cause.only().map(handler).ok_or_else(|| cause.clone()))
    }
}

mod sealed {
    pub trait Sealed {}
    impl<T> Sealed for Result<T, crate::Cause> {}
}
