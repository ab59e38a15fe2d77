//! Building causes, and taking them apart.

use std::sync::Arc;

use super::Cause;
use crate::reason::{Reason, ReasonKind, Weight};

/// How many reasons a cause keeps, and how many unjoined failures a scope does.
pub(crate) const MAX_REASONS: usize = 64;

const MAX_NOTES: usize = 4;

/// A cause in the making.
#[derive(Clone, Default)]
pub(crate) struct Reasons {
    pub(super) kept: Vec<Reason>,
    pub(super) omitted: Omitted,
    pub(super) notes: Vec<Reason>,
    /// The omitted reasons, until they have been logged.
    pub(super) unlogged: Vec<Reason>,
}

/// The faults for which there was no room.
#[derive(Clone, Copy, Default)]
pub(crate) struct Omitted {
    pub(crate) all: usize,
    pub(super) panics: usize,
    pub(super) intolerable: usize,
}

impl Omitted {
    fn of(reason: &Reason) -> Self {
        let panics = (reason.kind() == ReasonKind::Panic).into();
        Self { all: 1, panics, intolerable: (!reason.is_tolerable()).into() }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.all = self.all.saturating_add(other.all);
        self.panics = self.panics.saturating_add(other.panics);
        self.intolerable = self.intolerable.saturating_add(other.intolerable);
    }
}

/// Adds to `kept`, which holds only the newest notes. Gives back those that had to go.
pub(crate) fn keep_notes(kept: &mut Vec<Reason>, notes: &[Reason]) -> Option<Cause> {
    for note in notes {
        if !kept.iter().any(|kept| kept.is_same_event(note)) {
            kept.push(note.clone());
        }
    }
    let oldest = kept.drain(..kept.len().saturating_sub(MAX_NOTES)).collect();
    Reasons { kept: oldest, ..Reasons::default() }.finish()
}

impl Reasons {
    fn push(&mut self, reason: &Reason) {
        if let Some(kept) = self.kept.iter_mut().find(|kept| kept.is_same_event(reason)) {
            kept.weight = kept.weight.max(reason.weight);
        } else if self.kept.len() < MAX_REASONS {
            self.kept.push(reason.clone());
        } else if reason.is_fault() {
            self.omitted.add(Omitted::of(reason));
            self.unlogged.push(reason.clone());
        }
    }

    pub(crate) fn add(&mut self, cause: &Cause) {
        cause.reasons().iter().for_each(|reason| self.push(reason));
        self.omit(cause.0.omitted);
        keep_notes(&mut self.notes, cause.notes());
    }

    pub(crate) fn omit(&mut self, omitted: Omitted) {
        self.omitted.add(omitted);
    }

    pub(crate) fn take_unlogged(&mut self) -> Vec<Reason> {
        std::mem::take(&mut self.unlogged)
    }

    /// For a look at failures that are also kept elsewhere.
    pub(crate) fn finish(mut self) -> Option<Cause> {
        self.unlogged = Vec::new();
        self.notes.retain(|note| !self.kept.iter().any(|kept| kept.is_same_event(note)));
        (!self.kept.is_empty() || self.omitted.all > 0).then(|| Cause(Arc::new(self)))
    }

    /// No lock may be held.
    pub(crate) fn finish_and_log(self) -> Option<Cause> {
        self.unlogged.iter().for_each(Reason::log_omitted);
        self.finish()
    }
}

impl Cause {
    pub(super) fn changed(&self, change: impl Fn(&mut Reason)) -> Self {
        let mut reasons = Reasons::clone(&self.0);
        reasons.kept.iter_mut().for_each(change);
        Self(Arc::new(reasons))
    }

    fn filtered(&self, omitted: Omitted, is_wanted: impl Fn(&Reason) -> bool) -> Option<Self> {
        if omitted.all == self.omitted() && self.reasons().iter().all(&is_wanted) {
            return Some(self.clone());
        }
        let kept = self.reasons().iter().filter(|reason| is_wanted(reason)).cloned().collect();
        Reasons { kept, omitted, notes: self.notes().to_vec(), unlogged: Vec::new() }.finish()
    }

    /// What somebody must hear of.
    pub(crate) fn faults(&self) -> Option<Self> {
        self.filtered(self.0.omitted, Reason::is_fault)
    }

    /// The panics and failed finalizers.
    pub(crate) fn intolerable(&self) -> Option<Self> {
        let omitted = Omitted { all: self.0.omitted.intolerable, ..self.0.omitted };
        self.filtered(omitted, |reason| !reason.is_tolerable())
    }

    /// The faults that are not `intolerable`, after the notes that explain them.
    pub(crate) fn tolerable(&self) -> impl Iterator<Item = Reason> {
        let own = self.reasons().iter().filter(|reason| reason.is_fault() && reason.is_tolerable());
        self.notes().iter().chain(own).cloned()
    }

    /// The faults other than failed finalizers.
    pub(crate) fn failed_bodies(&self) -> Option<Self> {
        self.filtered(Omitted::default(), |reason| reason.weight == Weight::Fault)
    }

    pub(crate) fn failed_finalizers(&self) -> Option<Self> {
        self.filtered(Omitted::default(), |reason| reason.weight == Weight::FailedCleanup)
    }

    /// The cause as a finalizer's ending. One that was refused has failed too.
    pub(crate) fn as_failed_cleanup(&self) -> Self {
        let mut reasons = Reasons::clone(&self.0);
        let failed = reasons.kept.iter_mut().filter(|r| r.is_fault() || r.comes_from_a_close());
        failed.for_each(|reason| reason.weight = Weight::FailedCleanup);
        reasons.omitted.intolerable = reasons.omitted.all;
        Self(Arc::new(reasons))
    }

    /// The cause as a body's ending. `do_they_count` is asked only if there is a refusal.
    pub(crate) fn with_refusals_counted(self, do_they_count: impl FnOnce() -> bool) -> Self {
        let is_open = |r: &Reason| r.comes_from_a_close() && r.weight != Weight::FailedCleanup;
        if !self.reasons().iter().any(is_open) {
            return self;
        }
        let weight = if do_they_count() { Weight::Fault } else { Weight::Normal };
        self.changed(|reason| reason.weight = if is_open(reason) { weight } else { reason.weight })
    }

    pub(crate) fn with_notes(self, notes: &[Reason]) -> Self {
        if notes.is_empty() {
            return self;
        }
        let mut reasons = Reasons::clone(&self.0);
        keep_notes(&mut reasons.notes, notes);
        reasons.finish().unwrap_or(self)
    }

    /// What is left of it where there is no room for it.
    pub(crate) fn count(&self) -> Omitted {
        let mut count = self.0.omitted;
        self.reasons().iter().for_each(|reason| count.add(Omitted::of(reason)));
        count
    }
}
