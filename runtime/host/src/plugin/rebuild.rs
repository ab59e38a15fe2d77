//! Carrying out rebuilds. One fiber makes every change, so they are serial, and finish although
//! their caller is dropped.

use std::collections::HashSet;
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use scopetree::Scope;
use tokio::sync::{Notify, mpsc, oneshot};

use super::list::{List, Run};
use super::sessions::attach_to_all;
use super::{Gate, Lease, PluginEntry, Reload};
use crate::base::{Deadlines, Error, Monitor, expiry};
use crate::data::{Event, PluginInfo, Rebuild};
use crate::location::Location;
use crate::session::Session;

const QUEUED_REBUILDS: usize = 64;

type Request = (Vec<PluginEntry>, oneshot::Sender<Rebuild>);

pub(crate) struct Plugins {
    pub(crate) gate: Gate,
    pub(super) scope: Scope,
    pub(super) list: Monitor<List>,
    /// The runs whose teardown is past its deadline, or waits for one that is.
    pub(super) overdue: Mutex<Vec<Run>>,
    requests: mpsc::Sender<Request>,
    /// A plugin has died or changed.
    attention: Notify,
}

impl Plugins {
    pub(crate) fn new(scope: Scope, deadlines: &Deadlines) -> (Self, mpsc::Receiver<Request>) {
        let (requests, queue) = mpsc::channel(QUEUED_REBUILDS);
        let (list, overdue, attention) = Default::default();
        (Self { gate: Gate::new(deadlines.hook), scope, list, overdue, requests, attention }, queue)
    }

    pub(crate) fn infos(&self) -> Vec<PluginInfo> {
        self.list.read(List::infos)
    }

    pub(crate) fn set_reload(&self, reload: Reload) {
        self.list.update(|list| list.reload = reload);
    }

    pub(super) fn ask_for_attention(&self) {
        self.attention.notify_one();
    }

    pub(crate) async fn activate(&self, list: Vec<PluginEntry>) -> Result<Rebuild, Error> {
        let mut seen = HashSet::new();
        if let Some(repeated) = list.iter().find(|entry| !seen.insert(entry.id())) {
            return Err(Error::invalid(format!("plugin {:?} is listed twice", repeated.id())));
        }
        let closed = || Error::closed("the location");
        let (done, on_done) = oneshot::channel();
        if Lease::current().is_some() || self.scope.is_inside() {
            return match self.requests.try_send((list, done)) {
                Ok(()) => Ok(Rebuild { queued: true, ..Rebuild::default() }),
                Err(mpsc::error::TrySendError::Closed(_)) => Err(closed()),
                Err(_) => Err(Error::limit("queued rebuilds", QUEUED_REBUILDS, "try again later")),
            };
        }
        self.requests.send((list, done)).await.map_err(|_| closed())?;
        on_done.await.map_err(|_| closed())
    }

    pub(crate) async fn serve(
        &self,
        location: &Location,
        scope: &Scope,
        mut queue: mpsc::Receiver<Request>,
    ) {
        loop {
            let next_retry = self.list.read(List::next_retry);
            let request = tokio::select! {
                biased;
                Some(request) = queue.recv() => Some(request),
                () = self.attention.notified() => None,
                () = expiry(next_retry) => None,
            };
            let (entries, done) = request.unzip();
            let entries = entries.unwrap_or_else(|| self.list.read(List::entries));
            let report = Builder::new(location).rebuild(scope, entries).await;
            for problem in &report.problems {
                tracing::warn!(plugin = problem.plugin, "{}", problem.message);
            }
            let is_news = !report.started.is_empty() || !report.problems.is_empty();
            if is_news || done.is_some() {
                location.broadcast(&Event::Plugins(report.clone().into()));
            }
            if let Some(done) = done {
                let _ = done.send(report);
            }
        }
    }

