//! Registering hooks. Those of a call run in `tool/pipeline.rs`, the others in `session/hooks.rs`
//! and `plugin/sessions.rs`.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::FutureExt;
use scopetree::Scope;

use super::Activation;
use super::activation::Draft;
use super::registry::{Hook, HookFn};
use crate::base::{Error, JobId};
use crate::data::{
    Compaction, Decision, Event, Finish, ModelCall, PluginMessage, Prompt, ToolResult, ToolUse,
};
use crate::session::Session;
use crate::tool::ToolCall;

/// # Hooks
///
/// Hooks of one kind run in the order of the plugin list, each on what the one before has
/// returned. An error, a panic and running past the [deadline](Self::hook_deadline) all count as a
/// failure. A hook is cloned for each run, so share state through an `Arc`.
impl Activation {
    /// Gives this plugin's hooks another deadline than [the host's](crate::Deadlines::hook).
    pub fn hook_deadline(&self, deadline: Duration) -> Result<(), Error> {
        self.register(|_| {
            *self.owner().hook_deadline.lock() = deadline;
            Ok(())
        })
    }

    /// Runs this plugin's [`before_call`](Self::before_call) hooks once more, on the final
    /// arguments, when a later hook has rewritten a call. Only a denial or a failure counts then.
    pub fn check_rewrites(&self) -> Result<(), Error> {
        self.register(|_| {
            self.owner().checks_rewrites.store(true, Ordering::Relaxed);
            Ok(())
        })
    }

