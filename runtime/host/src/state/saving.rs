//! Keeping a session's [own values](crate::store::own_values) in step with its state.
//!
//! The state remembers what the store has. Whoever is at the front of the session's lane takes the
//! difference and commits it, mostly in the transaction of a message.

use std::collections::BTreeMap;

use serde_json::Value;

use super::State;
use crate::base::{ApprovalId, Error, ErrorCode};
use crate::data::{ApprovalState, ApprovalStatus, Message, Usage};
use crate::store::own_values::{
    self, APPROVAL, OPEN, PROFILE, PROMPT, Presence, Profile, QueuedPrompt,
};
use crate::store::{ValueKey, ValueRecord, Write};

const TITLE_CHARS: usize = 100;

/// What the store has.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Saved {
    has_profile: bool,
    presence: Option<Presence>,
    own_usage: Usage,
    /// By its number in the inbox, the number under which a prompt is stored.
    prompts: BTreeMap<u64, u64>,
    next_prompt: u64,
    approvals: BTreeMap<ApprovalId, ApprovalState>,
    /// A writer is on its way to the front of the lane.
    is_requested: bool,
}

impl State {
    pub(crate) fn profile(&self) -> &Profile {
        &self.profile
    }

    pub(crate) fn set_metadata(&mut self, metadata: Value) {
        self.change_profile().metadata = metadata;
    }

    pub(super) fn change_profile(&mut self) -> &mut Profile {
        self.saved.iter_mut().for_each(|saved| saved.has_profile = false);
        &mut self.profile
    }

    /// Starts to save a new session of `length` messages. Returns its first values.
    pub(crate) fn begin_saving(&mut self, length: u64) -> Vec<Write> {
        self.handover.restore(None, length, None);
        self.saved = Some(Saved::default());
        self.take_unsaved()
    }

    /// Takes up the values of a stored session, and those for the usage of its tree.
    pub(crate) fn restore(
        &mut self,
        values: &[ValueRecord],
        usage: &[ValueRecord],
        length: u64,
        last: Option<&Message>,
    ) -> Result<(), Error> {
        let mut saved = Saved::default();
        for record in values {
            let name = record.key.name.as_str();
            if name == PROFILE {
                saved.has_profile = self.profile == own_values::decode(record)?;
            } else if name == OPEN {
                saved.presence = Some(own_values::decode(record)?);
            } else if let Some(stored_as) = name.strip_prefix(PROMPT).and_then(|n| n.parse().ok()) {
                let QueuedPrompt { text, is_screened } = own_values::decode(record)?;
                let number = self.inbox.add_prompt(text.clone(), Vec::new(), false);
                if is_screened {
                    self.inbox.prompt_screened(number, Some(text));
                }
                saved.prompts.insert(number, stored_as);
                saved.next_prompt = stored_as + 1;
            } else if name.starts_with(APPROVAL) {
                let status: ApprovalStatus = own_values::decode(record)?;
                saved.approvals.insert(status.id.clone(), status.state);
                self.approvals.restore(status);
                self.inbox.resumes_turn = true;
            }
        }
        let own_key = self.profile.usage_key(&self.setup.session);
        if let Some(own) = usage.iter().find(|record| record.key == own_key) {
            saved.own_usage = own_values::decode(own)?;
        }
        self.spending.own += saved.own_usage;
        self.spending.total += own_values::total_usage(usage)?;
        self.handover.restore(saved.presence, length, last);
        self.saved = Some(saved);
        Ok(())
    }

    /// Queues a prompt. Returns its number, and the writes that store it and take it back.
    pub(crate) fn enqueue(&mut self, text: String) -> Result<(u64, Write, Write), Error> {
        self.refuse_unless_saving()?;
        let number = self.admit_prompt(text.clone(), Vec::new(), false)?;
        let stored_as = self.saved.get_or_insert_default().add_prompt(number);
        let undo = Write::RemoveValue(self.prompt_key(stored_as));
        Ok((
            number,
            own_values::put(
                self.prompt_key(stored_as),
                &QueuedPrompt { text, is_screened: false },
                true,
            ),
            undo,
        ))
    }

    pub(crate) fn enqueue_refused(&mut self, number: u64) {
        self.inbox.withdraw_prompt(number);
        self.confirm();
    }

    pub(crate) fn refuse_unless_saving(&self) -> Result<(), Error> {
        self.refuse_if_closing()?;
        let message = || format!("session {} is still being opened", self.setup.session);
        self.saved.as_ref().map(drop).ok_or_else(|| Error::new(ErrorCode::Busy, message()))
    }

    /// Says whether a writer should be started: there is something to save, and none is waiting.
    pub(crate) fn request_save(&mut self) -> bool {
        let Some(saved) = &self.saved else { return false };
        let wanted = !saved.is_requested && *saved != self.to_save(saved, &[]);
        self.saved.iter_mut().for_each(|saved| saved.is_requested |= wanted);
        wanted
    }

