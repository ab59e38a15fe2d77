//! A location's plugin list. One fiber makes every change, so rebuilds are serial and finish
//! although their caller is dropped.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use scopetree::Scope;
use tokio::sync::{mpsc, oneshot};

use super::registry::in_plugin_code;
use super::{Activation, Gate, PluginEntry, Registry, as_plugin_code};
use crate::base::{Error, within};
use crate::data::{Event, PluginInfo, PluginProblem, Rebuild};
use crate::location::Location;

const QUEUED_REBUILDS: usize = 64;

type Request = (Vec<PluginEntry>, oneshot::Sender<Rebuild>);

pub(crate) struct Plugins {
    pub(crate) gate: Gate,
    scope: Scope,
    slots: Mutex<Vec<Slot>>,
    /// The plugin that is being started or closed, and so is in no slot.
    in_transit: Mutex<Option<(PluginEntry, Scope)>>,
    requests: mpsc::Sender<Request>,
}

/// A place in the list. A failed plugin keeps its place, so the same list does not retry it.
#[derive(Clone)]
struct Slot {
    listed: PluginEntry,
    last_good: Option<PluginEntry>,
    /// The scope of the listed or the last good revision, if either runs.
    running: Option<Scope>,
    error: Option<String>,
    /// Counts this id's activations, to tell their scopes apart.
    activations: u64,
    /// What this plugin and all before it have registered.
    registry: Arc<Registry>,
}

impl Plugins {
    pub(crate) fn new(scope: Scope) -> (Self, mpsc::Receiver<Request>) {
        let (requests, queue) = mpsc::channel(QUEUED_REBUILDS);
        let (slots, in_transit) = Default::default();
        (Self { gate: Gate::new(), scope, slots, in_transit, requests }, queue)
    }

    pub(crate) fn infos(&self) -> Vec<PluginInfo> {
        let info = |slot: &Slot| PluginInfo {
            id: slot.listed.id.clone(),
            active: slot.running.is_some(),
            error: slot.error.clone(),
        };
        self.slots.lock().iter().map(info).collect()
    }

    pub(crate) async fn activate(&self, list: Vec<PluginEntry>) -> Result<Rebuild, Error> {
        let mut seen = HashSet::new();
        if let Some(repeated) = list.iter().find(|entry| !seen.insert(entry.id())) {
            return Err(Error::invalid(format!("plugin {:?} is listed twice", repeated.id())));
        }
        let closed = || Error::closed("the location");
        let (done, on_done) = oneshot::channel();
        if in_plugin_code() || self.scope.is_inside() {
            return match self.requests.try_send((list, done)) {
                Ok(()) => Ok(Rebuild { queued: true, ..Rebuild::default() }),
                Err(mpsc::error::TrySendError::Closed(_)) => Err(closed()),
                Err(_) => Err(Error::limit("queued rebuilds", QUEUED_REBUILDS, "try again later")),
            };
        }
        self.requests.send((list, done)).await.map_err(|_| closed())?;
        on_done.await.map_err(|_| closed())
    }

    pub(crate) async fn serve(&self, location: &Location, mut queue: mpsc::Receiver<Request>) {
        while let Some((list, done)) = queue.recv().await {
            let rebuild = self.rebuild(location, list).await;
            for problem in &rebuild.problems {
                tracing::warn!(plugin = problem.plugin, "{}", problem.message);
            }
            location.broadcast(&Event::Plugins(rebuild.clone().into()));
            let _ = done.send(rebuild);
        }
    }

    /// Closes every plugin, each within its deadline, so that a hung one spares the earlier ones.
    pub(crate) async fn shut_down(&self, location: &Location) -> anyhow::Result<()> {
        let mut report = Rebuild::default();
        // A rebuild was cut off. Its plugin may be using the earlier ones.
        let in_transit = self.in_transit.lock().take();
        if let Some((entry, scope)) = in_transit {
            self.close_one(location, entry, scope, &mut report).await;
        }
        self.close_from(location, 0, &mut report).await;
        self.gate.open(Arc::default());
        let problems =
            report.problems.iter().map(|p| format!("plugin {:?}: {}", p.plugin, p.message));
        anyhow::ensure!(report.problems.is_empty(), problems.collect::<Vec<_>>().join("; "));
        Ok(())
    }

