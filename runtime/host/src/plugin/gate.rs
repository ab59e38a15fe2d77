//! Who may use which plugins while the list is rebuilt (invariant 10).
//!
//! Work names the plugins that it needs, and waits only if one of those is leaving. A rebuild in
//! turn waits only for the leases on the plugins that it closes.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, timeout};
use tokio_util::task::TaskTracker;

use super::registry::Phase;
use super::{Activation, Lease, Owner, Registry};
use crate::base::{Monitor, deadline_in};

/// How long code that was cut off, or woken, gets to notice that.
const MOMENT: Duration = Duration::from_secs(1);

/// What some work needs of the plugins.
#[derive(Default)]
pub(crate) struct Demand {
    /// It runs their code, so it also waits for a failed one that is about to be restarted.
    uses: Vec<Arc<Owner>>,
    awaits: Vec<Arc<Owner>>,
    awaits_guards: bool,
    awaits_all: bool,
}

impl Demand {
    pub(crate) fn uses<'a>(mut self, owners: impl IntoIterator<Item = &'a Arc<Owner>>) -> Self {
        self.uses.extend(owners.into_iter().cloned());
        self
    }

    pub(crate) fn awaits<'a>(mut self, owners: impl IntoIterator<Item = &'a Arc<Owner>>) -> Self {
        self.awaits.extend(owners.into_iter().cloned());
        self
    }

    /// Also waits for a guard that restarts, or that starts for the first time.
    pub(crate) fn awaits_guards(self) -> Self {
        Self { awaits_guards: true, ..self }
    }

    /// Waits for any rebuild if `condition` holds, as for a name that a new plugin may bring.
    pub(crate) fn awaits_all_if(self, condition: bool) -> Self {
        Self { awaits_all: condition, ..self }
    }
}

/// A listed plugin, with its latest activation.
pub(super) struct Member {
    pub(super) activation: Activation,
    pub(super) is_up: bool,
    pub(super) is_guard: bool,
    pub(super) retry_at: Option<Instant>,
}

pub(crate) struct Gate {
    state: Monitor<GateState>,
    /// How long work waits for the restart of a plugin that has failed.
    patience: Duration,
}

#[derive(Default)]
struct GateState {
    members: Vec<Member>,
    registry: Arc<Registry>,
    is_rebuilding: bool,
    guard_changes: bool,
    /// Those who wait, and have not looked since the gate last opened.
    woken: TaskTracker,
    /// Those who have.
    waiting: TaskTracker,
}

impl GateState {
    fn holds_back(&self, demand: &Demand, latest_restart: Option<Instant>) -> bool {
        let is_leaving = |owner: &Arc<Owner>| *owner.phase.lock() == Phase::Leaving;
        let is_back_soon = |owner: &Arc<Owner>| match *owner.phase.lock() {
            Phase::Recovering(at) => latest_restart.is_none_or(|latest| at <= latest),
            _ => false,
        };
        demand.awaits_all && self.is_rebuilding
            || demand.awaits_guards && self.guard_changes
            || demand.uses.iter().chain(&demand.awaits).any(is_leaving)
            || demand.uses.iter().any(is_back_soon)
    }

    fn compose(&mut self) {
        let mut registry = Registry::default();
        for Member { activation, is_up, is_guard, .. } in &self.members {
            activation.registered(|own| match is_up {
                true => registry.extend(own),
                false => registry.extend_with_down(own),
            });
            if *is_guard {
                registry.guards.push(activation.owner().clone());
                registry.missing_guard =
                    registry.missing_guard.or((!is_up).then(|| activation.owner().id.clone()));
            }
        }
        self.registry = Arc::new(registry);
    }
}

impl Gate {
    pub(super) fn new(patience: Duration) -> Self {
        Self { state: Monitor::default(), patience }
    }