    /// Runs `hook` once for each session, subagents included: when it opens or resumes, or when the
    /// plugin starts if it is open already.
    ///
    /// The hook sets things up, and the session's opening waits for it. Fork lasting work, and any
    /// query, into the scope, which closes with the session or the plugin, whichever ends first.
    /// A failure closes that scope and gives the session a warning.
    pub fn on_session<F, Fut>(&self, hook: F) -> Result<(), Error>
    where
        F: FnOnce(Session, Scope) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        self.add(|draft| &mut draft.sessions.on_session, |(session, scope)| hook(session, scope))
    }

    /// Runs `hook` on each prompt that has text, a subagent's too, before it enters the
    /// conversation.
    ///
    /// A failure refuses the prompt. [`Session::query`] returns a refusal as
    /// [`Denied`](crate::ErrorCode::Denied); after [`Session::send`] it is a warning.
    pub fn on_input<F, Fut>(&self, hook: F) -> Result<(), Error>
    where
        F: FnOnce(Session, String) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<Prompt>> + Send + 'static,
    {
        let step = async move |(session, prompt)| match prompt {
            Prompt::Accept(text) => hook(session, text).await,
            refused => Ok(refused),
        };
        self.add(|draft| &mut draft.registry.on_input, step)
    }

    /// Lets `hook` change each model call of the [`Agent`](crate::Agent) loop, also one for a
    /// summary. Nothing that is stored changes.
    ///
    /// A failure ends the turn with an error, and the model is not called.
    pub fn before_model<F, Fut>(&self, hook: F) -> Result<(), Error>
    where
        F: FnOnce(Session, ModelCall) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<ModelCall>> + Send + 'static,
    {
        self.add(|draft| &mut draft.registry.before_model, |(session, call)| hook(session, call))
    }

    /// Runs `hook` before each tool call.
    ///
    /// If a hook fails, the call is denied. After a denial, later hooks are not run. If the plugins
    /// are rebuilt while the approver is being asked, the new plugins' hooks see the call too.
    pub fn before_call<F, Fut>(&self, hook: F) -> Result<(), Error>
    where
        F: FnOnce(ToolCall, ToolUse) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<Decision>> + Send + 'static,
    {
        self.add(|draft| &mut draft.registry.before_call, |(call, request)| hook(call, request))
    }

    /// Lets `hook` rewrite the result or the error of each tool that the host has run, before it is
    /// stored in the conversation or shown. A job's own record and log are unchanged.
    ///
    /// If the result reported that a job has ended, that counts as delivered even if the hook
    /// removes it. If the hook fails, the caller gets an error in place of the result, and the
    /// job's notice is sent.
    pub fn map_result<F, Fut>(&self, hook: F) -> Result<(), Error>
    where
        F: FnOnce(ToolCall, ToolUse, ToolResult) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<ToolResult>> + Send + 'static,
    {
        let step = |((call, request), result)| hook(call, request, result);
        self.add(|draft| &mut draft.registry.map_result, step)
    }

    /// Runs `hook` once after each tool call, also one that was refused or cancelled.
    ///
    /// It only observes: a failure is logged, and changes no result. A call whose result is
    /// `cancelled` may have had some effect, or even all of it.
    pub fn after_call<F, Fut>(&self, hook: F) -> Result<(), Error>
    where
        F: FnOnce(ToolCall, ToolUse, ToolResult) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let step = |(call, request, result)| hook(call, request, result);
        self.add(|draft| &mut draft.registry.after_call, step)
    }

    /// Lets `hook` rewrite the text of each notice and job update, before it is stored in the
    /// conversation or shown. The job's own record and log stay as they are.
    ///
    /// After a failure the notice still arrives, once, and says that its text is withheld.
    ///
    /// The job's [reason](crate::JobStatus::reason) is moved to the start of the text, so that the
    /// hook sees it too.
    pub fn map_notice<F, Fut>(&self, hook: F) -> Result<(), Error>
    where
        F: FnOnce(Session, JobId, String) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<String>> + Send + 'static,
    {
        let step = |((session, job), text)| hook(session, job, text);
        self.add(|draft| &mut draft.registry.map_notice, step)
    }

    /// Runs `hook` on each answer that could be final, including a subagent's. That is an answer
    /// which is not an error, given while no task is running and no input is waiting for a turn.
    ///
    /// The first hook to [continue](Finish::Continue) starts another turn, whose model calls count
    /// against [`max_turns`](crate::SessionOptions::max_turns). If a hook fails, the query keeps
    /// the answer, but is released as `ended` instead of `settled`.
    pub fn before_finish<F, Fut>(&self, hook: F) -> Result<(), Error>
    where
        F: FnOnce(Session, String) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<Finish>> + Send + 'static,
    {
        let plugin = self.owner().id.clone();
        let step = async move |((session, answer), objection): ((Session, _), Option<_>)| {
            if objection.is_some() {
                return Ok(objection);
            }
            let Finish::Continue(text) = hook(session.clone(), answer).await? else {
                return Ok(None);
            };
            let message = PluginMessage::new(session.id(), &plugin, &text);
            Ok(Some(PluginMessage { rejects_answer: true, ..message }))
        };
        self.add(|draft| &mut draft.registry.before_finish, step)
    }

    /// Lets `hook` supply the summary, or add to what is restated, when the
    /// [`Agent`](crate::Agent) loop compacts a conversation.
    ///
    /// After a failure the session gets a warning, and is compacted as if there were no hooks.
    pub fn on_compact<F, Fut>(&self, hook: F) -> Result<(), Error>
    where
        F: FnOnce(Session, Compaction) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<Compaction>> + Send + 'static,
    {
        self.add(|draft| &mut draft.registry.on_compact, |(session, plan)| hook(session, plan))
    }

    /// Shows `hook` the [events](Session::events) of each top-level session, which include its
    /// subagents', in order. It delays nothing, and gets an [`Event::Gap`] if it falls far behind.
    ///
    /// After a restart the plugin goes on with the next event. A failure is logged.
    pub fn on_event<F, Fut>(&self, hook: F) -> Result<(), Error>
    where
        F: FnOnce(Session, Event) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        self.add(|draft| &mut draft.sessions.on_event, |(session, event)| hook(session, event))
    }

    fn add<In: 'static, Out: 'static, Fut>(
        &self,
        list: fn(&mut Draft) -> &mut Vec<Hook<In, Out>>,
        hook: impl FnOnce(In) -> Fut + Clone + Send + Sync + 'static,
    ) -> Result<(), Error>
    where
        Fut: Future<Output = anyhow::Result<Out>> + Send + 'static,
    {
        let hook: Arc<HookFn<In, Out>> = Arc::new(move |input| hook.clone()(input).boxed());
        self.register(|draft| {
            let hook = draft.keep(hook.clone());
            list(draft).push(hook);
            Ok(())
        })
    }
}
