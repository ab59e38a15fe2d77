//! What code inherits from where it was started: its span, its values and its deadline.

use std::any::Any;
use std::cell::RefCell;
use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use smallvec::SmallVec;
use tokio::time::Instant;
use tracing::Span;

use super::state::State;
use super::{Finalizer, Kind, Moment, Node, Observer, Origin, flag, role};
use crate::Cause;

type Report = dyn Fn(&Cause) + Send + Sync;

/// What a node provides: one value of each type, and seldom more than one in all.
pub(super) type Values = SmallVec<[Arc<dyn Any + Send + Sync>; 1]>;

struct FailureWatcher(Box<Report>);

thread_local! {
    /// The span that the last task started here inherited. Neighbours share one copy of it.
    static LAST_SPAN: RefCell<Weak<Span>> = const { RefCell::new(Weak::new()) };
}

/// A named block has a span of its own, and a task takes over that of the code which starts it.
#[inline]
pub(super) fn span_for(origin: &Origin) -> Option<Arc<Span>> {
    match origin.kind {
        Kind::Fiber | Kind::Region => current_span(),
        Kind::Inline if origin.role & role::NAMED != 0 => {
            let span =
                tracing::info_span!(target: "scopetree", "scope", name = origin.name.as_str());
            (!span.is_disabled()).then(|| Arc::new(span))
        }
        _ => None,
    }
}

fn current_span() -> Option<Arc<Span>> {
    let span = Some(Span::current()).filter(|span| !span.is_disabled())?;
    let last = LAST_SPAN.try_with(|last| last.borrow().upgrade()).ok()?;
    last.filter(|last| **last == span).or_else(|| {
        let shared = Arc::new(span);
        LAST_SPAN.set(Arc::downgrade(&shared));
        Some(shared)
    })
}

impl Node {
    #[inline]
    pub(crate) fn span(&self) -> Option<Arc<Span>> {
        self.has(flag::TRACED).then(|| self.lock().span.clone())?
    }

    pub(crate) fn provide<T: Send + Sync + 'static>(self: &Arc<Self>, value: Arc<T>) {
        self.prepare_to_own();
        let mut state = self.lock();
        if self.has(flag::CLOSED) {
            return;
        }
        self.set(&mut state, flag::USED | flag::PROVIDES, 0);
        let values = &mut state.extra_mut().values;
        let _replaced = values.iter().position(|old| old.is::<T>()).map(|old| values.remove(old));
        values.push(value);
        drop(state);
    }

    pub(crate) fn get<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        self.lineage().find_map(Self::own_value)
    }

    fn own_value<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        let state = self.has(flag::PROVIDES).then(|| self.lock())?;
        state.extra()?.values.iter().find(|value| value.is::<T>())?.clone().downcast().ok()
    }

    pub(crate) fn watch_failures(self: &Arc<Self>, report: Box<Report>) {
        self.provide(Arc::new(FailureWatcher(report)));
    }

    /// Reports the failure of a fiber that nobody can join, if no body or log stands in between.
    pub(super) fn tell_watcher(&self, faults: &Cause) {
        if self.kind != Kind::Fiber || !self.is_observed_by(Observer::Nobody) {
            return;
        }
        let passes_on = |node: &&Node| node.kind == Kind::Plain && !node.has_role(role::LOG_ONLY);
        let mut owners = self.lineage().skip(1).take_while(passes_on);
        if let Some(watcher) = owners.find_map(Self::own_value::<FailureWatcher>) {
            self.dispose(catch_unwind(AssertUnwindSafe(|| (watcher.0)(faults))));
        }
    }

    /// The values go last, so that every finalizer can read them.
    pub(super) fn release_values(&self, state: &mut State) -> Option<Finalizer> {
        let values = self.has(flag::PROVIDES).then(|| take(&mut state.extra_mut().values));
        let values = values.filter(|values| !values.is_empty())?;
        Some(Finalizer::new(self.location, async move |_| {
            drop(values);
            Ok(())
        }))
    }

    #[inline]
    pub(crate) fn set_deadline(&self, deadline: Moment) {
        self.deadline.set(deadline);
    }

    /// The earliest deadline that can stop this node's body.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let mut earliest = None;
        for node in self.lineage() {
            if let Some(own) = node.deadline.get().map(Moment::instant)
                && node.has(flag::BODY)
            {
                earliest = earliest.into_iter().chain([own]).min();
            }
            if node.is_shield() {
                break;
            }
        }
        earliest
    }
}