    /// Closes every plugin, each within its deadline, so that a hung one spares the earlier ones.
    pub(crate) async fn shut_down(&self, location: &Location) -> anyhow::Result<()> {
        let builder = Builder::new(location);
        // If a rebuild was cut off, what it had left to close comes after what it has kept.
        let plan = self.list.update(|list| {
            let unfinished = std::mem::take(&mut list.leaving);
            let plan = list.plan(Vec::new(), true);
            list.leaving.extend(unfinished);
            plan
        });
        self.gate.shut(&plan.leaving, true, builder.deadlines().calls).await;
        builder.close_leaving().await;
        self.gate.open(Vec::new());
        builder.drop_retired().await;
        self.overdue.lock().clear();
        let problems = builder.report.into_inner().problems;
        let named = problems.iter().map(|p| format!("plugin {:?}: {}", p.plugin, p.message));
        anyhow::ensure!(problems.is_empty(), named.collect::<Vec<_>>().join("; "));
        Ok(())
    }
}

/// One rebuild. It starts and closes single plugins in `runs.rs`.
pub(super) struct Builder<'a> {
    pub(super) location: &'a Location,
    pub(super) plugins: &'a Plugins,
    pub(super) report: Mutex<Rebuild>,
}

impl<'a> Builder<'a> {
    fn new(location: &'a Location) -> Self {
        Self { location, plugins: location.plugin_list(), report: Mutex::default() }
    }

    pub(super) fn deadlines(&self) -> &Deadlines {
        &self.location.env().deadlines
    }

    pub(super) fn add_problem(&self, plugin: &str, message: String) {
        self.report.lock().add_problem(plugin, message);
    }

    /// `scope` holds the fibers that wait for plugins to change.
    async fn rebuild(self, scope: &Scope, entries: Vec<PluginEntry>) -> Rebuild {
        let Plugins { list, gate, .. } = self.plugins;
        list.update(|list| list.note_deaths(&mut self.report.lock()));
        let (mut restarted, mut has_changed) = (HashSet::new(), false);
        // Each round settles at least one more place of the list.
        for round in 0..=entries.len() {
            let plan = list.update(|list| list.plan(entries.clone(), round == 0));
            if !plan.is_needed {
                break;
            }
            has_changed = true;
            gate.shut(&plan.leaving, plan.guard_changes, self.deadlines().calls).await;
            self.close_leaving().await;
            let places: Vec<_> = (0..entries.len())
                .filter(|place| list.read(|list| list.slots[*place].must_start))
                .collect();
            join_all(places.iter().map(|place| self.fill(scope, *place))).await;
            restarted.extend(places);
        }
        self.drop_retired().await;
        if has_changed {
            self.put_in_force(&restarted).await;
        }
        let mut report = self.report.into_inner();
        list.read(|list| {
            for (place, slot) in list.slots.iter().enumerate() {
                let ids = match (&slot.error, restarted.contains(&place)) {
                    (Some(_), _) => &mut report.failed,
                    (None, true) => &mut report.started,
                    (None, false) => &mut report.kept,
                };
                ids.push(slot.listed.id.clone());
            }
        });
        report
    }

    async fn put_in_force(&self, restarted: &HashSet<usize>) {
        let Plugins { list, gate, .. } = self.plugins;
        let started: Vec<_> = list.read(|list| {
            let slots =
                list.slots.iter().enumerate().filter(|(place, _)| restarted.contains(place));
            slots.filter_map(|(_, slot)| Some(slot.running.as_ref()?.activation.clone())).collect()
        });
        // Before, so that a plugin meets a session before its other hooks do. After, for the
        // sessions that have opened meanwhile.
        attach_to_all(&started, self.location).await;
        let old = gate.registry();
        gate.open(list.read(List::members));
        let new = gate.registry();
        if Session::screening_by(&old) != Session::screening_by(&new) {
            self.location.sessions().iter().for_each(Session::follow_hooks);
        }
        attach_to_all(&started, self.location).await;
        let was_shadowed = |spec| old.shadowed.iter().any(|tool| Arc::ptr_eq(&tool.spec, spec));
        for tool in new.shadowed.iter().filter(|tool| !was_shadowed(&tool.spec)) {
            let name = &tool.spec.name;
            let message = format!("its tool {name:?} is left out: an earlier plugin has that name");
            self.add_problem(&tool.code.owner.id, message);
        }
    }
}