    /// Waits until the demand can be met, and leases the plugins that it uses.
    ///
    /// Work for a `caller` that a rebuild is waiting for goes ahead, among the old plugins.
    pub(crate) async fn enter(
        &self,
        caller: Option<Lease>,
        demand: impl Fn(&Registry) -> Demand,
    ) -> Lease {
        let caller = caller.or_else(Lease::current).map(|lease| lease.downgrade());
        let (latest_restart, mut place) = (deadline_in(self.patience), None);
        let admit = |state: &GateState| {
            let demand = demand(&state.registry);
            let must_wait = state.holds_back(&demand, latest_restart)
                && !caller.as_ref().is_some_and(|caller| caller.holds_up_rebuild());
            // Under the lock, so that `shut` cannot miss this lease.
            let lease = (!must_wait)
                .then(|| Lease::new(state.registry.clone(), demand.uses, caller.clone()));
            drop(std::mem::replace(&mut place, must_wait.then(|| state.waiting.token())));
            lease
        };
        self.state.find(admit).await
    }

    /// The registry, to look at. Plugin code gets its own, since a rebuild may be waiting for it.
    pub(crate) async fn look(&self, demand: impl Fn(&Registry) -> Demand) -> Arc<Registry> {
        if let Some(own) = Lease::current() {
            return own.registry().clone();
        }
        match self.state.read(|state| (!state.is_rebuilding).then(|| state.registry.clone())) {
            Some(registry) => registry,
            None => self.enter(None, demand).await.registry().clone(),
        }
    }

    /// The registry as it is, even in the middle of a rebuild.
    pub(crate) fn registry(&self) -> Arc<Registry> {
        self.state.read(|state| state.registry.clone())
    }

    /// Whether there is a hook of one kind, even in the middle of a rebuild.
    pub(crate) fn has<H>(&self, hooks: fn(&Registry) -> &Vec<H>) -> bool {
        self.state.read(|state| !hooks(&state.registry).is_empty())
    }

    /// The activations that are in force, and are not leaving.
    pub(super) fn active(&self) -> Vec<Activation> {
        let stays = |member: &&Member| {
            member.is_up && *member.activation.owner().phase.lock() == Phase::Steady
        };
        let activation = |member: &Member| member.activation.clone();
        self.state.read(|state| state.members.iter().filter(stays).map(activation).collect())
    }

    /// Holds back the work that needs `leaving`, and gives what is in flight until `deadline`.
    pub(super) async fn shut(&self, leaving: &[Arc<Owner>], guard: bool, deadline: Duration) {
        // Or one rebuild after another could keep them out for ever.
        let woken = self.state.read(|state| state.woken.clone());
        woken.close();
        let _ = timeout(MOMENT, woken.wait()).await;
        self.state.update(|state| {
            state.is_rebuilding = true;
            state.guard_changes |= guard;
            leaving.iter().for_each(|owner| *owner.phase.lock() = Phase::Leaving);
        });
        let released = || join_all(leaving.iter().map(|owner| owner.leases.wait()));
        // A lease on one of them can lead to a lease on another.
        let drained = async {
            while !self.state.read(|_| leaving.iter().all(|owner| owner.leases.is_empty())) {
                released().await;
            }
        };
        let _ = timeout(deadline, drained).await;
        leaving.iter().for_each(|owner| owner.cut_off.cancel());
        let _ = timeout(MOMENT, released()).await;
    }

    /// Puts `members` in force, and lets in the work that has waited.
    pub(super) fn open(&self, members: Vec<Member>) {
        let _old = self.state.update(|state| {
            for Member { activation, retry_at, .. } in &members {
                *activation.owner().phase.lock() =
                    retry_at.map_or(Phase::Steady, Phase::Recovering);
            }
            let old = std::mem::replace(&mut state.members, members);
            state.is_rebuilding = false;
            state.guard_changes = false;
            state.compose();
            state.woken = std::mem::take(&mut state.waiting);
            old
        });
    }

    /// A member's tools have changed.
    pub(super) fn refresh(&self) {
        self.state.update(GateState::compose);
    }
}
