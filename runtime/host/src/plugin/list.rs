//! A location's plugin list as plain state, and the rule for what a rebuild keeps.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use scopetree::CloseGuard;
use tokio::time::Instant;

use super::gate::Member;
use super::{Activation, Needs, Owner, PluginEntry, Reload};
use crate::base::deadline_in;
use crate::data::{PluginInfo, Rebuild};

/// A plugin that has run for this long was healthy, and its backoff starts afresh.
const HEALTHY_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct List {
    pub(super) reload: Reload,
    pub(super) slots: Vec<Slot>,
    /// The runs that are yet to be closed, the last one first.
    pub(super) leaving: Vec<Run>,
    /// The entries that are no longer listed, whose plugins may have destructors.
    pub(super) retired: Vec<PluginEntry>,
}

/// An activation whose scope is open.
#[derive(Clone)]
pub(super) struct Run {
    pub(super) activation: Activation,
    pub(super) since: Instant,
    pub(super) providers: Vec<Arc<Owner>>,
    /// Its failure has been reported, and its close need not report it again.
    pub(super) has_failed: bool,
}

/// A place in the list. A failed plugin keeps its place, so the same list does not retry it.
pub(super) struct Slot {
    pub(super) listed: PluginEntry,
    pub(super) last_good: Option<PluginEntry>,
    /// Of the listed or the last good revision. It is set while that is still starting.
    pub(super) running: Option<Run>,
    /// The last activation that started, or failing that, the last that tried.
    pub(super) latest: Option<Activation>,
    pub(super) must_start: bool,
    pub(super) error: Option<String>,
    /// Counts this id's activations, to tell their scopes apart.
    pub(super) activations: u64,
    /// What its last start was found to need, and who provided that.
    pub(super) needs: Needs,
    pub(super) providers: Vec<Arc<Owner>>,
    /// Set by the fiber that awaits `Plugin::changed`, which ends with the guard.
    pub(super) has_changed: Option<(Arc<AtomicBool>, CloseGuard)>,
    is_dead: bool,
    failures: u32,
    pub(super) retry_at: Option<Instant>,
}

/// What the gate must know of a step of a rebuild.
#[derive(Default)]
pub(super) struct Plan {
    pub(super) leaving: Vec<Arc<Owner>>,
    pub(super) guard_changes: bool,
    pub(super) is_needed: bool,
}

impl Slot {
    fn new(listed: PluginEntry) -> Self {
        Self {
            listed,
            last_good: None,
            running: None,
            latest: None,
            must_start: true,
            error: None,
            activations: 0,
            needs: Needs::nothing(),
            providers: Vec::new(),
            has_changed: None,
            is_dead: false,
            failures: 0,
            retry_at: None,
        }
    }

    /// Sets the time of the next start, if the plugin has a backoff that allows one.
    pub(super) fn schedule_retry(&mut self) {
        let Some(backoff) = &self.listed.backoff else { return };
        if self.failures < backoff.times {
            let delay = backoff.first.saturating_mul(1 << self.failures.min(31));
            self.retry_at = deadline_in(delay.min(backoff.longest).max(Duration::from_millis(1)));
            self.failures += 1;
        }
    }

    fn is_due(&mut self) -> bool {
        if self.has_changed.as_ref().is_some_and(|(flag, _)| flag.load(Ordering::SeqCst)) {
            self.failures = 0;
            return true;
        }
        self.retry_at.is_some_and(|at| at <= Instant::now())
    }

    fn leave(&mut self, plan: &mut Plan) -> Option<Run> {
        plan.is_needed = true;
        plan.guard_changes |= self.listed.guard;
        plan.leaving.extend(self.latest.as_ref().map(|latest| latest.owner().clone()));
        self.is_dead = false;
        self.running.take()
    }
}

impl List {
    pub(super) fn entries(&self) -> Vec<PluginEntry> {
        self.slots.iter().map(|slot| slot.listed.clone()).collect()
    }

    pub(super) fn infos(&self) -> Vec<PluginInfo> {
        let info = |slot: &Slot| PluginInfo {
            id: slot.listed.id.clone(),
            active: slot.running.is_some() && !slot.must_start,
            error: slot.error.clone(),
        };
        let is_decided = |slot: &&Slot| !slot.must_start || slot.error.is_some();
        self.slots.iter().filter(is_decided).map(info).collect()
    }

