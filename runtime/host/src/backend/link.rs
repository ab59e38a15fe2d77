use std::sync::Arc;
use std::time::Duration;

use scopetree::Scope;
use serde_json::Value;
use tracing::Span;

use crate::base::{Error, dispose};
use crate::data::{
    AnswerFormat, Checked, Compaction, Event, Message, ModelCall, Task, Terminal, ToolResult,
    ToolUse, Usage, WakeSpec,
};
use crate::job::Control;
use crate::session::Session;
use crate::state::State;
use crate::store::Write;
use crate::tool::Answered;

/// The handle through which a [`Backend`](crate::Backend) takes input from its session and reports
/// what it does.
///
/// For each turn, call [`wait_for_input`](Self::wait_for_input),
/// [`turn_started`](Self::turn_started) and [`take_input`](Self::take_input). Then emit events and
/// call tools, and finish with [`turn_ended`](Self::turn_ended) and [`idle`](Self::idle). A method
/// that writes to the store finishes even if its future is dropped.
#[derive(Debug, Clone)]
pub struct Link {
    session: Session,
    scope: Scope,
}

impl Link {
    pub(super) fn new(session: &Session, scope: Scope) -> Self {
        Self { session: session.clone(), scope }
    }

    /// The session being served.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// The scope for the backend's processes and fibers.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// Waits until a prompt, a notice or a wake calls for a turn. Cancel safe.
    pub async fn wait_for_input(&self) {
        self.session.state().sleep_until(State::wants_turn).await;
    }

    /// Stores all waiting input as one user message, which acknowledges it, and returns that.
    ///
    /// `None` means that there was nothing to say, as with an empty prompt. The turn must end
    /// all the same. Once the host is being [suspended](crate::Host::suspend), this never returns.
    pub async fn take_input(&self) -> Result<Option<Message>, Error> {
        self.session.core().wait_for_capacity().await;
        self.session.wait_for_screening().await;
        if self.session.state().update(State::park) {
            return std::future::pending().await;
        }
        self.session.core().record_input(&self.scope).await
    }

    /// Adds a message to the stored conversation.
    pub async fn record(&self, message: Message) -> Result<Message, Error> {
        self.session.core().record(&self.scope, message, None).await
    }

    /// Emits an event, waiting while the query's consumer is behind.
    ///
    /// [`Event::Started`], [`Event::Held`] and [`Event::Result`] are ignored, since only the host
    /// may emit them.
    pub async fn emit(&self, event: Event) {
        if !matches!(
            event,
            Event::Result(_) | Event::Started { .. } | Event::Held { .. } | Event::Unknown
        ) {
            self.session.core().emit(event).await;
        }
    }

    /// Runs one of the host's tools in a child of `turn`, and shows and stores the result.
    pub async fn call_tool(&self, turn: &Scope, call: ToolUse) -> Result<Message, Error> {
        let id = self.session.id();
        let _in_flight = self.session.call_of_turn(&call);
        self.emit(Event::tool_call(id, &call)).await;
        let Answered { result, receipt, cleanup } =
            self.session.run_call_of_turn(turn, &call).await?;
        let message = Message::tool_result(&call, result.output.clone(), result.is_error);
        let recorded = self.session.core().record(turn, message, Some(receipt)).await;
        let cleaned_up = cleanup.run().await;
        let (message, ToolResult { output, is_error }) = (recorded?, Arc::unwrap_or_clone(result));
        self.emit(Event::tool_result(id, &call, output, is_error)).await;
        if let Err(error) = cleaned_up {
            // The turn's scope could never close.
            self.session.state().update(|state| state.fail_turn(error));
        }
        Ok(message)
    }

    /// Whether `call`, which has no result in the conversation, never ran because an earlier host
    /// was still waiting for its approval. [`call_tool`](Self::call_tool) resumes that wait.
    pub fn awaits_approval(&self, call: &ToolUse) -> bool {
        self.session.state().read(|state| state.has_stored_approval(call))
    }

    /// The format that the running query's answer must have, if any.
    pub fn answer_format(&self) -> Option<AnswerFormat> {
        self.session.state().read(State::answer_format)
    }

    /// Runs the `before_call` hooks on a call that the backend executes itself, and asks the
    /// approver if a hook says to.
    pub async fn check_tool(&self, call: ToolUse) -> Result<Checked, Error> {
        crate::tool::check_foreign(&self.session, &self.scope, call, None).await
    }

    /// Like [`check_tool`](Self::check_tool), but the approver must agree whatever the hooks say.
    pub async fn approve_tool(
        &self,
        call: ToolUse,
        reason: impl Into<String>,
    ) -> Result<Checked, Error> {
        crate::tool::check_foreign(&self.session, &self.scope, call, Some(reason.into())).await
    }

    /// Asks only the approver, about a call that has passed [`check_tool`](Self::check_tool) and
    /// that the hooks should not see, or rewrite, twice.
    pub async fn ask_approver(
        &self,
        call: ToolUse,
        reason: impl Into<String>,
    ) -> Result<(), Error> {
        crate::tool::approve(&self.session, &self.scope, call, reason.into(), false).await
    }

    /// Like [`ask_approver`](Self::ask_approver), for a call that
    /// [needs a person](crate::ApprovalRequest::needs_person).
    pub async fn ask_person(&self, call: ToolUse, reason: impl Into<String>) -> Result<(), Error> {
        crate::tool::approve(&self.session, &self.scope, call, reason.into(), true).await
    }

