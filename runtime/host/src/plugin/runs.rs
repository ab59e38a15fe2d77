//! Starting and closing one plugin.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::join_all;
use scopetree::{CloseGuard, Scope};
use tokio::time::Instant;

use super::list::{Run, Slot, providers_of};
use super::rebuild::Builder;
use super::{Activation, Lease, PluginEntry};
use crate::base::{contain, contain_async, within};

/// Keeps a plugin that always says it has changed from restarting without a pause.
const LEAST_RUN: Duration = Duration::from_millis(100);

impl Builder<'_> {
    fn slot<T>(&self, place: usize, change: impl FnOnce(&mut Slot) -> T) -> T {
        self.plugins.list.update(|list| change(&mut list.slots[place]))
    }

    /// Starts the listed revision when its turn comes, or failing that the last good one.
    pub(super) async fn fill(&self, watchers: &Scope, place: usize) {
        self.plugins.list.until(|list| list.may_start(place)).await;
        let (listed, last_good) =
            self.slot(place, |slot| (slot.listed.clone(), slot.last_good.clone()));
        let has_changed = self.watch(watchers, &listed);
        let mut error = self.start(place, &listed).await.err();
        if let Some(error) = &mut error {
            if let Some(good) = last_good.filter(|good| !good.is_same_as(&listed)) {
                *error += &match self.start(place, &good).await {
                    Ok(()) => "; its last good revision was restored".to_owned(),
                    Err(again) => format!("; restoring its last good revision failed too: {again}"),
                };
            }
            self.add_problem(&listed.id, error.clone());
        }
        self.plugins.list.update(|list| {
            let slot = &mut list.slots[place];
            if error.is_none() {
                list.retired.extend(slot.last_good.replace(listed));
            }
            slot.error = error;
            slot.has_changed = has_changed;
            slot.must_start = false;
            slot.retry_at = None;
            if slot.running.is_none() {
                slot.schedule_retry();
            }
        });
    }

    /// Awaits [`Plugin::changed`](super::Plugin::changed), and then sets the flag.
    fn watch(&self, parent: &Scope, entry: &PluginEntry) -> Option<(Arc<AtomicBool>, CloseGuard)> {
        let what = format!("watcher of {}", entry.id);
        let changed = contain(&what, || entry.plugin.get()?.changed(self.location))??;
        let (flag, location) = (Arc::new(AtomicBool::new(false)), self.location.clone());
        let has_changed = flag.clone();
        let fiber = parent.fork(what.clone(), async move |_| {
            let changed = contain_async(what, async {
                futures::join!(changed, tokio::time::sleep(LEAST_RUN));
                Ok(())
            });
            match changed.await {
                Ok(()) => has_changed.store(true, Ordering::SeqCst),
                Err(error) => tracing::warn!("{error}"),
            }
            location.plugin_list().ask_for_attention();
            Ok(())
        });
        Some((flag, fiber.scope().close_on_drop()))
    }

    async fn start(&self, place: usize, entry: &PluginEntry) -> Result<(), String> {
        let deadlines = self.deadlines();
        let earlier = self.plugins.list.read(|list| list.running_before(place));
        let number = self.slot(place, |slot| {
            slot.activations += 1;
            slot.activations
        });
        let scope = self.plugins.scope.child(format!("{}@{number}", entry.id));
        let activation = Activation::new(entry, scope.clone(), self.location, &earlier);
        let (needs, registry) = activation.with_draft(|it| (it.needs.clone(), it.earlier.clone()));
        let mut run = Run {
            activation: activation.clone(),
            since: Instant::now(),
            providers: providers_of(&needs, &earlier),
            has_failed: false,
        };
        // So that it is closed in its turn if the rebuild is cut off.
        self.slot(place, |slot| slot.running = Some(run.clone()));

        let (plugin, handle) = (entry.plugin.clone(), activation.clone());
        let lease = Lease::of_nobody(registry.unwrap_or_default());
        // A fiber of its own, so that the deadline holds even if it blocks its thread.
        let fiber =
            scope.fork("activate", async move |_| lease.mark(plugin.activate(handle)).await);
        let error = match within(deadlines.activation, fiber.join()).await {
            Some(result) => result.err().map(|cause| cause.summary()),
            None => Some(format!("it did not activate within {:?}", deadlines.activation)),
        };
        let needs = activation.seal(error.is_none());
        run.providers = providers_of(&needs, &earlier);
        self.slot(place, |slot| {
            slot.needs = needs;
            slot.providers = run.providers.clone();
            slot.running = Some(run.clone());
            if error.is_none() || slot.latest.is_none() {
                slot.latest = Some(activation);
            }
        });
        let Some(mut error) = error else { return Ok(()) };
        if let Err(rollback) = self.close(run).await {
            error += &format!("; its rollback went wrong: {rollback}");
        }
        self.slot(place, |slot| slot.running = None);
        Err(error)
    }

    pub(super) async fn close_leaving(&self) {
        while let Some(run) = self.plugins.list.read(|list| list.leaving.last().cloned()) {
            let id = run.activation.owner().id.to_string();
            if let Err(error) = self.close(run).await {
                self.add_problem(&id, format!("its teardown went wrong: {error}"));
            }
            self.plugins.list.update(|list| list.leaving.pop());
            self.report.lock().closed.push(id);
        }
    }

    /// A provider is never released under a plugin that is still closing. It waits in the tree.
    async fn close(&self, run: Run) -> Result<(), String> {
        let (scope, owner) = (run.activation.scope().clone(), run.activation.owner());
        owner.cut_off.cancel();
        let users: Vec<_> = {
            let mut overdue = self.plugins.overdue.lock();
            overdue.retain(|late| !late.activation.scope().is_closed());
            let uses_it = |late: &&Run| late.providers.iter().any(|it| Arc::ptr_eq(it, owner));
            overdue.iter().filter(uses_it).map(|late| late.activation.scope().clone()).collect()
        };
        let result = if let Some(user) = users.first() {
            let waits = format!("it waits for {}, which uses it and is still closing", user.name());
            let _ = scope.defer(async move |_| {
                join_all(users.iter().map(Scope::closed)).await;
                Ok(())
            });
            scope.request_close();
            Err(waits)
        } else {
            match scope.close_within(self.deadlines().teardown).await {
                Err(error) if !run.has_failed || !scope.is_closed() => Err(error.to_string()),
                _ => Ok(()),
            }
        };
        if !scope.is_closed() {
            self.plugins.overdue.lock().push(run);
        }
        result
    }

    /// Drops the plugins that are no longer listed, where a destructor that blocks holds up nothing.
    pub(super) async fn drop_retired(&self) {
        let (blocking, limit) = (self.location.env().blocking, self.deadlines().teardown);
        for entry in self.plugins.list.update(|list| std::mem::take(&mut list.retired)) {
            let Some(plugin) = Arc::into_inner(entry.plugin) else { continue };
            let dropping = self.plugins.scope.child(format!("{} (dropped)", entry.id));
            let _ = dropping.defer(async move |_| {
                blocking.run(move || drop(plugin)).await;
                Ok(())
            });
            if let Err(error) = dropping.close_within(limit).await {
                self.add_problem(&entry.id, format!("its destructor went wrong: {error}"));
            }
        }
    }
}
