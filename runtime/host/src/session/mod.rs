//! Floor 8: a session's public handle. What changes about a session is in `state/`.

mod agent_spec;
mod approvals;
mod brief;
mod conversation;
mod hooks;
mod images;
mod jobs;
mod lifecycle;
mod options;
mod recovery;
mod role;
mod runner;
mod subagent;
mod updates;
mod wakes;

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use scopetree::{CloseError, Scope};
use serde_json::Value;
use tokio::sync::Semaphore;

pub use self::agent_spec::AgentSpec;
pub(crate) use self::agent_spec::Roster;
pub(crate) use self::lifecycle::{Fork, Lineage, Origin};
pub use self::options::SessionOptions;
use self::role::Role;
pub use self::runner::{JobContext, Recovered, Runner};
pub use self::subagent::SubagentSpec;
use crate::base::{Error, Monitor, SessionId};
use crate::data::{Notice, ToolResult, ToolUse, Usage};
use crate::driver::{Receipt, SessionCore};
use crate::env::Env;
use crate::location::Location;
use crate::state::State;

/// Each level takes more of one thread's stack.
const MAX_CALLS_WITHIN_CALLS: usize = 8;

tokio::task_local! {
    /// How many calls of `call_tool` are awaiting the running one, through tools or hooks.
    static CALLS_WITHIN_CALLS: usize;
}

/// A conversation and the jobs that it has started.
///
/// This is a handle, and dropping it does nothing. The session stays open until it is
/// [closed](Self::close), reaches its [idle limit](SessionOptions::idle_limit), or its host closes.
#[derive(Clone)]
pub struct Session(Arc<Inner>);

struct Inner {
    core: Arc<SessionCore>,
    parent: Option<SessionId>,
    depth: usize,
    /// Whether the store has this host as its owner.
    claimed: AtomicBool,
    location: Location,
    options: SessionOptions,
    role: Role,
    /// The sessions of its subagents.
    children: Mutex<Vec<Weak<Inner>>>,
    attached: OnceLock<Scope>,
    /// Shared by a top-level session and all its subagents.
    subagents: Arc<Semaphore>,
    extensions: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
}

impl Session {
    /// The id to resume it by.
    pub fn id(&self) -> &SessionId {
        &self.core().id
    }

    /// The session whose subagent this is.
    pub fn parent(&self) -> Option<&SessionId> {
        self.0.parent.as_ref()
    }

    /// Its location.
    pub fn location(&self) -> &Location {
        &self.0.location
    }

    /// Its working directory: its location's, or the one that a subagent was [given](SubagentSpec::cwd).
    pub fn cwd(&self) -> &Path {
        self.0.role.profile.cwd.as_deref().unwrap_or(self.location().cwd())
    }

    /// A scope for whatever should end with the session. Closing it leaves the session open.
    ///
    /// Calls and jobs are not under it, so they read its values through their session.
    pub fn scope(&self) -> &Scope {
        self.0.attached.get_or_init(|| self.work_scope().child("attached"))
    }

    /// What it has cost so far, with all its subagents. On a store that
    /// [keeps no values](crate::store::Store::keeps_values), a resume starts from nothing.
    pub fn usage(&self) -> Usage {
        self.state().read(State::usage)
    }

    /// Adds to what it and its query have cost, as for a model call that a tool has made.
    pub fn add_usage(&self, usage: Usage) {
        self.core().add_usage(usage);
    }

    /// Whether a turn is running.
    pub fn is_in_turn(&self) -> bool {
        self.state().read(State::is_in_turn)
    }

