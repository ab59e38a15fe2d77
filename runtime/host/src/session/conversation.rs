//! Asking a session, following its answer, and interrupting it.

use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::Session;
use crate::base::{Error, ErrorCode, JobId};
use crate::data::{AnswerFormat, HoldInfo, Message, QueryOptions, Released};
use crate::driver::trace::Parent;
use crate::driver::{Events, Query};
use crate::state::{Cursor, State};

impl Session {
    /// Sends a prompt, and returns the stream of events that ends with the final answer.
    ///
    /// An answer is held back while a background task is running or input is waiting for a turn,
    /// and a later turn's answer replaces it. The [ceiling](crate::QueryOptions::ceiling) limits
    /// that wait.
    ///
    /// An empty prompt continues whatever a resumed session had left unfinished. While another
    /// query is running, this fails as [`Busy`](ErrorCode::Busy).
    pub async fn query(&self, prompt: impl Into<String>) -> Result<Query, Error> {
        self.query_with(prompt, QueryOptions::new()).await
    }

    /// [`query`](Self::query) with a ceiling or a drain grace of your own.
    pub async fn query_with(
        &self,
        prompt: impl Into<String>,
        options: QueryOptions,
    ) -> Result<Query, Error> {
        let gives_text =
            self.options().backend.as_ref().is_some_and(|it| !it.gives_typed_answers());
        if options.format.is_some() && gives_text {
            let message = "this session's backend cannot give an answer that fits a schema";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        let prompt = self.on_input(self.work_scope(), prompt.into()).await?;
        super::recovery::follow_the_unfollowed(self).await;
        let span = self.core().trace.agent_span(self.agent(), Parent::Caller);
        Query::begin(self.core(), prompt, options, span).await
    }

    /// Whether spans may [include prompts, answers and tool
    /// data](crate::HostBuilder::trace_content).
    pub fn traces_content(&self) -> bool {
        self.core().trace.has_content()
    }

    /// Runs a [`query`](Self::query), and deserialises its answer as a `T`. It is an error if the
    /// query ends without a final answer.
    ///
    /// To see the events or set other options, pass an [`AnswerFormat`] to
    /// [`query_with`](Self::query_with).
    pub async fn query_as<T>(&self, prompt: impl Into<String>) -> Result<T, Error>
    where
        T: DeserializeOwned + JsonSchema,
    {
        let options = QueryOptions::new().answer_format(AnswerFormat::of::<T>());
        let outcome = self.query_with(prompt, options).await?.outcome().await;
        if let Some(value) = outcome.value.as_ref().filter(|_| outcome.is_success()) {
            return T::deserialize(value).map_err(Error::invalid);
        }
        let (code, why) = match outcome.error {
            Some(error) => (outcome.code.unwrap_or(ErrorCode::Failed), error),
            None if outcome.is_error && outcome.released != Released::Interrupted => {
                (ErrorCode::Failed, outcome.text)
            }
            None => {
                (ErrorCode::Cancelled, "the query ended before its answer was final".to_owned())
            }
        };
        Err(Error::new(code, why))
    }

    /// What the running query is waiting for, if it is holding back an answer.
    pub fn hold(&self) -> Option<HoldInfo> {
        self.state().read(State::hold_info)
    }

    /// Queues a prompt. It starts a turn, or reaches a running one at its next step.
    ///
    /// The prompt is stored when the turn takes it. Follow the answer with [`events`](Self::events).
    pub fn send(&self, prompt: impl Into<String>) -> Result<(), Error> {
        let prompt = prompt.into();
        self.state().update(|state| state.send(prompt))
    }

    /// Like [`send`](Self::send), but stores the prompt before returning. If the session closes or
    /// its host dies before the prompt's turn, that turn runs when the session is resumed.
    ///
    /// After an error the prompt is neither stored nor queued. The call finishes even if this
    /// future is dropped.
    pub async fn enqueue(&self, prompt: impl Into<String>) -> Result<(), Error> {
        self.env().require_values("a stored prompt")?;
        self.core().enqueue(prompt.into()).await
    }

    /// Continues the work that an earlier host left when it was suspended or died: the turn that
    /// was running, and the undelivered notices. Without this call, they wait for the next prompt.
    ///
    /// Returns whether the session had been left that way. Only the first call has an effect.
    pub fn carry_on(&self) -> bool {
        self.state().update(State::carry_on)
    }

    /// Replays the events after `cursor`, and then follows new ones.
    pub fn events(&self, cursor: Cursor) -> Events {
        Events::new(self.core(), cursor)
    }

    /// The cursor after the latest event.
    pub fn cursor(&self) -> Cursor {
        self.state().read(State::cursor)
    }

    /// The stored conversation.
    pub async fn messages(&self) -> Result<Vec<Message>, Error> {
        self.last_messages(usize::MAX).await
    }

    /// The last `count` messages of the stored conversation.
    pub async fn last_messages(&self, count: usize) -> Result<Vec<Message>, Error> {
        self.core().last_messages(count).await
    }

    /// The stored conversation from the message numbered `from`. The first is number 0.
    pub async fn messages_from(&self, from: u64) -> Result<Vec<Message>, Error> {
        self.core().messages_from(from).await
    }

    /// How many messages the stored conversation has.
    pub fn message_count(&self) -> u64 {
        self.core().length()
    }

    /// Ends the running turn and waits until it has. Background jobs go on.
    ///
    /// A running query ends as `interrupted`, with the tasks that it no longer waits for as
    /// `abandoned`. Prompts and notices that are still queued start the next turn.
    pub async fn interrupt(&self) {
        let Some((connection, control)) = self.state().update(State::interrupt) else { return };
        let limit = self.env().deadlines.stop;
        if let Some(control) = control
            && connection.timeout(limit, async |_| control.interrupt().await).await.is_ok()
        {
            return;
        }
        let _ = connection.close_within(limit).await;
    }

    /// Stops a task that the backend runs itself. A job is stopped with [`Job::stop`](crate::Job::stop).
    pub async fn stop_backend_task(&self, task: &JobId) -> Result<(), Error> {
        let Some(control) = self.state().read(|state| state.control_of(task)) else {
            let message = format!("the backend has no task {task} to stop");
            return Err(Error::new(ErrorCode::UnknownJob, message));
        };
        let stop = async |_| control.stop_task(task).await;
        Ok(self.work_scope().timeout(self.env().deadlines.stop, stop).await?)
    }
}
