//! Appending to the stored conversation. Each append is one transaction with whatever it
//! acknowledges, and runs to its end although the turn is interrupted.

use scopetree::Scope;

use super::inbox::Scheduled;
use super::{Receipt, Session};
use crate::base::Error;
use crate::data::{Event, Message};
use crate::query::Signal;
use crate::store::Write;

impl Session {
    /// The stored conversation.
    pub async fn messages(&self) -> Result<Vec<Message>, Error> {
        self.last_messages(usize::MAX).await
    }

    /// The last `count` messages of the stored conversation.
    pub async fn last_messages(&self, count: usize) -> Result<Vec<Message>, Error> {
        let from = self.0.length.lock().await.saturating_sub(count as u64);
        self.host().retry_briefly(|| self.host().store.messages(self.id(), from)).await
    }

    /// Appends `message`. A tool's result acknowledges the endings in `receipt`.
    pub(crate) async fn record(
        &self,
        scope: &Scope,
        mut message: Message,
        receipt: Option<Receipt>,
    ) -> Result<Message, Error> {
        let session = self.clone();
        let recorded = scope.uninterruptible(async move {
            let mut length = session.0.length.lock().await;
            if let (Message::ToolResult { ended, .. }, Some(receipt)) = (&mut message, &receipt) {
                *ended = receipt.unheard();
            }
            session.append(&mut length, &message, Vec::new()).await?;
            session.state().update(|state| state.inbox.remove_notices(message.ended_jobs()));
            drop(receipt);
            Ok(message)
        });
        Ok(recorded.await?)
    }

    /// Moves the inbox into one user message, if it has anything to say.
    pub(crate) async fn record_input(&self, scope: &Scope) -> Result<Option<Message>, Error> {
        let session = self.clone();
        Ok(scope.uninterruptible(async move { Ok(session.move_inbox().await?) }).await?)
    }

    async fn move_inbox(&self) -> Result<Option<Message>, Error> {
        let mut length = self.0.length.lock().await;
        let limit = self.host().limits.messages;
        if *length >= limit as u64 {
            return Err(Error::limit("messages in a conversation", limit, "start a new session"));
        }
        let taken = self.state().update(|state| {
            let due = state.inbox.wakes.iter().filter(|scheduled| scheduled.due);
            let wakes: Vec<_> = due.map(|scheduled| scheduled.wake.clone()).collect();
            state
                .gives_input()
                .then(|| (state.inbox.prompts.clone(), state.inbox.reserve_notices(self), wakes))
        });
        let Some((prompts, receipt, wakes)) = taken else { return Ok(None) };
        let notices = receipt.notices();
        let parts: Vec<_> = (notices.iter().map(|notice| notice.render()))
            .chain(
                wakes.iter().map(|wake| format!("[Scheduled wake {}]\n{}", wake.id, wake.prompt)),
            )
            .chain(
                prompts
                    .iter()
                    .map(|prompt| prompt.text.clone())
                    .filter(|text| !text.trim().is_empty()),
            )
            .collect();
        let ended = notices.iter().map(|notice| notice.status.job.clone()).collect();
        let message = Message::User { text: parts.join("\n\n"), ended };

        let now_ms = self.host().clock.now_ms();
        let next: Vec<_> = wakes.iter().filter_map(|wake| wake.after_firing(now_ms)).collect();
        if !parts.is_empty() {
            let fired = wakes.iter().map(|wake| Write::RemoveWake(wake.id.clone()));
            self.append(
                &mut length,
                &message,
                fired.chain(next.iter().cloned().map(Write::PutWake)).collect(),
            )
            .await?;
        }
        self.state().update(|state| {
            state.inbox.remove_notices(message.ended_jobs());
            state
                .inbox
                .prompts
                .retain(|queued| prompts.iter().all(|taken| taken.number != queued.number));
            state
                .inbox
                .wakes
                .retain(|scheduled| wakes.iter().all(|wake| wake.id != scheduled.wake.id));
            state.inbox.wakes.extend(next.into_iter().map(Scheduled::new));
            state.inbox.deliveries += u64::from(!parts.is_empty() || !prompts.is_empty());
            if !prompts.is_empty() || !wakes.is_empty() {
                state.steps = 0;
            }
            if let Some(query) = &mut state.query {
                query.prompt_taken |= prompts.iter().any(|prompt| prompt.of_query);
            }
            if !parts.is_empty() {
                // The inbox is empty now, but the answer to it is still to come.
                state.backend_idle = false;
                state.signal(Signal::Owed);
            }
            for notice in notices {
                state.emit(Event::Notice(notice.into()));
            }
            for wake in wakes {
                state.emit(Event::Woken {
                    session: wake.session,
                    wake: wake.id,
                    text: wake.prompt,
                });
            }
        });
        Ok((!parts.is_empty()).then_some(message))
    }

    async fn append(
        &self,
        length: &mut u64,
        message: &Message,
        mut writes: Vec<Write>,
    ) -> Result<(), Error> {
        writes.push(Write::Append {
            session: self.id().clone(),
            number: *length,
            message: message.clone(),
        });
        writes.extend(message.ended_jobs().iter().cloned().map(Write::Acknowledge));
        self.host().commit_surely(&writes).await?;
        *length += 1;
        Ok(())
    }
}
