//! What plugins have registered.
//!
//! A registry holds their code weakly. Only the activation keeps it alive, so its destructors run
//! in that plugin's teardown, and never on a fiber that merely held a registry last.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::backend::Backend;
use crate::base::{JobId, contain};
use crate::data::{
    Compaction, Decision, ModelCall, Offer, PluginMessage, Prompt, ToolResult, ToolSpec, ToolUse,
};
use crate::session::{AgentSpec, Runner, Session};
use crate::tool::{Tool, ToolCall};

pub(crate) type HookFn<In, Out> =
    dyn Fn(In) -> BoxFuture<'static, anyhow::Result<Out>> + Send + Sync;
pub(crate) type Hook<In, Out> = Owned<HookFn<In, Out>>;
/// Hooks that each take a context `C` and the value that the one before has given.
pub(crate) type Chain<C, T> = Vec<Hook<(C, T), T>>;
type NameTest = dyn Fn(&str) -> bool + Send + Sync;

/// One activation, as those who use its code see it.
pub(crate) struct Owner {
    pub(crate) id: Arc<str>,
    pub(super) hook_deadline: Mutex<Duration>,
    pub(crate) checks_rewrites: AtomicBool,
    /// It changes only under the gate's lock.
    pub(super) phase: Mutex<Phase>,
    /// The leases on its code.
    pub(super) leases: TaskTracker,
    /// Cancelled before it closes: its code must run no more.
    pub(super) cut_off: CancellationToken,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Steady,
    /// A rebuild is replacing or removing it.
    Leaving,
    /// It has failed, and will be started again at this time.
    Recovering(Instant),
}

impl Owner {
    pub(super) fn new(id: &str, hook_deadline: Duration) -> Arc<Self> {
        let leases = TaskTracker::new();
        leases.close();
        Arc::new(Self {
            id: id.into(),
            hook_deadline: Mutex::new(hook_deadline),
            checks_rewrites: AtomicBool::new(false),
            phase: Mutex::new(Phase::Steady),
            leases,
            cut_off: CancellationToken::new(),
        })
    }
}

/// A plugin's code.
pub(crate) struct Owned<T: ?Sized> {
    pub(crate) owner: Arc<Owner>,
    /// `None` for a hook whose plugin is down, and which must not be skipped.
    value: Option<Weak<T>>,
}

impl<T: ?Sized> Owned<T> {
    pub(super) fn new(owner: &Arc<Owner>, value: &Arc<T>) -> Self {
        Self { owner: owner.clone(), value: Some(Arc::downgrade(value)) }
    }

    pub(crate) fn get(&self) -> Option<Arc<T>> {
        self.value.as_ref()?.upgrade()
    }

    pub(crate) fn is_down(&self) -> bool {
        self.value.is_none()
    }
}

impl<T: ?Sized> Clone for Owned<T> {
    fn clone(&self) -> Self {
        Self { owner: self.owner.clone(), value: self.value.clone() }
    }
}

pub(crate) fn owners<T: ?Sized>(code: &[Owned<T>]) -> impl Iterator<Item = &Arc<Owner>> {
    code.iter().map(|code| &code.owner)
}

#[derive(Clone)]
pub(crate) struct ListedTool {
    pub(crate) spec: Arc<ToolSpec>,
    pub(crate) code: Owned<Tool>,
}

#[derive(Clone)]
pub(crate) struct ListedModel {
    pub(crate) name: String,
    /// An `Arc<dyn Model>`, which this floor cannot name.
    pub(crate) code: Owned<dyn Any + Send + Sync>,
    /// The agent loop on this model. It holds nothing of the plugin's.
    pub(crate) backend: Arc<dyn Backend>,
}

/// What one plugin has registered, or a list of them in its order.
#[derive(Clone, Default)]
pub(crate) struct Registry {
    pub(crate) tools: Vec<ListedTool>,
    /// Of one plugin only: what it offers in place of earlier plugins' tools.
    pub(super) replacements: Vec<ListedTool>,
    pub(super) denials: Vec<Owned<NameTest>>,
    pub(crate) instructions: Vec<(Arc<Owner>, String)>,
    pub(crate) runners: Vec<(String, Owned<dyn Runner>)>,
    pub(crate) models: Vec<ListedModel>,
    pub(crate) agents: Vec<(String, Owned<AgentSpec>)>,
    pub(crate) before_call: Vec<Hook<(ToolCall, ToolUse), Decision>>,
    pub(crate) after_call: Vec<Hook<(ToolCall, ToolUse, ToolResult), ()>>,
    pub(crate) map_result: Chain<(ToolCall, ToolUse), ToolResult>,
    pub(crate) map_notice: Chain<(Session, JobId), String>,
    pub(crate) on_input: Chain<Session, Prompt>,
    pub(crate) before_model: Chain<Session, ModelCall>,
    pub(crate) before_finish: Chain<(Session, String), Option<PluginMessage>>,
    pub(crate) on_compact: Chain<Session, Compaction>,
    pub(crate) guards: Vec<Arc<Owner>>,
    /// A guard that is listed but not active.
    pub(crate) missing_guard: Option<Arc<str>>,
    /// The tools of the plugins that are down.
    withdrawn: Vec<ListedTool>,
    /// The tools that are left out, since an earlier plugin has their name.
    pub(super) shadowed: Vec<ListedTool>,
    /// Before denials. Every model call reads it, and its schemas are dear to copy.
    whole_offer: OnceLock<Arc<Offer>>,
}

