//! A seeded simulation of the real host on the paused clock.
//!
//! `workload` acts on the host as its embedder would. `store`, `model`, `plugins`, `hooks` and `work`
//! stand in for outside code, and misbehave. All of them note what they see in the `world`, and `checks`
//! holds that against the invariants and rules of ARCHITECTURE.md.

mod checks;
mod hooks;
mod model;
mod plugins;
mod store;
mod team;
mod work;
mod workload;
mod world;

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use serde_json::Value;

use self::world::World;
use crate::base::{SeededIds, contain_async};
use crate::plugin::PluginEntry;
use crate::store::{MemoryStore, Store};

type OpenStore = dyn Fn() -> LocalBoxFuture<'static, Arc<dyn Store>>;

/// Drives a host with a random workload, and checks its guarantees.
///
/// A seed decides the prompts, jobs, nested subagents, stops, rebuilds, wakes, cancels, closes,
/// approvals, budgets, suspends, crashes and resumes. It also decides when the store, the model,
/// the jobs and the plugins are slow, fail, hang or panic. The same seed gives the same history,
/// provided that any plugin or store of your own uses no thread, real I/O or unseeded randomness.
///
/// It makes its own runtime, so call it from a plain `#[test]`.
///
/// ```
/// use scopetree_host::serde_json::json;
/// use scopetree_host::testing::Simulation;
/// use scopetree_host::{Activation, NoArguments, PluginEntry, Tool};
///
/// let greeter = PluginEntry::from_fn("greeter", async |plugin: Activation| {
///     Ok(plugin.tool(Tool::new("greet", "Greets.", async |_, _: NoArguments| Ok("hello")))?)
/// });
/// Simulation::new().plugin(greeter).call("greet", json!({})).run(0..20);
/// ```
#[must_use]
pub struct Simulation {
    plugins: Vec<PluginEntry>,
    calls: Vec<(String, Value)>,
    open_store: Box<OpenStore>,
}

impl Default for Simulation {
    fn default() -> Self {
        let open_store = || async { Arc::new(MemoryStore::new()) as Arc<dyn Store> }.boxed_local();
        Self { plugins: Vec::new(), calls: Vec::new(), open_store: Box::new(open_store) }
    }
}

impl Simulation {
    /// A simulation on the in-memory store, with only its own plugins.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lists `plugin` last, so that every rebuild restarts it.
    pub fn plugin(mut self, plugin: impl Into<PluginEntry>) -> Self {
        self.plugins.push(plugin.into());
        self
    }

    /// Lets the model make this call, among its others. Its result is not checked: an error or a
    /// panic in a tool breaks no guarantee of the host's.
    pub fn call(mut self, tool: impl Into<String>, input: Value) -> Self {
        self.calls.push((tool.into(), input));
        self
    }

    /// Runs each seed on an empty store from `open`. The simulated faults are added on top of it.
    ///
    /// This checks the host on your store. To check the store's own contract, also run
    /// [`store_conformance`](super::store_conformance).
    pub fn store<S, F>(mut self, open: impl Fn() -> F + 'static) -> Self
    where
        S: Store,
        F: Future<Output = S> + 'static,
    {
        let share = |store| Arc::new(store) as Arc<dyn Store>;
        self.open_store = Box::new(move || open().map(share).boxed_local());
        self
    }

    /// Runs each of `seeds`.
    ///
    /// # Panics
    ///
    /// At the first seed that breaks a guarantee, with the seed and its history.
    pub fn run(&self, seeds: Range<u64>) {
        let dir = tempfile::tempdir().expect("a scratch directory");
        for seed in seeds {
            let history = self.play(seed, dir.path());
            assert!(history.violations.is_empty(), "{history}");
        }
    }

    /// Runs one seed, and returns what happened whether or not a guarantee was broken.
    pub fn replay(&self, seed: u64) -> History {
        self.play(seed, tempfile::tempdir().expect("a scratch directory").path())
    }

    fn play(&self, seed: u64, dir: &Path) -> History {
        let _ids = SeededIds::start(seed);
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().start_paused(true).build().expect("a runtime");
        runtime.block_on(async {
            let store = (self.open_store)().await;
            let world = World::new(seed, store, self.plugins.clone(), self.calls.clone());
            let played = contain_async("the host", workload::play(&world, dir).map(Ok)).await;
            if let Err(panic) = played {
                world.violate(format_args!("rule 6: {panic}"));
            }
            let mut history = world.history();
            // Scopes are named after the directory, which is the one thing that no seed decides.
            let name = dir.file_name().unwrap_or_default().to_string_lossy();
            for line in history.steps.iter_mut().chain(&mut history.violations) {
                *line = line.replace(&*name, "scratch");
            }
            history
        })
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation").field("plugins", &self.plugins).finish_non_exhaustive()
    }
}

/// What happened under one seed of a [`Simulation`]. It prints as one line per step.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct History {
    seed: u64,
    steps: Vec<String>,
    violations: Vec<String>,
}

impl History {
    /// The guarantees that were broken, each named by its number in ARCHITECTURE.md.
    pub fn violations(&self) -> &[String] {
        &self.violations
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.steps.iter().try_for_each(|step| writeln!(f, "{step}"))?;
        self.violations.iter().try_for_each(|broken| writeln!(f, "seed {}: {broken}", self.seed))
    }
}