    /// The writes that bring the store up to date. The caller commits them before any later ones.
    pub(crate) fn take_unsaved(&mut self) -> Vec<Write> {
        self.take_unsaved_without(&[])
    }

    /// The same, for the transaction that appends `message` and so takes the prompts `taken`.
    pub(crate) fn take_unsaved_with(&mut self, message: &Message, taken: &[u64]) -> Vec<Write> {
        // A session from format 1 has had its first prompt.
        let lacks_title = self.profile.title.is_none() && self.profile.created_ms.is_some();
        if lacks_title && let Some(title) = message.prompt().and_then(title_of) {
            self.change_profile().title = Some(title);
        }
        self.handover.message_stored(message);
        if !taken.is_empty() {
            self.handover.last_taken = taken.to_vec();
        }
        self.take_unsaved_without(taken)
    }

    /// The same, for the session's last transaction. A suspend also stores what `send` has queued.
    pub(crate) fn take_last_unsaved(&mut self) -> Vec<Write> {
        self.handover.is_released = true;
        if !self.setup.suspension.has_begun() {
            self.handover.closed_on_purpose();
            let writes = self.take_unsaved();
            self.saved = None;
            return writes;
        }
        // All are stored again, since those that were sent come between those that were stored.
        let untaken = |(number, _): &(u64, _)| !self.handover.last_taken.contains(number);
        let (numbers, texts): (Vec<_>, Vec<_>) = self.inbox.sent_prompts().filter(untaken).unzip();
        let mut writes = self.take_unsaved_without(&numbers);
        if let Some(saved) = self.saved.take() {
            let put = |(stored_as, it)| own_values::put(self.prompt_key(stored_as), &it, true);
            writes.extend((saved.next_prompt..).zip(texts).map(put));
        }
        writes
    }

    pub(crate) fn has_let_go_of_claim(&self) -> bool {
        self.handover.is_released || self.is_closed()
    }

    fn to_save(&self, saved: &Saved, taken: &[u64]) -> Saved {
        let mut prompts = saved.prompts.clone();
        prompts.retain(|number, _| self.inbox.has_queued(*number) && !taken.contains(number));
        let approvals = self.approvals.asked.iter().filter(|asked| asked.is_durable);
        let may_be_taken_over = self.setup.has_backend && self.profile.ancestors.is_empty();
        Saved {
            has_profile: true,
            presence: if may_be_taken_over { self.handover.presence() } else { saved.presence },
            own_usage: self.spending.own,
            prompts,
            next_prompt: saved.next_prompt,
            approvals: approvals.map(|it| (it.status.id.clone(), it.status.state)).collect(),
            is_requested: false,
        }
    }

    fn take_unsaved_without(&mut self, taken: &[u64]) -> Vec<Write> {
        let Some(old) = self.saved.take() else { return Vec::new() };
        let (new, mut writes) = (self.to_save(&old, taken), Vec::new());
        let key = |name: &str| own_values::key(&self.setup.session, name);
        if !old.has_profile {
            writes.push(own_values::put(key(PROFILE), &self.profile, false));
        }
        match new.presence {
            presence if presence == old.presence => {}
            Some(presence) => writes.push(own_values::put(key(OPEN), &presence, false)),
            None => writes.push(Write::RemoveValue(key(OPEN))),
        }
        if new.own_usage != old.own_usage {
            let key = self.profile.usage_key(&self.setup.session);
            writes.push(own_values::put(key, &new.own_usage, false));
        }
        let gone = old.prompts.iter().filter(|(number, _)| !new.prompts.contains_key(number));
        writes.extend(gone.map(|(_, stored_as)| Write::RemoveValue(self.prompt_key(*stored_as))));
        let approval_key = |id: &ApprovalId| key(&format!("{APPROVAL}{id}"));
        let gone = old.approvals.keys().filter(|id| !new.approvals.contains_key(id));
        writes.extend(gone.map(|id| Write::RemoveValue(approval_key(id))));
        let changed = (self.approvals.asked.iter().map(|asked| &asked.status))
            .filter(|status| new.approvals.get(&status.id) != old.approvals.get(&status.id));
        writes.extend(changed.map(|it| own_values::put(approval_key(&it.id), it, true)));
        self.saved = Some(new);
        writes
    }

    fn prompt_key(&self, stored_as: u64) -> ValueKey {
        own_values::key(&self.setup.session, format!("{PROMPT}{stored_as:020}"))
    }
}

impl Saved {
    fn add_prompt(&mut self, number: u64) -> u64 {
        let stored_as = self.next_prompt;
        self.next_prompt += 1;
        self.prompts.insert(number, stored_as);
        stored_as
    }
}

fn title_of(prompt: &str) -> Option<String> {
    Some(prompt.trim().lines().next()?.trim_end().chars().take(TITLE_CHARS).collect())
}