    async fn rebuild(&self, location: &Location, list: Vec<PluginEntry>) -> Rebuild {
        let mut report = Rebuild::default();
        let old = self.slots.lock().clone();
        let matches = |(slot, entry): &(&Slot, &PluginEntry)| {
            slot.listed.id == entry.id && slot.listed.revision == entry.revision
        };
        let prefix = old.iter().zip(&list).take_while(matches).count();
        for slot in &old[..prefix] {
            let ids = if slot.error.is_some() { &mut report.failed } else { &mut report.kept };
            ids.push(slot.listed.id.clone());
        }
        if prefix == old.len() && prefix == list.len() {
            return report;
        }
        let mut registry =
            old[..prefix].last().map(|slot| slot.registry.clone()).unwrap_or_default();
        let mut history: HashMap<_, _> = (old.into_iter().skip(prefix))
            .map(|slot| (slot.listed.id, (slot.last_good, slot.activations)))
            .collect();

        self.close_from(location, prefix, &mut report).await;
        for listed in list.into_iter().skip(prefix) {
            let (last_good, activations) = history.remove(&listed.id).unwrap_or_default();
            let mut slot =
                Slot { listed, last_good, running: None, error: None, activations, registry };
            self.fill(location, &mut slot, &mut report).await;
            *self.in_transit.lock() = None;
            registry = slot.registry.clone();
            self.slots.lock().push(slot);
        }
        self.gate.open(registry);
        report
    }

    async fn close_from(&self, location: &Location, keep: usize, report: &mut Rebuild) {
        self.gate.shut(location.env().deadlines.calls).await;
        loop {
            let Some(slot) = ({
                let mut slots = self.slots.lock();
                if slots.len() > keep { slots.pop() } else { None }
            }) else {
                return;
            };
            if let Some(scope) = slot.running {
                self.close_one(location, slot.listed, scope, report).await;
            }
        }
    }

    async fn close_one(
        &self,
        location: &Location,
        entry: PluginEntry,
        scope: Scope,
        report: &mut Rebuild,
    ) {
        *self.in_transit.lock() = Some((entry.clone(), scope.clone()));
        if let Err(error) = scope.close_within(location.env().deadlines.teardown).await {
            report.add_problem(&entry, format!("its teardown went wrong: {error}"));
        }
        *self.in_transit.lock() = None;
        report.closed.push(entry.id);
    }

    /// Starts the listed revision, or failing that the last good one.
    async fn fill(&self, location: &Location, slot: &mut Slot, report: &mut Rebuild) {
        let listed = slot.listed.clone();
        let Err(mut error) = self.start(location, slot, &listed).await else {
            report.started.push(listed.id.clone());
            slot.last_good = Some(listed);
            return;
        };
        if let Some(good) = slot.last_good.clone().filter(|good| good.revision != listed.revision) {
            error += &match self.start(location, slot, &good).await {
                Ok(()) => "; its last good revision was restored".to_owned(),
                Err(again) => format!("; restoring its last good revision failed too: {again}"),
            };
        }
        if slot.running.is_none() && listed.guard {
            Arc::make_mut(&mut slot.registry).missing_guard = Some(listed.id.clone());
        }
        report.failed.push(listed.id.clone());
        report.add_problem(&listed, error.clone());
        slot.error = Some(error);
    }

    async fn start(
        &self,
        location: &Location,
        slot: &mut Slot,
        entry: &PluginEntry,
    ) -> Result<(), String> {
        let deadlines = &location.env().deadlines;
        slot.activations += 1;
        let scope = self.scope.child(format!("{}@{}", entry.id, slot.activations));
        *self.in_transit.lock() = Some((entry.clone(), scope.clone()));
        let activation =
            Activation::new(&entry.id, scope.clone(), location.clone(), &slot.registry);
        let (plugin, handle, earlier) =
            (entry.plugin.clone(), activation.clone(), slot.registry.clone());
        // A fiber of its own, so that the deadline holds even if it blocks its thread.
        let fiber = scope.fork("activate", async move |_| {
            as_plugin_code(earlier, plugin.activate(handle)).await
        });
        let result = within(deadlines.activation, fiber.join()).await;
        let registry = activation.seal();
        let mut error = match result {
            Some(Ok(())) => {
                (slot.running, slot.registry) = (Some(scope), Arc::new(registry));
                return Ok(());
            }
            Some(Err(cause)) => cause.summary(),
            None => format!("it did not activate within {:?}", deadlines.activation),
        };
        if let Err(rollback) = scope.close_within(deadlines.teardown).await {
            error += &format!("; its rollback went wrong: {rollback}");
        }
        Err(error)
    }
}

impl Rebuild {
    fn add_problem(&mut self, entry: &PluginEntry, message: String) {
        self.problems.push(PluginProblem { plugin: entry.id.clone(), message });
    }
}
