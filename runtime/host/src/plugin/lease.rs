//! Running plugins' code: under a lease, and for a hook also under its deadline.

use std::sync::{Arc, Weak};

use scopetree::{Cause, Scope};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::registry::{Chain, Hook, Phase};
use super::{Demand, Gate, Owner, Registry, owners};
use crate::base::{Error, ErrorCode};
use crate::tool::ToolCall;

/// How often hooks or a model call are begun, if rebuilds keep cutting them off.
pub(crate) const ROUNDS: usize = 3;

tokio::task_local! {
    /// Scope values reach the fibers that plugin code forks, but not what it awaits in a scope
    /// that is not its own.
    static INLINE: Lease;
}

/// The use of some plugins of one registry. A rebuild that closes one waits, until its deadline.
#[derive(Clone)]
pub(crate) struct Lease(Arc<Inner>);

struct Inner {
    registry: Arc<Registry>,
    held: Vec<(TaskTrackerToken, Arc<Owner>)>,
    caller: Option<WeakLease>,
}

#[derive(Clone)]
pub(super) struct WeakLease(Weak<Inner>);

impl WeakLease {
    /// Whether a rebuild waits for this lease or its callers', and so must not be waited for.
    pub(super) fn holds_up_rebuild(&self) -> bool {
        let Some(lease) = self.0.upgrade() else { return false };
        let is_awaited = |(_, owner): &(_, Arc<Owner>)| {
            *owner.phase.lock() == Phase::Leaving && !owner.cut_off.is_cancelled()
        };
        lease.held.iter().any(is_awaited)
            || lease.caller.as_ref().is_some_and(Self::holds_up_rebuild)
    }
}

impl Lease {
    pub(super) fn new(
        registry: Arc<Registry>,
        owners: Vec<Arc<Owner>>,
        caller: Option<WeakLease>,
    ) -> Self {
        let held = owners.into_iter().map(|owner| (owner.leases.token(), owner)).collect();
        Self(Arc::new(Inner { registry, held, caller }))
    }

    /// For code that runs in its plugin's own scope, which a rebuild ends by closing that.
    pub(super) fn of_nobody(registry: Arc<Registry>) -> Self {
        Self::new(registry, Vec::new(), None)
    }

    /// The lease of the plugin code that runs the caller, or that has forked its fiber.
    pub(super) fn current() -> Option<Self> {
        INLINE.try_with(Self::clone).ok().or_else(|| {
            let scope = Scope::current()?;
            let of_hook = scope.get::<WeakLease>().and_then(|lease| lease.0.upgrade()).map(Self);
            of_hook.or_else(|| scope.get::<ToolCall>()?.lease())
        })
    }

    pub(super) fn downgrade(&self) -> WeakLease {
        WeakLease(Arc::downgrade(&self.0))
    }

    /// Trades this lease for one on just one of its plugins.
    pub(crate) fn narrow_to(self, owner: &Arc<Owner>) -> Self {
        if matches!(&self.0.held[..], [(_, only)] if Arc::ptr_eq(only, owner)) {
            return self;
        }
        Self::new(self.0.registry.clone(), vec![owner.clone()], self.0.caller.clone())
    }

    pub(crate) fn registry(&self) -> &Arc<Registry> {
        &self.0.registry
    }

    /// Whether a rebuild has given up waiting for it.
    pub(crate) fn was_cut_off(&self) -> bool {
        let has_left =
            |owner: &Owner| *owner.phase.lock() == Phase::Leaving && owner.cut_off.is_cancelled();
        self.0.held.iter().any(|(_, owner)| has_left(owner))
    }

    /// Marks `code` as plugin code.
    pub(super) fn mark<T>(&self, code: impl Future<Output = T>) -> impl Future<Output = T> {
        INLINE.scope(self.clone(), code)
    }

    /// Runs `owner`'s code, unless a rebuild gives up waiting for it.
    pub(crate) fn run<T>(
        &self,
        owner: &Owner,
        code: impl Future<Output = T>,
    ) -> impl Future<Output = Option<T>> {
        owner.cut_off.run_until_cancelled(self.mark(code))
    }