impl Registry {
    /// Adds the registrations of the next plugin of a list.
    pub(super) fn extend(&mut self, next: &Self) {
        self.whole_offer.take();
        for tool in &next.tools {
            let is_taken = self.tool(&tool.spec.name).is_some();
            if is_taken { &mut self.shadowed } else { &mut self.tools }.push(tool.clone());
        }
        for tool in &next.replacements {
            if let Some(old) = self.tools.iter_mut().find(|old| old.spec.name == tool.spec.name) {
                *old = tool.clone();
            }
        }
        self.denials.extend_from_slice(&next.denials);
        self.instructions.extend_from_slice(&next.instructions);
        self.runners.extend_from_slice(&next.runners);
        self.models.extend_from_slice(&next.models);
        self.agents.extend_from_slice(&next.agents);
        self.before_call.extend_from_slice(&next.before_call);
        self.after_call.extend_from_slice(&next.after_call);
        self.map_result.extend_from_slice(&next.map_result);
        self.map_notice.extend_from_slice(&next.map_notice);
        self.on_input.extend_from_slice(&next.on_input);
        self.before_model.extend_from_slice(&next.before_model);
        self.before_finish.extend_from_slice(&next.before_finish);
        self.on_compact.extend_from_slice(&next.on_compact);
    }

    /// Adds a plugin that is listed but down. The hooks that guard or redact stay, and fail.
    pub(super) fn extend_with_down(&mut self, next: &Self) {
        fn down<T: ?Sized>(hooks: &[Owned<T>]) -> impl Iterator<Item = Owned<T>> {
            owners(hooks).map(|owner| Owned { owner: owner.clone(), value: None })
        }
        self.withdrawn.extend_from_slice(&next.tools);
        self.before_call.extend(down(&next.before_call));
        self.map_result.extend(down(&next.map_result));
        self.map_notice.extend(down(&next.map_notice));
        self.on_input.extend(down(&next.on_input));
        self.before_model.extend(down(&next.before_model));
        self.before_finish.extend(down(&next.before_finish));
    }

    pub(crate) fn tool(&self, name: &str) -> Option<&ListedTool> {
        self.tools.iter().find(|tool| tool.spec.name == name)
    }

    /// The plugin that would offer this tool if it were not down.
    pub(crate) fn withdrawn_by(&self, name: &str) -> Option<&Arc<Owner>> {
        self.withdrawn.iter().find(|tool| tool.spec.name == name).map(|tool| &tool.code.owner)
    }

    pub(crate) fn runner(&self, name: &str) -> Option<&Owned<dyn Runner>> {
        self.runners.iter().rfind(|(known, _)| known == name).map(|(_, runner)| runner)
    }

    pub(crate) fn model(&self, name: &str) -> Option<&ListedModel> {
        self.models.iter().rfind(|model| model.name == name)
    }

    pub(crate) fn specs(&self) -> Vec<ToolSpec> {
        self.tools.iter().map(|tool| ToolSpec::clone(&tool.spec)).collect()
    }

    pub(crate) fn offer(&self) -> Arc<Offer> {
        let whole = self.whole_offer.get_or_init(|| {
            let instructions = self.instructions.iter().map(|(_, text)| text.clone()).collect();
            Offer { tools: self.specs(), instructions }.into()
        });
        self.denials.iter().filter_map(Owned::get).fold(whole.clone(), |offer, denies| {
            offer.with_only(|name| contain("`deny_tools`", || denies(name)) == Some(false))
        })
    }

    /// The plugins that have a part in the [offer](Self::offer).
    pub(crate) fn offering(&self) -> impl Iterator<Item = &Arc<Owner>> {
        let of_tools = self.tools.iter().map(|tool| &tool.code.owner);
        let of_instructions = self.instructions.iter().map(|(owner, _)| owner);
        of_tools.chain(of_instructions).chain(owners(&self.denials))
    }
}