    /// The session's one value of type `T`, made on first use. It outlasts rebuilds, and is not stored.
    pub fn extension<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let known = self.0.extensions.lock().get(&TypeId::of::<T>()).cloned();
        if let Some(Ok(value)) = known.map(Arc::downcast) {
            return value;
        }
        // Made outside the lock, since it may ask for another extension.
        let fresh: Arc<T> = Arc::default();
        let value = self
            .0
            .extensions
            .lock()
            .entry(TypeId::of::<T>())
            .or_insert_with(|| fresh.clone())
            .clone();
        value.downcast().unwrap_or(fresh)
    }

    /// Stops the session's turn and jobs, stores their results, and releases it so that it can be
    /// resumed.
    ///
    /// Detached jobs are left running. The close continues if this future is dropped or the
    /// deadline passes. In the second case, the error names what is still running.
    pub async fn close(&self) -> Result<(), CloseError> {
        self.core().scope.close_within(self.env().deadlines.close).await
    }

    /// Waits until it has closed, for whatever reason. Cancel safe.
    pub async fn closed(&self) {
        self.core().scope.closed().await;
    }

    /// Calls a tool through the hooks, without adding to the conversation. This is for an external
    /// agent, such as an MCP client.
    ///
    /// Acknowledge the [`Receipt`] once the agent has the result. Dropping the future cancels the
    /// call.
    pub async fn call_tool(&self, tool: &str, input: Value) -> (ToolResult, Receipt) {
        self.call_tool_until(tool, input, std::future::pending()).await
    }

    /// Like [`call_tool`](Self::call_tool), for a caller that may run out of time.
    ///
    /// When `give_up` resolves, the result is the error `cancelled`. The call's foreground jobs go
    /// on in the background, and an [update](Self::take_updates) names each.
    pub async fn call_tool_until(
        &self,
        tool: &str,
        input: Value,
        give_up: impl Future<Output = ()> + Send,
    ) -> (ToolResult, Receipt) {
        struct InFlight<'a>(&'a Session);
        impl Drop for InFlight<'_> {
            fn drop(&mut self) {
                self.0.state().update(State::outside_call_ended);
            }
        }
        let depth = CALLS_WITHIN_CALLS.try_with(|depth| depth + 1).unwrap_or(0);
        if depth >= MAX_CALLS_WITHIN_CALLS {
            let advice = "does a hook call a tool for every call, its own too?";
            let error = Error::limit("calls within calls", MAX_CALLS_WITHIN_CALLS, advice);
            return (error.into(), Receipt::new(self.core(), Vec::new()));
        }
        self.state().update(State::outside_call_started);
        let _in_flight = InFlight(self);
        let request = ToolUse::new(tool, input);
        let call = crate::tool::run(self, self.work_scope(), request, None, give_up);
        CALLS_WITHIN_CALLS.scope(depth, call).await
    }

    /// Waits until [`take_notices`](Self::take_notices) has something, or the session has closed.
    /// Cancel safe.
    pub async fn wait_for_notice(&self) {
        self.state().sleep_until(|state| state.has_notice_to_take() || state.is_closed()).await;
    }

    /// Takes up to 128 undelivered notices, for an external agent such as an MCP client.
    ///
    /// Acknowledge the [`Receipt`] once the agent has them.
    pub fn take_notices(&self) -> (Vec<Notice>, Receipt) {
        let reserved = self.state().update(State::reserve_notices);
        let receipt = Receipt::for_reserved(self.core(), reserved);
        (receipt.notices(), receipt)
    }

    pub(crate) fn core(&self) -> &Arc<SessionCore> {
        &self.0.core
    }

    pub(crate) fn env(&self) -> &Arc<Env> {
        &self.core().env
    }

    pub(crate) fn state(&self) -> &Monitor<State> {
        &self.core().state
    }

    pub(crate) fn options(&self) -> &SessionOptions {
        &self.0.options
    }

    /// This session and those of its subagents, at any depth.
    fn tree(&self) -> Vec<Self> {
        let children: Vec<_> = self.0.children.lock().iter().filter_map(Weak::upgrade).collect();
        let open = children.into_iter().map(Self).filter(|it| !it.state().read(State::is_closed));
        [self.clone()].into_iter().chain(open.flat_map(|child| child.tree())).collect()
    }

    fn adopt(&self, child: &Self) {
        let mut children = self.0.children.lock();
        children.retain(|child| child.strong_count() > 0);
        children.push(Arc::downgrade(&child.0));
    }

    fn work_scope(&self) -> &Scope {
        &self.core().work_scope
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.state().read(State::is_closing)
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Session").field(self.id()).finish()
    }
}
