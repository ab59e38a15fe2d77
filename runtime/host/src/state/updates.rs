//! The job updates in the inbox.
//!
//! A job has at most one waiting update per reason, so no job can flood its session. Like a wake,
//! an update starts a turn but holds no query.

use std::collections::VecDeque;

use super::{Screening, State, Unscreened};
use crate::data::JobUpdate;
use crate::job::Job;

/// The updates that share one message or one reply.
const BATCH: usize = 16;
/// Past this, the oldest is dropped. Only an agent that takes no input gets so far.
const MOST_WAITING: usize = 1024;

#[derive(Default)]
pub(super) struct Updates {
    waiting: VecDeque<Waiting>,
    sent: u64,
}

struct Waiting {
    number: u64,
    update: JobUpdate,
    starts_turn: bool,
    /// A delivery has it, and will either remove it or give it back.
    is_reserved: bool,
    stage: Stage,
}

/// How far an update has come through the hooks, if there are any.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Raw,
    WithHooks,
    Screened,
}

impl Waiting {
    fn is_free(&self, screening: Screening) -> bool {
        !self.is_reserved && (!screening.notices || self.stage == Stage::Screened)
    }
}

/// Updates on their way to an agent.
#[derive(Debug, Clone, Default)]
pub(crate) struct UpdateBatch(Vec<(u64, JobUpdate)>);

impl UpdateBatch {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &JobUpdate> {
        self.0.iter().map(|(_, update)| update)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn has(&self, waiting: &Waiting) -> bool {
        self.0.iter().any(|(number, _)| *number == waiting.number)
    }
}

impl Updates {
    pub(super) fn wants_turn(&self, screening: Screening) -> bool {
        self.waiting.iter().any(|waiting| waiting.starts_turn && waiting.is_free(screening))
    }

    pub(super) fn has_unscreened(&self) -> bool {
        self.waiting.iter().any(|waiting| waiting.stage != Stage::Screened && !waiting.is_reserved)
    }

    pub(super) fn reserve_unscreened(&mut self, most: usize) -> impl Iterator<Item = Unscreened> {
        let raw = self.waiting.iter_mut().filter(|it| it.stage == Stage::Raw && !it.is_reserved);
        raw.take(most).map(|Waiting { number, update, stage, .. }| {
            *stage = Stage::WithHooks;
            Unscreened::Update {
                number: *number,
                job: update.job.clone(),
                text: update.text.clone(),
            }
        })
    }

    /// Merges it only now, so that the hooks see no text twice.
    pub(super) fn screened(&mut self, number: u64, text: &str) {
        let place = self.waiting.iter().position(|it| it.number == number && !it.is_reserved);
        let Some(Waiting { update, starts_turn, .. }) =
            place.and_then(|it| self.waiting.remove(it))
        else {
            return;
        };
        let update = JobUpdate::new(update.session, update.job, update.reason, text);
        self.add(update, starts_turn, Stage::Screened);
    }

    pub(super) fn defer(&mut self) {
        self.waiting.iter_mut().for_each(|waiting| waiting.starts_turn = false);
    }

    fn add(&mut self, mut update: JobUpdate, mut starts_turn: bool, stage: Stage) {
        let is_alike = |waiting: &Waiting| {
            !waiting.is_reserved
                && waiting.stage == stage
                && waiting.update.job == update.job
                && waiting.update.reason == update.reason
        };
        // The merged update takes the later place, so that the last one read is the newest.
        let alike = self.waiting.iter().position(is_alike);
        if let Some(earlier) = alike.and_then(|place| self.waiting.remove(place)) {
            update = earlier.update.followed_by(update);
            starts_turn |= earlier.starts_turn;
        }
        if self.waiting.len() == MOST_WAITING {
            self.waiting.pop_front();
        }
        self.sent += 1;
        let number = self.sent;
        self.waiting.push_back(Waiting { number, update, starts_turn, is_reserved: false, stage });
    }
}

impl State {
    /// An update that comes after the job's end waits for the notice, and after that is stale.
    pub(crate) fn add_update(&mut self, job: &Job, update: JobUpdate) {
        let is_running = !job.state().has_ended();
        if update.session == self.setup.session && (is_running || self.is_unread(job.id())) {
            self.inbox.updates.add(update, is_running, Stage::Raw);
        }
    }

    /// The next updates to deliver, which no other delivery gets until they are released.
    pub(crate) fn reserve_updates(&mut self) -> UpdateBatch {
        let screening = self.inbox.screening;
        let free = self.inbox.updates.waiting.iter_mut().filter(|it| it.is_free(screening));
        let reserved = free.take(BATCH).map(|waiting| {
            waiting.is_reserved = true;
            (waiting.number, waiting.update.clone())
        });
        UpdateBatch(reserved.collect())
    }

    pub(crate) fn updates_delivered(&mut self, batch: &UpdateBatch) {
        self.inbox.updates.waiting.retain(|waiting| !batch.has(waiting));
    }

    /// Lets those of `batch` that were not delivered be taken again.
    pub(crate) fn release_updates(&mut self, batch: &UpdateBatch) {
        for waiting in self.inbox.updates.waiting.iter_mut().filter(|waiting| batch.has(waiting)) {
            waiting.is_reserved = false;
        }
    }
}