    pub(super) fn members(&self) -> Vec<Member> {
        let member = |slot: &Slot| {
            Some(Member {
                activation: slot.latest.clone()?,
                is_up: slot.running.is_some(),
                is_guard: slot.listed.guard,
                retry_at: slot.retry_at,
            })
        };
        self.slots.iter().filter_map(member).collect()
    }

    pub(super) fn next_retry(&self) -> Option<Instant> {
        self.slots.iter().filter_map(|slot| slot.retry_at).min()
    }

    /// Lists as failed the plugins that have died since the last look.
    pub(super) fn note_deaths(&mut self, report: &mut Rebuild) {
        for slot in &mut self.slots {
            let Some(run) = &mut slot.running else { continue };
            let Some(death) = run.activation.take_death() else { continue };
            report.add_problem(&slot.listed.id, death.why.clone());
            slot.error = Some(death.why);
            if death.is_declared || slot.listed.backoff.is_some() {
                if run.since.elapsed() >= HEALTHY_AFTER {
                    slot.failures = 0;
                }
                run.has_failed = true;
                slot.is_dead = true;
                slot.schedule_retry();
            }
        }
    }

    /// Makes `entries` the list. What must close moves to `leaving`, and what must start is marked.
    ///
    /// A plugin is kept if it is unchanged, its place allows that, and its providers are the same.
    /// A plugin that starts may turn out to provide something, so a rebuild plans until nothing is
    /// needed. Only its `first` plan takes up retries.
    pub(super) fn plan(&mut self, entries: Vec<PluginEntry>, first: bool) -> Plan {
        let is_same = |(slot, entry): &(&Slot, &PluginEntry)| slot.listed.is_same_as(entry);
        let prefix = self.slots.iter().zip(&entries).take_while(is_same).count();
        let mut old: Vec<_> = self.slots.drain(..).enumerate().collect();
        let (mut plan, mut leaving) = (Plan::default(), Vec::new());
        for (place, entry) in entries.into_iter().enumerate() {
            let Some(found) = old.iter().position(|(_, slot)| slot.listed.id == entry.id) else {
                plan.is_needed = true;
                plan.guard_changes |= entry.guard;
                self.slots.push(Slot::new(entry));
                continue;
            };
            let (old_place, mut slot) = old.remove(found);
            // Its hooks follow it, even if it is kept.
            plan.is_needed |= old_place != place;
            let may_move = self.reload == Reload::Affected && entry.needs.is_some();
            if !slot.listed.is_same_as(&entry) || place >= prefix && !may_move {
                plan.guard_changes |= slot.listed.guard;
                self.retired.push(std::mem::replace(&mut slot.listed, entry));
                slot.failures = 0;
                slot.must_start = true;
            } else if slot.needs.is_nothing() {
                slot.must_start = first && slot.is_due();
            } else {
                let providers = providers_of(&slot.needs, &self.running_before(place));
                let same =
                    providers.iter().map(Arc::as_ptr).eq(slot.providers.iter().map(Arc::as_ptr));
                slot.must_start = !same || first && slot.is_due();
            }
            if slot.must_start || slot.is_dead {
                leaving.extend(slot.leave(&mut plan).map(|run| (old_place, run)));
            }
            self.slots.push(slot);
        }
        for (old_place, mut slot) in old {
            leaving.extend(slot.leave(&mut plan).map(|run| (old_place, run)));
            self.retired.extend(slot.last_good.into_iter().chain([slot.listed]));
        }
        leaving.sort_by_key(|(old_place, _)| *old_place);
        self.leaving.extend(leaving.into_iter().map(|(_, run)| run));
        plan
    }

    /// Whether the plugin at `place` has nobody left to wait for.
    pub(super) fn may_start(&self, place: usize) -> bool {
        let needs = self.slots[place].listed.needs.as_ref();
        self.reload == Reload::Affected && needs.is_some_and(Needs::is_nothing)
            || self.slots[..place].iter().all(|slot| !slot.must_start)
    }

    pub(super) fn running_before(&self, place: usize) -> Vec<Activation> {
        let started = self.slots[..place].iter().filter(|slot| !slot.must_start);
        started.filter_map(|slot| Some(slot.running.as_ref()?.activation.clone())).collect()
    }
}

pub(super) fn providers_of(needs: &Needs, earlier: &[Activation]) -> Vec<Arc<Owner>> {
    let providers = earlier.iter().filter(|plugin| needs.are_served_by(plugin));
    providers.map(|plugin| plugin.owner().clone()).collect()
}
