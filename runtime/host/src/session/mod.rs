//! Sessions: a conversation, its jobs, and what it has yet to hear.

mod conversation;
mod events;
mod inbox;
mod jobs;
mod lifecycle;
mod options;
mod state;
mod subagent;
mod wakes;

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use scopetree::{CloseError, Scope};
use serde_json::Value;
use tokio::sync::Semaphore;

pub use self::events::{Cursor, Events};
use self::inbox::Prompt;
pub use self::inbox::Receipt;
pub(crate) use self::inbox::Watch;
pub(crate) use self::lifecycle::Origin;
use self::options::Approver;
pub use self::options::SessionOptions;
pub(crate) use self::state::State;
pub use self::subagent::SubagentSpec;
use crate::base::{Error, ErrorCode, Monitor, SessionId};
use crate::data::{Notice, ToolResult, ToolUse, Usage};
use crate::host::Shared;
use crate::location::Location;

/// A conversation with its jobs. It stays open until it is closed or reaped, or its host closes;
/// dropping a handle does nothing.
#[derive(Clone)]
pub struct Session(Arc<Inner>);

struct Inner {
    id: SessionId,
    parent: Option<SessionId>,
    depth: usize,
    location: Location,
    options: SessionOptions,
    scope: Scope,
    jobs_scope: Scope,
    work_scope: Scope,
    attached: OnceLock<Scope>,
    /// Shared by a top-level session and all its subagents.
    subagents: Arc<Semaphore>,
    state: Monitor<State>,
    /// The length of the stored conversation. Whoever appends holds this.
    length: tokio::sync::Mutex<u64>,
    extensions: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
}

impl Session {
    /// The id to resume it by.
    pub fn id(&self) -> &SessionId {
        &self.0.id
    }

    /// The session whose subagent this is.
    pub fn parent(&self) -> Option<&SessionId> {
        self.0.parent.as_ref()
    }

    /// Its location.
    pub fn location(&self) -> &Location {
        &self.0.location
    }

    /// Its working directory.
    pub fn cwd(&self) -> &Path {
        self.location().cwd()
    }

    /// A scope for whatever should end with the session. Closing it leaves the session open.
    pub fn scope(&self) -> &Scope {
        self.0.attached.get_or_init(|| self.work_scope().child("attached"))
    }

    /// What it has cost since it was opened or resumed, finished subagents included.
    pub fn usage(&self) -> Usage {
        self.state().read(|state| state.usage)
    }

    /// Whether a turn is running.
    pub fn is_in_turn(&self) -> bool {
        self.state().read(|state| state.in_turn)
    }

    /// The session's one value of type `T`, made on first use. It outlasts rebuilds, and is not stored.
    pub fn extension<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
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

    /// Queues a prompt. It starts a turn, or reaches a running one at its next step.
    ///
    /// The prompt is stored when the turn takes it. Follow the answer with [`events`](Self::events).
    pub fn send(&self, prompt: impl Into<String>) -> Result<(), Error> {
        let prompt = prompt.into();
        self.state().update(|state| self.admit_prompt(state, prompt, false))
    }

    /// Ends the running turn and waits until it has. Background jobs go on.
    ///
    /// A running query ends as `interrupted`, with the tasks that it no longer waits for as
    /// `abandoned`. Prompts and notices that are still queued start the next turn.
    pub async fn interrupt(&self) {
        let turn = self.state().update(|state| {
            state.interrupt_query();
            let connection = state.connection.clone().filter(|_| state.in_turn)?;
            if state.control.is_none() {
                connection.request_close();
            }
            Some((connection, state.control.clone()))
        });
        let Some((connection, control)) = turn else { return };
        let limit = self.host().deadlines.stop;
        if let Some(control) = control
            && connection.timeout(limit, async |_| control.interrupt().await).await.is_ok()
        {
            return;
        }
        let _ = connection.close_within(limit).await;
    }

    /// Stops its turn and its jobs, stores their endings, and frees it to be resumed.
    ///
    /// Detached jobs are left running. The close goes on if this future is dropped, or if the
    /// deadline passes; the error then names what still runs.
    pub async fn close(&self) -> Result<(), CloseError> {
        self.0.scope.close_within(self.host().deadlines.close).await
    }

    /// Waits until it has closed, for whatever reason. Cancel safe.
    pub async fn closed(&self) {
        self.0.scope.closed().await;
    }

    /// Calls a tool through the hooks, outside the conversation: for an agent that lives elsewhere.
    ///
    /// Dropping the future cancels the call.
    pub async fn call_tool(&self, tool: &str, input: Value) -> (ToolResult, Receipt) {
        struct Counted<'a>(&'a Session);
        impl Drop for Counted<'_> {
            fn drop(&mut self) {
                self.0.state().update(|state| state.calls -= 1);
            }
        }
        self.state().update(|state| {
            (state.calls, state.calls_made) = (state.calls + 1, state.calls_made + 1)
        });
        let _counted = Counted(self);
        crate::tool::run(self, self.work_scope(), ToolUse::new(tool, input), None).await
    }

    /// Waits until [`take_notices`](Self::take_notices) has something, or the session has closed.
    /// Cancel safe.
    pub async fn wait_for_notice(&self) {
        self.state().until(|state| state.inbox.has_free_notice() || state.log.ended).await;
    }

    /// Takes up to 128 unread notices, for an agent that lives elsewhere.
    pub fn take_notices(&self) -> (Vec<Notice>, Receipt) {
        let receipt = self.state().update(|state| state.inbox.reserve_notices(self));
        (receipt.notices(), receipt)
    }

    pub(crate) fn admit_prompt(
        &self,
        state: &mut State,
        text: String,
        of_query: bool,
    ) -> Result<(), Error> {
        let limits = &self.host().limits;
        self.refuse_if_closing(state)?;
        if self.0.options.backend.is_none() {
            return Err(Error::new(
                ErrorCode::Unsupported,
                "this session has no backend to answer a prompt",
            ));
        }
        if text.len() > limits.message_bytes {
            return Err(Error::limit(
                "bytes in a prompt",
                limits.message_bytes,
                "send less at a time",
            ));
        }
        if state.inbox.prompts.len() >= limits.queued_prompts {
            return Err(Error::limit(
                "queued prompts",
                limits.queued_prompts,
                "wait for the turn to take them",
            ));
        }
        state.paused = false;
        state.inbox.prompts_sent += 1;
        state.inbox.prompts.push_back(Prompt {
            number: state.inbox.prompts_sent,
            text,
            of_query,
            loud: true,
        });
        Ok(())
    }

    fn refuse_if_closing(&self, state: &State) -> Result<(), Error> {
        if state.closing || self.0.scope.is_closing() {
            return Err(Error::closed(format_args!("session {}", self.id())));
        }
        Ok(())
    }

    pub(crate) fn host(&self) -> &Shared {
        self.location().host()
    }

    pub(crate) fn state(&self) -> &Monitor<State> {
        &self.0.state
    }

    pub(crate) fn options(&self) -> &SessionOptions {
        &self.0.options
    }

    pub(crate) fn approver(&self) -> Option<Approver> {
        self.0.options.approver.clone()
    }

    pub(crate) fn jobs_scope(&self) -> &Scope {
        &self.0.jobs_scope
    }

    pub(crate) fn work_scope(&self) -> &Scope {
        &self.0.work_scope
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.state().read(|state| self.refuse_if_closing(state).is_err())
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Session").field(self.id()).finish()
    }
}
