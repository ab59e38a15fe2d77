use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use scopetree::Services;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::dispose::dispose;
use crate::base::Monitor;
use crate::data::{Decision, ToolResult, ToolSpec, ToolUse};
use crate::session::Runner;
use crate::tool::{Tool, ToolCall};

type BeforeFn =
    dyn Fn(ToolCall, ToolUse) -> BoxFuture<'static, anyhow::Result<Decision>> + Send + Sync;
type AfterFn =
    dyn Fn(ToolCall, ToolUse, ToolResult) -> BoxFuture<'static, anyhow::Result<()>> + Send + Sync;

/// All that a run of plugins has registered. Each activation extends a copy of the one before,
/// so dropping a suffix withdraws exactly its registrations (invariant 10).
#[derive(Clone, Default)]
pub(crate) struct Registry {
    pub(crate) tools: Vec<Tool>,
    pub(crate) before: Vec<Hook<BeforeFn>>,
    pub(crate) after: Vec<Hook<AfterFn>>,
    pub(crate) runners: HashMap<String, Arc<dyn Runner>>,
    pub(crate) instructions: Vec<String>,
    pub(crate) services: Services,
    /// A guard that is listed but not active.
    pub(crate) missing_guard: Option<String>,
}

pub(crate) struct Hook<F: ?Sized> {
    pub(crate) plugin: Arc<str>,
    pub(crate) run: Arc<F>,
}

impl<F: ?Sized> Clone for Hook<F> {
    fn clone(&self) -> Self {
        Self { plugin: self.plugin.clone(), run: self.run.clone() }
    }
}

impl Registry {
    pub(crate) fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.spec().name == name)
    }

    pub(crate) fn specs(&self) -> Vec<ToolSpec> {
        self.tools.iter().map(|tool| tool.spec().clone()).collect()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.tools.drain(..).for_each(dispose);
        self.before.drain(..).for_each(dispose);
        self.after.drain(..).for_each(dispose);
        self.runners.drain().for_each(dispose);
        dispose(std::mem::take(&mut self.services));
    }
}

/// The registry between two rebuilds, and the calls that use it.
#[derive(Default)]
struct Generation {
    registry: Arc<Registry>,
    calls: TaskTracker,
    expired: CancellationToken,
}

/// A call's use of one generation. A rebuild waits for it, until the deadline.
#[derive(Clone)]
pub(crate) struct Lease {
    generation: Arc<Generation>,
    _counted: TaskTrackerToken,
}

impl Lease {
    pub(crate) fn registry(&self) -> &Arc<Registry> {
        &self.generation.registry
    }

    pub(crate) fn has_expired(&self) -> bool {
        self.generation.expired.is_cancelled()
    }

    /// Runs plugin code, unless a rebuild gives up waiting for it.
    pub(crate) async fn run<T>(&self, code: impl Future<Output = T>) -> Option<T> {
        self.generation
            .expired
            .run_until_cancelled(as_plugin_code(self.registry().clone(), code))
            .await
    }
}

/// Lets calls in, except during a rebuild.
pub(crate) struct Gate(Monitor<Option<Arc<Generation>>>);

impl Gate {
    pub(crate) fn new() -> Self {
        Self(Monitor::new(Some(Arc::default())))
    }

    pub(crate) async fn enter(&self) -> Lease {
        // Counted under the lock, so that `shut` cannot miss this call.
        let lease = |generation: &Arc<Generation>| Lease {
            generation: generation.clone(),
            _counted: generation.calls.token(),
        };
        self.0.find(|open| open.as_ref().map(lease)).await
    }

    /// The registry, to look at. Plugin code gets its own, since a rebuild may be waiting for it.
    pub(crate) async fn registry(&self) -> Arc<Registry> {
        match PLUGIN_CODE.try_with(Arc::clone) {
            Ok(own) => own,
            Err(_) => self.enter().await.registry().clone(),
        }
    }

    /// Keeps new calls out, and gives those in flight until `deadline`.
    pub(super) async fn shut(&self, deadline: Duration) {
        const UNWIND: Duration = Duration::from_secs(1);
        let Some(generation) = self.0.update(Option::take) else { return };
        generation.calls.close();
        if tokio::time::timeout(deadline, generation.calls.wait()).await.is_err() {
            generation.expired.cancel();
            let _ = tokio::time::timeout(UNWIND, generation.calls.wait()).await;
        }
    }

    pub(super) fn open(&self, registry: Arc<Registry>) {
        let generation = Arc::new(Generation { registry, ..Generation::default() });
        let _old = self.0.update(|open| open.replace(generation));
    }
}

tokio::task_local! {
    static PLUGIN_CODE: Arc<Registry>;
}

/// Marks code that a rebuild waits for, and which so must not wait for a rebuild.
pub(crate) async fn as_plugin_code<T>(registry: Arc<Registry>, code: impl Future<Output = T>) -> T {
    PLUGIN_CODE.scope(registry, code).await
}

pub(super) fn in_plugin_code() -> bool {
    PLUGIN_CODE.try_with(|_| ()).is_ok()
}