    pub(crate) async fn run_hook<In, Out>(
        &self,
        scope: &Scope,
        hook: &Hook<In, Out>,
        input: In,
    ) -> Result<Out, HookFailure> {
        let failure = |kind| HookFailure { plugin: hook.owner.id.clone(), kind };
        let Some(code) = hook.get() else {
            return Err(failure(if hook.is_down() { Kind::Down } else { Kind::CutOff }));
        };
        let (deadline, lease) = (*hook.owner.hook_deadline.lock(), self.downgrade());
        let run = scope.timeout(deadline, move |scope| {
            scope.provide(lease);
            code(input)
        });
        let result = self.run(&hook.owner, run).await.ok_or_else(|| failure(Kind::CutOff))?;
        result.map_err(|cause| {
            let was_stopped = scope.is_closing() && (cause.is_interrupted() || cause.is_closed());
            failure(if was_stopped { Kind::Cancelled } else { Kind::Failed(cause) })
        })
    }
}

impl Gate {
    /// Passes a value through one kind of hook, in list order. `None` if there is no such hook.
    ///
    /// A chain that a rebuild has cut off is begun again, among the new plugins.
    pub(crate) async fn chain<C: Clone, T>(
        &self,
        scope: &Scope,
        caller: Option<Lease>,
        hooks: fn(&Registry) -> &Chain<C, T>,
        start: impl Fn() -> (C, T),
    ) -> Result<Option<T>, HookFailure> {
        if !self.has(hooks) {
            return Ok(None);
        }
        Box::pin(self.run_chain(scope, caller, hooks, start)).await
    }

    async fn run_chain<C: Clone, T>(
        &self,
        scope: &Scope,
        caller: Option<Lease>,
        hooks: fn(&Registry) -> &Chain<C, T>,
        start: impl Fn() -> (C, T),
    ) -> Result<Option<T>, HookFailure> {
        let mut rounds = 0;
        'round: loop {
            rounds += 1;
            let demand = |registry: &Registry| Demand::default().uses(owners(hooks(registry)));
            let lease = self.enter(caller.clone(), demand).await;
            let hooks = hooks(lease.registry());
            if hooks.is_empty() {
                return Ok(None);
            }
            let (context, mut value) = start();
            for hook in hooks {
                value = match lease.run_hook(scope, hook, (context.clone(), value)).await {
                    Ok(value) => value,
                    Err(failure) if failure.was_cut_off() && rounds < ROUNDS => continue 'round,
                    Err(failure) => return Err(failure),
                };
            }
            return Ok(Some(value));
        }
    }
}

/// Why a hook gave no answer.
#[derive(Debug)]
pub(crate) struct HookFailure {
    plugin: Arc<str>,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    Down,
    CutOff,
    /// The scope that it ran in has closed, through no fault of the plugin's.
    Cancelled,
    Failed(Cause),
}

impl HookFailure {
    pub(crate) fn was_cut_off(&self) -> bool {
        matches!(self.kind, Kind::CutOff)
    }

    /// What to say in place of the text that the hook should have seen. The hook's own error may
    /// quote that text, so it goes only to the log.
    pub(crate) fn withhold(&self, what: &str) -> String {
        tracing::warn!("{what} is withheld: {self}");
        match &self.kind {
            Kind::Failed(cause) => {
                let how = if cause.is_timeout() { "timed out" } else { "failed" };
                format!("{what} is withheld: a hook of plugin {:?} {how}", self.plugin)
            }
            _ => format!("{what} is withheld: {self}"),
        }
    }
}

impl std::fmt::Display for HookFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let plugin = &self.plugin;
        match &self.kind {
            Kind::Down => write!(f, "plugin {plugin:?} is not active, so its hook cannot run"),
            Kind::CutOff => write!(f, "a rebuild cut off a hook of plugin {plugin:?}"),
            Kind::Cancelled => write!(f, "cancelled while waiting for plugin {plugin:?}"),
            Kind::Failed(cause) => {
                write!(f, "a hook of plugin {plugin:?} failed: {}", cause.summary())
            }
        }
    }
}

/// A hook that fails refuses what it was asked about.
impl From<HookFailure> for Error {
    fn from(failure: HookFailure) -> Self {
        let code = match failure.kind {
            Kind::Cancelled => ErrorCode::Cancelled,
            _ => ErrorCode::Denied,
        };
        Self::new(code, failure)
    }
}
