//! Appending to the stored conversation. Each append is one transaction with whatever it
//! acknowledges (invariant 8), and runs to its end although the turn is interrupted.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::FutureExt;
use scopetree::Scope;
use tokio::time::Instant;

use super::{Receipt, SessionCore};
use crate::base::Error;
use crate::data::{JobUpdate, Message, Notice, PluginMessage, Wake};
use crate::job::Job;
use crate::state::{Input, State};
use crate::store::Write;

impl SessionCore {
    /// The length of the stored conversation.
    pub(crate) fn length(&self) -> u64 {
        self.length.load(Ordering::SeqCst)
    }

    pub(crate) async fn last_messages(&self, count: usize) -> Result<Vec<Message>, Error> {
        let from = self.length().saturating_sub(count as u64);
        self.messages_from(from).await
    }

    pub(crate) async fn messages_from(&self, from: u64) -> Result<Vec<Message>, Error> {
        self.env.retry_briefly(|| self.env.store.messages(&self.id, from)).await
    }

    /// Appends `message`. A tool's result acknowledges the endings in `receipt`.
    pub(crate) async fn record(
        self: &Arc<Self>,
        scope: &Scope,
        mut message: Message,
        receipt: Option<Receipt>,
    ) -> Result<Message, Error> {
        let core = self.clone();
        let recorded = self.write_to_the_end(scope, async move {
            let _front = core.lane.front().await;
            if let (Message::ToolResult { ended, .. }, Some(receipt)) = (&mut message, &receipt) {
                *ended = receipt.unheard();
            }
            core.append(&message, &[], Vec::new()).await?;
            core.state.update(|state| state.notices_acknowledged(message.ended_jobs()));
            drop(receipt);
            Ok(message)
        });
        recorded.await
    }

    /// Moves the inbox into one user message, if it has anything to say.
    pub(crate) async fn record_input(
        self: &Arc<Self>,
        scope: &Scope,
    ) -> Result<Option<Message>, Error> {
        let core = self.clone();
        self.write_to_the_end(scope, core.move_inbox()).await
    }

    /// Runs `write`, which queues in the session's lane. Past the store deadline the turn fails,
    /// and the write goes on without it (rule 2).
    fn write_to_the_end<T: Send + 'static>(
        self: &Arc<Self>,
        scope: &Scope,
        write: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> impl Future<Output = Result<T, Error>> {
        let (core, write, began) = (self.clone(), write.boxed(), Instant::now());
        let waited = scope.uninterruptible(async move {
            let written = core.env.wait_or_hand_off_boxed(core.env.store_wait(), write).await;
            Ok(written.unwrap_or_else(|| Err(core.write_is_overdue(began))))
        });
        async { waited.await? }
    }

    fn write_is_overdue(self: Arc<Self>, began: Instant) -> Error {
        let error = self.env.store_overdue(began);
        self.state.update(|state| state.write_overdue(error.clone()));
        self.env.writers.clone().fork("overdue write", async move |_| {
            // The write is ahead of this in the lane.
            let _front = self.lane.front().await;
            self.state.update(State::overdue_write_ended);
            Ok(())
        });
        error
    }

    async fn move_inbox(self: Arc<Self>) -> Result<Option<Message>, Error> {
        let _front = self.lane.front().await;
        let limit = self.env.limits.messages;
        if self.length() >= limit as u64 {
            let error = Error::limit("messages in a conversation", limit, "start a new session");
            self.state.update(|state| state.fail_query(error.clone()));
            return Err(error);
        }
        let Some(input) = self.state.update(State::reserve_input) else { return Ok(None) };
        let _receipt =
            Receipt::for_reserved(&self, input.ended.clone()).with_updates(input.updates.clone());
        let now_ms = self.env.clock.now_ms();
        let next: Vec<_> =
            input.wakes.iter().filter_map(|wake| wake.after_firing(now_ms)).collect();
        let notices: Vec<_> = input.ended.iter().map(Job::notice).collect();
        let message = input.says_something().then(|| user_message(&input, &notices));
        if let Some(message) = &message {
            let fired = input.wakes.iter().map(|wake| Write::RemoveWake(wake.id.clone()));
            let writes = fired.chain(next.iter().cloned().map(Write::PutWake)).collect();
            self.append(message, &input.prompt_numbers(), writes).await?;
        }
        self.state.update(|state| state.input_stored(&input, notices, next));
        Ok(message)
    }

    async fn append(
        &self,
        message: &Message,
        prompts: &[u64],
        mut writes: Vec<Write>,
    ) -> Result<(), Error> {
        writes.extend(self.state.update(|state| state.take_unsaved_with(message, prompts)));
        let session = self.id.clone();
        writes.push(Write::Append { session, number: self.length(), message: message.clone() });
        writes.extend(message.ended_jobs().iter().cloned().map(Write::Acknowledge));
        self.env.commit_until_stored(&writes).await?;
        self.length.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }
}

fn user_message(input: &Input, notices: &[Notice]) -> Message {
    let news =
        input.updates.iter().map(JobUpdate::render).chain(notices.iter().map(Notice::render));
    let news = news.chain(input.messages.iter().map(PluginMessage::render));
    let of_host = news.chain(input.wakes.iter().map(Wake::render));
    let add =
        |text: String, part: &str| if text.is_empty() { part.into() } else { text + "\n\n" + part };
    let text = of_host.reduce(|text, part| add(text, &part)).unwrap_or_default();
    let host_bytes = text.len();
    let images = input.images().cloned().collect();
    let ended = input.ended.iter().map(|job| job.id().clone()).collect();
    Message::User { text: input.prompts().fold(text, add), ended, host_bytes, images }
}
