//! What a session has yet to hear: prompts, notices, job updates, plugins' messages and wakes.
//!
//! Nothing leaves the inbox until the store has it in the conversation (invariant 8). An entry
//! either starts a turn, or is deferred: it then waits for a turn that something else starts.

use std::collections::VecDeque;

use super::Screening;
use super::messages::Messages;
use super::updates::Updates;
use crate::base::JobId;
use crate::data::{Image, Wake};
use crate::job::Job;
use crate::store::own_values::QueuedPrompt;

/// The notices that share one message or one reply. The rest follow at once.
const BATCH: usize = 128;

#[derive(Default)]
pub(super) struct Inbox {
    prompts: VecDeque<Prompt>,
    notices: VecDeque<UnreadEnding>,
    pub(super) updates: Updates,
    pub(super) messages: Messages,
    pub(super) wakes: Vec<Scheduled>,
    pub(super) screening: Screening,
    marks: Marks,
    /// Input was stored only after its turn had failed, and still calls for one (rule 5).
    pub(super) stored_unanswered: bool,
    /// A turn that an earlier host began is to go on.
    pub(super) resumes_turn: bool,
}

/// Two counters that tell what has happened to the inbox since an earlier moment.
#[derive(Clone, Copy, Default)]
pub(super) struct Marks {
    prompts_sent: u64,
    deliveries: u64,
}

#[derive(Clone)]
pub(super) struct Prompt {
    pub(super) number: u64,
    pub(super) text: String,
    pub(super) images: Vec<Image>,
    of_query: bool,
    /// A query's prompt has passed the hooks before it gets here.
    pub(super) is_screened: bool,
    starts_turn: bool,
}

struct UnreadEnding {
    job: Job,
    starts_turn: bool,
}

pub(super) struct Scheduled {
    pub(super) wake: Wake,
    pub(super) due: bool,
    starts_turn: bool,
    /// The connected backend will fire it itself.
    pub(super) with_backend: bool,
}

impl Scheduled {
    pub(super) fn new(wake: Wake, due: bool) -> Self {
        Self { wake, due, starts_turn: true, with_backend: false }
    }
}

impl Inbox {
    /// Whether the agent has yet to hear something that its answer should take into account.
    pub(super) fn owes_turn(&self) -> bool {
        self.has_prompt()
            || self.notices.iter().any(|notice| notice.starts_turn)
            || self.messages.wants_turn()
    }

    /// Whether a turn that began now would have something to take.
    pub(super) fn wants_turn(&self) -> bool {
        self.stored_unanswered
            || self.resumes_turn
            || self.free_prompts().any(|prompt| prompt.starts_turn)
            || self.notices.iter().any(|notice| notice.starts_turn && self.is_free(&notice.job))
            || self.updates.wants_turn(self.screening)
            || self.messages.wants_turn()
            || self.wakes.iter().any(|wake| wake.due && wake.starts_turn)
    }

    /// Keeps everything, but lets none of it start a turn.
    pub(super) fn defer_all(&mut self) {
        self.stored_unanswered = false;
        self.resumes_turn = false;
        self.prompts.iter_mut().for_each(|prompt| prompt.starts_turn = false);
        self.wakes.iter_mut().filter(|wake| wake.due).for_each(|wake| wake.starts_turn = false);
        self.defer_notices();
    }

    pub(super) fn defer_notices(&mut self) {
        self.updates.defer();
        self.messages.defer();
        self.notices.iter_mut().for_each(|notice| notice.starts_turn = false);
    }

    /// Lets the deferred notices start a turn.
    pub(super) fn hasten_notices(&mut self) {
        self.notices.iter_mut().for_each(|notice| notice.starts_turn = true);
    }

    pub(super) fn marks(&self) -> Marks {
        self.marks
    }

    /// Whether a prompt that came after `earlier` still waits, and so deserves a run of its own.
    pub(super) fn has_prompt_since(&self, earlier: Marks) -> bool {
        self.prompts.iter().any(|prompt| prompt.starts_turn && prompt.number > earlier.prompts_sent)
    }

    pub(super) fn has_delivered_since(&self, earlier: Marks) -> bool {
        self.marks.deliveries > earlier.deliveries
    }

