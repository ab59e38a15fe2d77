//! How input enters the inbox, and how it leaves for the conversation or for an outside agent.

use scopetree::Scope;

use super::inbox::{Prompt, Scheduled};
use super::{Signal, State, UpdateBatch};
use crate::base::{Error, ErrorCode, JobId, Limits};
use crate::data::{Event, Image, Notice, PluginMessage, Wake};
use crate::job::Job;

/// What a turn takes from the inbox. It stays there until it is stored.
pub(crate) struct Input {
    prompts: Vec<Prompt>,
    /// Each is watched, until its taker calls `unwatch`.
    pub(crate) ended: Vec<Job>,
    /// Reserved, until its taker releases it.
    pub(crate) updates: UpdateBatch,
    pub(crate) messages: Vec<PluginMessage>,
    pub(crate) wakes: Vec<Wake>,
}

impl Input {
    /// The prompts that say something.
    pub(crate) fn prompts(&self) -> impl Iterator<Item = &str> {
        self.prompts
            .iter()
            .map(|prompt| prompt.text.as_str())
            .filter(|text| !text.trim().is_empty())
    }

    pub(crate) fn prompt_numbers(&self) -> Vec<u64> {
        self.prompts.iter().map(|prompt| prompt.number).collect()
    }

    pub(crate) fn images(&self) -> impl Iterator<Item = &Image> {
        self.prompts.iter().flat_map(|prompt| &prompt.images)
    }

    pub(crate) fn says_something(&self) -> bool {
        let has_news =
            !self.ended.is_empty() || !self.updates.is_empty() || !self.messages.is_empty();
        let has_prompt = self.prompts().next().is_some() || self.images().next().is_some();
        has_prompt || has_news || !self.wakes.is_empty()
    }
}

impl State {
    pub(crate) fn send(&mut self, prompt: String) -> Result<(), Error> {
        self.admit_prompt(prompt, Vec::new(), false).map(drop)
    }

    pub(super) fn admit_prompt(
        &mut self,
        text: String,
        images: Vec<Image>,
        of_query: bool,
    ) -> Result<u64, Error> {
        self.refuse_if_closing()?;
        if !self.setup.has_backend {
            let message = "this session has no backend to answer a prompt";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        let Limits { message_bytes, queued_prompts, .. } = self.setup.limits;
        if text.len() > message_bytes {
            return Err(Error::limit("bytes in a prompt", message_bytes, "send less at a time"));
        }
        if self.inbox.prompts().len() >= queued_prompts {
            let advice = "wait for the turn to take them";
            return Err(Error::limit("queued prompts", queued_prompts, advice));
        }
        self.paused = false;
        Ok(self.inbox.add_prompt(text, images, of_query))
    }

    /// All waiting input, unless the turn is being cut off and so would never answer it.
    pub(crate) fn reserve_input(&mut self) -> Option<Input> {
        if self.is_halting() || self.turn.connection.as_ref().is_some_and(Scope::is_closing) {
            return None;
        }
        self.inbox.stored_unanswered = false;
        let due = self.inbox.wakes.iter().filter(|scheduled| scheduled.due);
        Some(Input {
            wakes: due.map(|scheduled| scheduled.wake.clone()).collect(),
            prompts: self.inbox.free_prompts().cloned().collect(),
            ended: self.inbox.reserve_notices(),
            updates: self.reserve_updates(),
            messages: self.inbox.messages.reserve(),
        })
    }

    /// `input` is in the stored conversation, its endings as `notices`. Its repeating wakes are due
    /// again as `next`.
    pub(crate) fn input_stored(&mut self, input: &Input, notices: Vec<Notice>, next: Vec<Wake>) {
        let Input { prompts, ended, updates, messages, wakes } = input;
        let heard: Vec<_> = ended.iter().map(|job| job.id().clone()).collect();
        let had_query_prompt = self.inbox.has_query_prompt();
        if !self.overdue_writes.is_empty() && (self.inbox.owes_turn() || !wakes.is_empty()) {
            self.inbox.stored_unanswered = true;
        }
        self.inbox.remove_notices(&heard);
        self.inbox.remove_prompts(prompts);
        self.updates_delivered(updates);
        self.inbox.wakes.retain(|scheduled| wakes.iter().all(|wake| wake.id != scheduled.wake.id));
        self.inbox.wakes.extend(next.into_iter().map(|wake| Scheduled::new(wake, false)));
        if input.says_something() || !prompts.is_empty() {
            self.inbox.count_delivery();
        }
        match &mut self.query {
            Some(query) if had_query_prompt && !self.inbox.has_query_prompt() => {
                query.prompt_taken = true;
                // A notice that is being held back belongs before the answer too (invariant 7).
                self.inbox.hasten_notices();
            }
            Some(_) => {}
            // Within a query, nothing starts a new count (rule 4).
            None if !prompts.is_empty() || !wakes.is_empty() => self.turn.model_calls = 0,
            None => {}
        }
        if input.says_something() {
            // The inbox is empty now, but the answer to it is still to come.
            self.turn.backend_idle = false;
            self.signal(Signal::Owed);
        }
        for update in updates.iter() {
            self.emit(Event::JobUpdate(update.clone().into()));
        }
        for notice in notices {
            self.emit(Event::Notice(notice.into()));
        }
        self.messages_stored(messages);
        for wake in wakes {
            let (session, text) = (wake.session.clone(), wake.prompt.clone());
            self.emit(Event::Woken { session, wake: wake.id.clone(), text });
        }
    }

    /// A notice from before a resume waits for a turn, and starts none.
    pub(crate) fn restore_notice(&mut self, job: Job) {
        self.inbox.add_notice(job, false);
    }

    pub(crate) fn unread_notices(&self) -> usize {
        self.inbox.jobs().len()
    }

    pub(crate) fn is_unread(&self, id: &JobId) -> bool {
        self.inbox.jobs().any(|job| job.id() == id)
    }

    pub(crate) fn has_notice_to_take(&self) -> bool {
        self.inbox.jobs().any(|job| self.inbox.is_free(job))
    }

    /// The next jobs to announce. Each is watched, until its taker calls `unwatch`.
    pub(crate) fn reserve_notices(&mut self) -> Vec<Job> {
        self.inbox.reserve_notices()
    }

    /// The store has marked these endings as heard (invariant 8).
    pub(crate) fn notices_acknowledged(&mut self, heard: &[JobId]) {
        self.inbox.remove_notices(heard);
        self.confirm();
    }
}
