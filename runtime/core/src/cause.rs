use std::error::Error;
use std::panic::Location;
use std::sync::Arc;
use std::{fmt, mem};

use crate::TimedOut;
use crate::reason::{Reason, ReasonKind, Site, What};

/// How many reasons a cause keeps, and how many unjoined failures a scope does.
pub(crate) const MAX_REASONS: usize = 64;

/// Everything that went wrong in a scope: each failure, panic and interruption, with its path.
///
/// A cause keeps its first 64 [reasons](Self::reasons) and [counts](Self::omitted) the rest.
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

/// A cause in the making.
#[derive(Default)]
pub(crate) struct Reasons {
    kept: Vec<Reason>,
    omitted: Omitted,
}

/// The faults for which there was no room.
#[derive(Clone, Copy, Default)]
pub(crate) struct Omitted {
    pub(crate) all: usize,
    panics: usize,
}

impl Omitted {
    fn of(reason: &Reason) -> Self {
        Self { all: 1, panics: (reason.kind() == ReasonKind::Panic).into() }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.all = self.all.saturating_add(other.all);
        self.panics = self.panics.saturating_add(other.panics);
    }

    pub(crate) fn remove(&mut self, other: Self) {
        self.all = self.all.saturating_sub(other.all);
        self.panics = self.panics.saturating_sub(other.panics);
    }
}

impl Reasons {
    fn push(&mut self, reason: &Reason) {
        if self.kept.iter().any(|kept| kept.is_same_event(reason)) {
            return;
        }
        if self.kept.len() < MAX_REASONS {
            self.kept.push(reason.clone());
        } else if reason.is_fault() {
            self.omitted.add(Omitted::of(reason));
        }
    }

    pub(crate) fn add(&mut self, cause: &Cause) {
        cause.reasons().iter().for_each(|reason| self.push(reason));
        self.omit(cause.0.omitted);
    }

    pub(crate) fn omit(&mut self, omitted: Omitted) {
        self.omitted.add(omitted);
    }

    pub(crate) fn finish(self) -> Option<Cause> {
        (!self.kept.is_empty() || self.omitted.all > 0).then(|| Cause(Arc::new(self)))
    }
}

impl Cause {
    /// A cause that holds one failure, for [`Scope::close_with`](crate::Scope::close_with) or a
    /// function that returns a `Cause` of its own. An error that is a `Cause` already is kept as is.
    #[track_caller]
    pub fn new(error: impl Into<anyhow::Error>) -> Self {
        let location = Location::caller();
        Self::from_error(error.into(), || Site { path: String::new(), location })
    }

    pub(crate) fn single(what: What, site: Site) -> Self {
        Self(Arc::new(Reasons { kept: vec![Reason::new(what, site)], omitted: Omitted::default() }))
    }

    pub(crate) fn from_error(mut error: anyhow::Error, site: impl FnOnce() -> Site) -> Self {
        let has_context = error.chain().nth(1).is_some();
        let Some(inner) = error.downcast_mut::<Self>() else {
            return Self::single(What::Failure(error), site());
        };
        if !has_context {
            return inner.clone();
        }
        // Hollow the wrapper out, or each level would keep all the levels below it alive.
        let inner = mem::replace(inner, Self(Arc::default()));
        if error.chain().last().is_some_and(|root| !root.is::<Self>()) {
            // The cause was itself used as context for another error.
            if let Some(slot) = error.downcast_mut::<Self>() {
                *slot = inner;
            }
            return Self::single(What::Failure(error), site());
        }
        let context = Arc::new(error);
        let kept = inner.reasons().iter().map(|reason| reason.with_context(&context)).collect();
        Self(Arc::new(Reasons { kept, omitted: inner.0.omitted }))
    }

    /// The reasons of `self`, then those of `other` that `self` does not hold already.
    #[must_use]
    pub fn and(&self, other: &Cause) -> Self {
        let mut reasons = Reasons::default();
        reasons.add(self);
        reasons.add(other);
        Self(Arc::new(reasons))
    }

    /// Each thing that went wrong: the body's own ending first, then the rest as they happened.
    pub fn reasons(&self) -> &[Reason] {
        &self.0.kept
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
            let message = reason.message();
            let lines = message.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty());
            let message = lines.collect::<Vec<_>>().join(" ");
            if !messages.contains(&message) {
                messages.push(message);
            }
        }
        if self.omitted() > 0 {
            messages.push(format!("{} more not shown", self.omitted()));
        }
        messages.join("; ")
    }

    fn has(&self, kind: ReasonKind) -> bool {
        self.reasons().iter().any(|reason| reason.kind() == kind)
    }

    fn is_all(&self, test: impl Fn(&Reason) -> bool) -> bool {
        self.omitted() == 0 && self.reasons().iter().all(test)
    }

    /// Whether it holds ordinary errors alone, so that trying something else makes sense.
    pub(crate) fn is_recoverable(&self) -> bool {
        !self.is_panic() && self.reasons().iter().all(|reason| reason.kind() == ReasonKind::Failure)
    }

    /// The failures and panics alone.
    pub(crate) fn faults(&self) -> Option<Self> {
        if self.reasons().iter().all(Reason::is_fault) {
            return Some(self.clone());
        }
        let kept = self.reasons().iter().filter(|reason| reason.is_fault()).cloned().collect();
        Reasons { kept, omitted: self.0.omitted }.finish()
    }

    /// What is left of it where there is no room for it.
    pub(crate) fn count(&self) -> Omitted {
        let mut count = self.0.omitted;
        self.reasons().iter().for_each(|reason| count.add(Omitted::of(reason)));
        count
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let ([reason], 0) = (self.reasons(), self.omitted()) {
            return reason.fmt(f);
        }
        write!(f, "{} things went wrong:", self.count().all)?;
        for reason in self.reasons() {
            write!(f, "\n  - {}", reason.to_string().replace('\n', "\n    "))?;
        }
        match self.omitted() {
            0 => Ok(()),
            omitted => write!(f, "\n  - {omitted} more not shown"),
        }
    }
}

impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for Cause {}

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