    pub(super) fn count_delivery(&mut self) {
        self.marks.deliveries += 1;
    }

    /// Returns the prompt's number.
    pub(super) fn add_prompt(&mut self, text: String, images: Vec<Image>, of_query: bool) -> u64 {
        self.marks.prompts_sent += 1;
        let number = self.marks.prompts_sent;
        self.prompts.push_back(Prompt {
            number,
            text,
            images,
            of_query,
            is_screened: of_query,
            starts_turn: true,
        });
        number
    }

    pub(super) fn has_queued(&self, number: u64) -> bool {
        self.prompts.iter().any(|prompt| prompt.number == number)
    }

    pub(super) fn withdraw_prompt(&mut self, number: u64) {
        self.prompts.retain(|prompt| prompt.number != number);
    }

    /// The prompts that belong to no query, by their numbers.
    pub(super) fn sent_prompts(&self) -> impl Iterator<Item = (u64, QueuedPrompt)> {
        let queued =
            |it: &Prompt| QueuedPrompt { text: it.text.clone(), is_screened: it.is_screened };
        self.prompts.iter().filter(|it| !it.of_query).map(move |it| (it.number, queued(it)))
    }

    pub(super) fn prompts(&self) -> &VecDeque<Prompt> {
        &self.prompts
    }

    /// The prompts that a turn may take: none overtakes one that waits for the hooks.
    pub(super) fn free_prompts(&self) -> impl Iterator<Item = &Prompt> {
        self.prompts.iter().take_while(|prompt| prompt.is_screened || !self.screening.prompts)
    }

    /// `None` is a refusal.
    pub(super) fn prompt_screened(&mut self, number: u64, text: Option<String>) {
        let Some(prompt) = self.prompts.iter_mut().find(|it| it.number == number) else { return };
        prompt.images.retain(|_| text.is_some());
        prompt.text = text.unwrap_or_default();
        prompt.is_screened = true;
    }

    /// Whether a delivery may take this job's notice.
    pub(super) fn is_free(&self, job: &Job) -> bool {
        !job.is_watched() && (!self.screening.notices || job.has_notice_text())
    }

    pub(super) fn remove_prompts(&mut self, taken: &[Prompt]) {
        self.prompts.retain(|queued| taken.iter().all(|taken| taken.number != queued.number));
    }

    pub(super) fn has_query_prompt(&self) -> bool {
        self.prompts.iter().any(|prompt| prompt.of_query)
    }

    pub(super) fn withdraw_query_prompt(&mut self) {
        self.prompts.retain(|prompt| !prompt.of_query);
    }

    pub(super) fn add_notice(&mut self, job: Job, starts_turn: bool) {
        self.notices.push_back(UnreadEnding { job, starts_turn });
    }

    /// The jobs whose endings are unread.
    pub(super) fn jobs(&self) -> impl ExactSizeIterator<Item = &Job> {
        self.notices.iter().map(|notice| &notice.job)
    }

    pub(super) fn take_jobs(&mut self) -> Vec<Job> {
        self.notices.drain(..).map(|notice| notice.job).collect()
    }

    /// Watches the next jobs to announce, so that no other delivery gets them.
    pub(super) fn reserve_notices(&mut self) -> Vec<Job> {
        let free = self.jobs().filter(|job| self.is_free(job));
        let jobs: Vec<_> = free.take(BATCH).cloned().collect();
        jobs.iter().for_each(Job::watch);
        if jobs.len() == BATCH {
            self.notices.iter_mut().for_each(|notice| notice.starts_turn = true);
        }
        jobs
    }

    /// The caller holds each job, so none is dropped under the lock.
    pub(super) fn remove_notices(&mut self, heard: &[JobId]) {
        self.notices.retain(|notice| !heard.contains(notice.job.id()));
    }

    /// The backend has gone, so its wakes are the host's to fire.
    pub(super) fn take_back_wakes(&mut self) {
        self.wakes.iter_mut().for_each(|wake| wake.with_backend = false);
    }

    fn has_prompt(&self) -> bool {
        self.stored_unanswered
            || self.resumes_turn
            || self.prompts.iter().any(|prompt| prompt.starts_turn)
    }
}
