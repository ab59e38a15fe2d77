//! Asking a session, following its answer, and interrupting it.

use super::Session;
use crate::base::{Error, ErrorCode, JobId};
use crate::data::{HoldInfo, Message, QueryOptions};
use crate::driver::{Events, Query};
use crate::state::{Cursor, State};

impl Session {
    /// Asks one question, and holds the answer until no task is live and no turn is owed.
    ///
    /// An empty prompt carries on with whatever a resumed session still owes. While another query
    /// runs this is refused as [`Busy`](ErrorCode::Busy).
    pub async fn query(&self, prompt: impl Into<String>) -> Result<Query, Error> {
        self.query_with(prompt, QueryOptions::new()).await
    }

    /// [`query`](Self::query) with a ceiling or a drain grace of your own.
    pub async fn query_with(
        &self,
        prompt: impl Into<String>,
        options: QueryOptions,
    ) -> Result<Query, Error> {
        let prompt = prompt.into();
        super::recovery::follow_the_unfollowed(self).await;
        Query::begin(self.core(), prompt, options).await
    }

    /// What holds the running query's answer, if one is held.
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
