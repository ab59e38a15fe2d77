//! Appending to the stored conversation. Each append is one transaction with whatever it
//! acknowledges (invariant 8), and runs to its end although the turn is interrupted.

use std::sync::Arc;

use scopetree::Scope;

use super::{Receipt, SessionCore};
use crate::base::Error;
use crate::data::{JobUpdate, Message, Wake};
use crate::state::{Input, State};
use crate::store::Write;

impl SessionCore {
    pub(crate) async fn last_messages(&self, count: usize) -> Result<Vec<Message>, Error> {
        let from = self.length.lock().await.saturating_sub(count as u64);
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
        let recorded = scope.uninterruptible(async move {
            let mut length = core.length.lock().await;
            if let (Message::ToolResult { ended, .. }, Some(receipt)) = (&mut message, &receipt) {
                *ended = receipt.unheard();
            }
            core.append(&mut length, &message, Vec::new()).await?;
            core.state.update(|state| state.notices_acknowledged(message.ended_jobs()));
            drop(receipt);
            Ok(message)
        });
        Ok(recorded.await?)
    }

    /// Moves the inbox into one user message, if it has anything to say.
    pub(crate) async fn record_input(
        self: &Arc<Self>,
        scope: &Scope,
    ) -> Result<Option<Message>, Error> {
        let core = self.clone();
        Ok(scope.uninterruptible(async move { Ok(core.move_inbox().await?) }).await?)
    }

    async fn move_inbox(self: &Arc<Self>) -> Result<Option<Message>, Error> {
        let mut length = self.length.lock().await;
        let limit = self.env.limits.messages;
        if *length >= limit as u64 {
            return Err(Error::limit("messages in a conversation", limit, "start a new session"));
        }
        let Some(input) = self.state.update(State::reserve_input) else { return Ok(None) };
        let _receipt =
            Receipt::for_reserved(self, input.ended.clone()).with_updates(input.updates.clone());
        let now_ms = self.env.clock.now_ms();
        let next: Vec<_> =
            input.wakes.iter().filter_map(|wake| wake.after_firing(now_ms)).collect();
        let message = input.says_something().then(|| user_message(&input));
        if let Some(message) = &message {
            let fired = input.wakes.iter().map(|wake| Write::RemoveWake(wake.id.clone()));
            let writes = fired.chain(next.iter().cloned().map(Write::PutWake)).collect();
            self.append(&mut length, message, writes).await?;
        }
        self.state.update(|state| state.input_stored(&input, next));
        Ok(message)
    }

    async fn append(
        &self,
        length: &mut u64,
        message: &Message,
        mut writes: Vec<Write>,
    ) -> Result<(), Error> {
        let session = self.id.clone();
        writes.push(Write::Append { session, number: *length, message: message.clone() });
        writes.extend(message.ended_jobs().iter().cloned().map(Write::Acknowledge));
        self.env.commit_until_stored(&writes).await?;
        *length += 1;
        Ok(())
    }
}

fn user_message(input: &Input) -> Message {
    let notices = input.ended.iter().map(|job| job.notice().render());
    let news = input.updates.iter().map(JobUpdate::render).chain(notices);
    let wakes = input.wakes.iter().map(Wake::render);
    let parts: Vec<_> = news.chain(wakes).chain(input.prompts().map(str::to_owned)).collect();
    let ended = input.ended.iter().map(|job| job.id().clone()).collect();
    Message::User { text: parts.join("\n\n"), ended }
}
