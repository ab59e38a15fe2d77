//! What a session has yet to hear: prompts, notices and wakes.
//!
//! Nothing leaves the inbox until the store has it in the conversation.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use super::Session;
use crate::base::{Error, JobId};
use crate::data::{Notice, Wake};
use crate::job::Job;
use crate::store::Write;

/// The notices that share one message or one reply. The rest follow at once.
const BATCH: usize = 128;

#[derive(Default)]
pub(crate) struct Inbox {
    pub(super) prompts: VecDeque<Prompt>,
    notices: VecDeque<Pending>,
    pub(super) wakes: Vec<Scheduled>,
    /// Counts the prompts ever sent.
    pub(crate) prompts_sent: u64,
    /// Counts the times that a turn has taken something.
    pub(crate) deliveries: u64,
}

#[derive(Clone)]
pub(super) struct Prompt {
    pub(super) number: u64,
    pub(super) text: String,
    pub(super) of_query: bool,
    /// Whether it starts a turn, or waits for one. So for notices and wakes too.
    pub(super) loud: bool,
}

struct Pending {
    job: Job,
    loud: bool,
}

pub(super) struct Scheduled {
    pub(super) wake: Wake,
    pub(super) due: bool,
    pub(super) loud: bool,
    /// The connected backend will fire it itself.
    pub(super) with_backend: bool,
}

impl Pending {
    fn is_free(&self) -> bool {
        self.job.watchers().load(Ordering::SeqCst) == 0
    }
}

impl Inbox {
    /// Whether the agent has yet to hear something that its answer should take into account.
    pub(super) fn owes_turn(&self) -> bool {
        self.has_prompt() || self.notices.iter().any(|notice| notice.loud)
    }

    pub(super) fn wants_turn(&self) -> bool {
        self.has_prompt()
            || self.notices.iter().any(|notice| notice.loud && notice.is_free())
            || self.wakes.iter().any(|wake| wake.due && wake.loud)
    }

    /// Keeps everything, but lets none of it start a turn.
    pub(crate) fn hush(&mut self) {
        self.prompts.iter_mut().for_each(|prompt| prompt.loud = false);
        self.wakes.iter_mut().filter(|wake| wake.due).for_each(|wake| wake.loud = false);
        self.hush_notices();
    }

    pub(crate) fn hush_notices(&mut self) {
        self.notices.iter_mut().for_each(|notice| notice.loud = false);
    }

    pub(crate) fn has_prompt(&self) -> bool {
        self.prompts.iter().any(|prompt| prompt.loud)
    }

    pub(super) fn has_free_notice(&self) -> bool {
        self.notices.iter().any(Pending::is_free)
    }

    /// The backend has gone, so its wakes are the host's to fire.
    pub(crate) fn take_back_wakes(&mut self) {
        self.wakes.iter_mut().for_each(|wake| wake.with_backend = false);
    }

    pub(super) fn withdraw_query_prompt(&mut self) {
        self.prompts.retain(|prompt| !prompt.of_query);
    }

    pub(super) fn add_notice(&mut self, job: Job, loud: bool) {
        self.notices.push_back(Pending { job, loud });
    }

    pub(crate) fn jobs(&self) -> impl ExactSizeIterator<Item = &Job> {
        self.notices.iter().map(|notice| &notice.job)
    }

    pub(super) fn take_jobs(&mut self) -> Vec<Job> {
        self.notices.drain(..).map(|notice| notice.job).collect()
    }

    /// The next notices to deliver, which no other delivery gets until the receipt is dropped.
    pub(super) fn reserve_notices(&mut self, session: &Session) -> Receipt {
        let free = self.notices.iter().filter(|notice| notice.is_free()).take(BATCH);
        let watches: Vec<_> = free.map(|notice| Watch::new(session, &notice.job, true)).collect();
        if watches.len() == BATCH {
            self.notices.iter_mut().for_each(|notice| notice.loud = true);
        }
        Receipt::new(session, watches)
    }

    /// The caller holds each job, so none is dropped under the lock.
    pub(super) fn remove_notices(&mut self, heard: &[JobId]) {
        self.notices.retain(|notice| !heard.contains(notice.job.id()));
    }
}

/// Holds a job's notice back. It takes the session's lock when dropped.
#[derive(Debug)]
pub(crate) struct Watch {
    session: Session,
    pub(crate) job: Job,
    /// Whether the holder carries the job's ending.
    pub(crate) carried: bool,
}

impl Watch {
    pub(crate) fn new(session: &Session, job: &Job, carried: bool) -> Self {
        job.watchers().fetch_add(1, Ordering::SeqCst);
        Self { session: session.clone(), job: job.clone(), carried }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.session.state().update(|_| self.job.watchers().fetch_sub(1, Ordering::SeqCst));
    }
}

/// The endings that a result or a batch of notices carries, not yet marked as heard.
///
/// Acknowledge it once the agent has them. Dropped, it lets them be delivered again.
#[derive(Debug)]
#[must_use = "without `acknowledge`, these endings are announced again"]
pub struct Receipt {
    session: Session,
    watches: Vec<Watch>,
}

impl Receipt {
    pub(crate) fn new(session: &Session, watches: Vec<Watch>) -> Self {
        Self { session: session.clone(), watches }
    }

    /// Marks the endings as heard, for good. It finishes although this future is dropped.
    pub async fn acknowledge(self) -> Result<(), Error> {
        if self.watches.is_empty() {
            return Ok(());
        }
        // It closes after the scope of outside calls, whose last replies are acknowledged too.
        let scope = self.session.jobs_scope().clone();
        let acknowledged = scope.uninterruptible(async move {
            let (session, heard) = (&self.session, self.unheard());
            if !heard.is_empty() {
                let writes: Vec<_> = heard.iter().cloned().map(Write::Acknowledge).collect();
                session.host().commit_surely(&writes).await?;
                session.state().update(|state| {
                    state.inbox.remove_notices(&heard);
                    state.confirm();
                });
            }
            drop(self);
            Ok(())
        });
        Ok(acknowledged.await?)
    }

    /// Those of its jobs that nothing has acknowledged yet.
    pub(super) fn unheard(&self) -> Vec<JobId> {
        self.session.state().read(|state| {
            let ids = self.watches.iter().map(|watch| watch.job.id());
            ids.filter(|id| state.inbox.jobs().any(|job| job.id() == *id)).cloned().collect()
        })
    }

    pub(super) fn notices(&self) -> Vec<Notice> {
        self.watches.iter().map(|watch| watch.job.notice()).collect()
    }
}
