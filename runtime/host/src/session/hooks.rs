//! Where a session's prompts, notices, model calls and answers pass the plugins' hooks.

use std::sync::Once;

use futures::future::join_all;
use scopetree::Scope;

use super::Session;
use crate::base::{Error, ErrorCode, JobId, within};
use crate::data::{Compaction, ModelCall, PluginMessage, Prompt, Terminal};
use crate::plugin::Registry;
use crate::state::{Screening, State, Unscreened};

/// Whether the session has its fiber for the hooks of its inbox. Most never need one.
struct Screener(Once);

impl Default for Screener {
    fn default() -> Self {
        Self(Once::new())
    }
}

impl Session {
    /// Takes the [messages](crate::Activation::notify) that plugins have sent, for an external
    /// agent such as an MCP client.
    pub fn take_plugin_messages(&self) -> Vec<PluginMessage> {
        self.state().update(State::take_plugin_messages)
    }

    pub(crate) fn screening_by(plugins: &Registry) -> Screening {
        Screening { prompts: !plugins.on_input.is_empty(), notices: !plugins.map_notice.is_empty() }
    }

    /// Makes the inbox hold back what the present plugins have hooks for.
    pub(crate) fn follow_hooks(&self) {
        // Read under the session's lock, so that an older list cannot overwrite a newer one.
        let screening = self.state().update(|state| {
            let screening = Self::screening_by(&self.location().gate().registry());
            state.set_screening(screening);
            screening
        });
        if screening != Screening::default() && !self.is_closing() {
            self.extension::<Screener>().0.call_once(|| {
                let session = self.clone();
                self.work_scope().fork("hooks", async move |scope| session.screen(&scope).await);
            });
        }
    }

    async fn screen(&self, scope: &Scope) -> anyhow::Result<()> {
        loop {
            let batch = self.state().update_when(State::reserve_unscreened).await;
            let texts = join_all(batch.iter().map(|entry| self.screen_entry(scope, entry))).await;
            // In one step, so that what has arrived together shares a turn.
            self.state().update(|state| {
                batch.iter().zip(texts).for_each(|(entry, text)| state.screened(entry, text));
            });
        }
    }

    async fn screen_entry(&self, scope: &Scope, entry: &Unscreened) -> Option<String> {
        match entry {
            Unscreened::Prompt { text, .. } => {
                let warn =
                    |error: &Error| self.state().update(|state| state.warn(error.to_string()));
                self.on_input(scope, text.clone()).await.inspect_err(warn).ok()
            }
            Unscreened::Update { job, text, .. } => Some(self.map_notice(scope, job, text).await),
            Unscreened::Notice(job) => {
                Some(self.map_notice(scope, job.id(), &job.text_for_hooks()).await)
            }
        }
    }

    /// Gives the hooks time for what has arrived, so that one message takes all of it.
    pub(crate) async fn wait_for_screening(&self) {
        if self.state().read(State::has_unscreened) {
            let screened = self.state().until(|state| !state.has_unscreened());
            within(self.env().deadlines.hook, screened).await;
        }
    }

    pub(super) async fn on_input(&self, scope: &Scope, text: String) -> Result<String, Error> {
        let limit = self.env().limits.message_bytes;
        // A prompt that is too long is refused as such, and no hook needs to read it.
        if text.trim().is_empty() || text.len() > limit || self.is_closing() {
            return Ok(text);
        }
        let start = || (self.clone(), Prompt::Accept(text.clone()));
        let refused = |why| Error::new(ErrorCode::Denied, format!("the prompt was refused: {why}"));
        match self.location().gate().chain(scope, None, |it| &it.on_input, start).await {
            Ok(None) => Ok(text),
            Ok(Some(Prompt::Accept(text))) if text.len() <= limit => Ok(text),
            Ok(Some(Prompt::Accept(_))) => {
                Err(Error::limit("bytes in a prompt", limit, "a hook has made it too long"))
            }
            Ok(Some(Prompt::Refuse(why))) => Err(refused(why)),
            Err(_) if self.is_closing() => {
                Err(Error::closed(format_args!("session {}", self.id())))
            }
            Err(failure) => Err(refused(failure.to_string())),
        }
    }

    async fn map_notice(&self, scope: &Scope, job: &JobId, text: &str) -> String {
        let start = || ((self.clone(), job.clone()), text.to_owned());
        match self.location().gate().chain(scope, None, |it| &it.map_notice, start).await {
            Ok(mapped) => mapped.unwrap_or_else(|| text.to_owned()),
            Err(failure) => {
                format!("[{}; read the job's output later]", failure.withhold("the text"))
            }
        }
    }

    pub(crate) async fn before_model(
        &self,
        scope: &Scope,
        call: impl Fn() -> ModelCall,
    ) -> Result<Option<ModelCall>, Error> {
        let start = || (self.clone(), call());
        Ok(self.location().gate().chain(scope, None, |it| &it.before_model, start).await?)
    }

    pub(crate) async fn on_compact(
        &self,
        scope: &Scope,
        plan: impl Fn() -> Compaction,
    ) -> Option<Compaction> {
        let start = || (self.clone(), plan());
        let changed = self.location().gate().chain(scope, None, |it| &it.on_compact, start).await;
        changed.unwrap_or_else(|failure| {
            if !scope.is_closing() {
                self.state().update(|state| state.warn(failure.to_string()));
            }
            None
        })
    }

    /// Ends the turn, once the `before_finish` hooks have seen an answer that could be final.
    pub(crate) async fn end_turn(&self, scope: &Scope, terminal: Terminal) {
        let (gate, mut terminal) = (self.location().gate(), terminal);
        if !gate.has(|it| &it.before_finish) {
            return self.state().update(|state| state.turn_ended(terminal));
        }
        match self.state().update(|state| state.end_turn_unless_final(terminal)) {
            Some(answer) => terminal = answer,
            None => return,
        }
        let start = || ((self.clone(), terminal.text.clone()), None);
        let objection = gate.chain(scope, None, |it| &it.before_finish, start).await;
        self.state().update(|state| match objection.map(Option::flatten) {
            Ok(None) => state.turn_ended(terminal),
            Ok(Some(message)) => state.answer_rejected(&terminal, message),
            // The backend is being stopped, which ends its turn.
            Err(_) if scope.is_closing() => {}
            Err(failure) => state.answer_unjudged(terminal, failure.into()),
        });
    }
}