    /// Shows the hooks the result of a call that the backend ran itself.
    pub async fn report_tool(&self, call: ToolUse, result: ToolResult) {
        crate::tool::report_foreign(&self.session, &self.scope, call, result).await;
    }

    /// Runs the `before_model` hooks on a model call, in a child of `scope`, and returns the call
    /// to make. After an error, do not call the model.
    ///
    /// If there is no such hook, `call` is not invoked and the result is `None`.
    pub async fn before_model(
        &self,
        scope: &Scope,
        call: impl Fn() -> ModelCall,
    ) -> Result<Option<ModelCall>, Error> {
        self.session.before_model(scope, call).await
    }

    /// Runs the `on_compact` hooks on a planned compaction, in a child of `scope`.
    ///
    /// `None` means that there is no such hook, or that one failed and the session got a warning.
    pub async fn on_compact(
        &self,
        scope: &Scope,
        plan: impl Fn() -> Compaction,
    ) -> Option<Compaction> {
        self.session.on_compact(scope, plan).await
    }

    /// A turn has begun, so the held answer is stale.
    pub fn turn_started(&self) {
        self.session.state().update(State::turn_started);
        self.session.core().trace.turn_began(self.session.agent());
    }

    /// The span of the running query, or else of the running turn: the parent for a backend's spans.
    pub fn span(&self) -> Span {
        self.session.core().trace.current().unwrap_or_else(Span::none)
    }

    /// Whether input waits or a task is live, so that another turn is likely to follow this one.
    pub fn expects_another_turn(&self) -> bool {
        self.session.state().read(State::expects_another_turn)
    }

    /// Counts a model call against [`max_turns`](crate::SessionOptions::max_turns), or refuses it
    /// for that or for a [`Budget`](crate::Budget).
    ///
    /// Ask before each call. A refusal ends a running query as `ended`, and its result keeps the
    /// answer that was held. End the turn and return the error from
    /// [`Backend::run`](crate::Backend::run).
    pub fn count_model_call(&self) -> Result<(), Error> {
        self.session.core().count_model_call(State::end_query)
    }

    /// Like [`count_model_call`](Self::count_model_call), but a refusal replaces the held answer,
    /// as a model's error does.
    pub fn count_model_call_or_fail(&self) -> Result<(), Error> {
        self.session.core().count_model_call(State::fail_query)
    }

    /// The turn has ended. Store its messages first.
    ///
    /// An answer that could be final passes the `before_finish` hooks here, which may give new input.
    pub async fn turn_ended(&self, mut terminal: Terminal) {
        terminal.value = self.answer_format().and_then(|format| format.parse(&terminal.text));
        self.session.core().wait_for_capacity().await;
        self.session.core().trace.turn_ended(Some(&terminal));
        self.session.end_turn(&self.scope, terminal).await;
        self.session.core().save_soon();
    }

    /// Reports that the backend has no further turn to run. If no input is waiting and no task is
    /// running, the last turn's answer becomes final.
    pub fn idle(&self) {
        self.session.state().update(State::backend_went_idle);
    }

    /// For a backend that cannot tell when it is idle: a fresh answer is released once no turn has
    /// begun for this long. `None`, the default, waits for [`idle`](Self::idle).
    pub fn set_quiet_time(&self, quiet_time: Option<Duration>) {
        self.session.state().update(|state| state.set_quiet_time(quiet_time));
    }

    /// Replaces the set of tasks that the backend runs itself. Pass only a complete, valid
    /// snapshot: when the set is unknown, do not call this.
    pub fn set_tasks(&self, tasks: Vec<Task>) {
        self.session.state().update(|state| state.set_backend_tasks(tasks));
    }

    /// Replaces the wakes that the backend has scheduled itself, each under its own id. The host
    /// stores them, and fires them once the backend has gone. Pass only a complete snapshot.
    pub async fn set_wakes(&self, wakes: Vec<(String, WakeSpec)>) -> Result<(), Error> {
        self.session.mirror_wakes(wakes).await
    }

    /// Adds to what the session and its query have cost.
    pub fn add_usage(&self, usage: Usage) {
        self.session.add_usage(usage);
    }

    /// Lets an interrupt end the turn alone. Without this, an interrupt closes the backend.
    pub fn set_control(&self, control: impl Control) {
        let old = self.session.state().update(|state| state.set_control(Arc::new(control)));
        dispose("a backend's control", old);
    }

    /// What an earlier run stored with [`save_state`](Self::save_state), or null.
    pub async fn saved_state(&self) -> Result<Value, Error> {
        let env = self.session.env();
        let record = env.retry_briefly(|| env.store.session(self.session.id())).await?;
        Ok(record.map(|record| record.backend_state).unwrap_or_default())
    }

    /// Stores what a later run needs in order to resume, such as an outside program's session id.
    pub async fn save_state(&self, state: Value) -> Result<(), Error> {
        let core = self.session.core().clone();
        let write = Write::SetBackendState { session: core.id.clone(), state };
        let save = async move {
            let front = core.env.front_of(&core.lane).await?;
            core.env.commit_or_refuse(front, vec![write], Vec::new()).await
        };
        self.scope.uninterruptible(async move { Ok(save.await) }).await?
    }
}
