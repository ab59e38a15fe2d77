//! A session's jobs, from their admission until they leave memory.

use std::collections::VecDeque;

use super::State;
use crate::base::{Error, ErrorCode, JobId, Limits};
use crate::data::{Event, JobKind, Task};
use crate::job::Job;
use crate::store::JobRecord;

#[derive(Default)]
pub(super) struct Jobs {
    pub(super) live: Vec<Job>,
    /// Ended, but perhaps with something left behind.
    lingering: Vec<Job>,
    pub(super) recent: VecDeque<Job>,
    /// Stored as running, and perhaps alive, but observed by nothing here.
    pub(super) unfollowed: Vec<JobRecord>,
}

pub(super) fn not_followed(record: &JobRecord) -> String {
    let (job, runner) = (&record.status.job, record.runner.as_deref().unwrap_or_default());
    format!(
        "job {job} may still be running, and is not followed: nothing here runs {runner:?} jobs"
    )
}

impl State {
    /// Counts a new job as live, before it is stored or launched.
    pub(crate) fn admit_job(&mut self, job: &Job) -> Result<(), Error> {
        self.refuse_if_closing()?;
        if self.is_halting() {
            return Err(Error::new(ErrorCode::Closed, "the query is ending, so no job can start"));
        }
        let Limits { running_jobs, unread_notices, .. } = self.setup.limits;
        if self.jobs.live.len() + self.leftovers().count() >= running_jobs {
            return Err(Error::limit("running jobs", running_jobs, "stop one or wait for one"));
        }
        if self.unread_notices() >= unread_notices {
            return Err(Error::limit("unread notices", unread_notices, "read some first"));
        }
        self.jobs.live.push(job.clone());
        self.tasks_changed();
        Ok(())
    }

    /// Notes a job that an earlier host or a subagent has left running.
    pub(crate) fn job_found(&mut self, record: JobRecord) {
        self.jobs.unfollowed.push(record);
    }

    pub(crate) fn unfollowed(&self) -> Vec<JobRecord> {
        self.jobs.unfollowed.clone()
    }

    pub(crate) fn warn_of_unfollowed(&mut self, record: &JobRecord) {
        self.warn(not_followed(record));
    }

    /// Counts a job that was found as live, whatever the limits. Says whether it was still waiting
    /// for that.
    pub(crate) fn follow_job(&mut self, job: &Job) -> Result<bool, Error> {
        self.refuse_if_closing()?;
        let found = self.jobs.unfollowed.iter().position(|record| record.status.job == *job.id());
        let Some(index) = found else { return Ok(false) };
        self.jobs.unfollowed.remove(index);
        self.jobs.live.push(job.clone());
        self.tasks_changed();
        Ok(true)
    }

    pub(crate) fn make_service(&mut self, job: &Job) {
        job.make_service();
        self.tasks_changed();
    }

    /// Shows a stored ending, and moves the job from the live set to the inbox, in one step
    /// (invariants 6 and 7). Returns a job to be dropped outside the lock.
    pub(crate) fn job_ended(
        &mut self,
        job: &Job,
        record: JobRecord,
        starts_turn: bool,
    ) -> Option<Job> {
        self.log.push(Event::JobEnded(record.status.clone().into()));
        job.publish(record);
        self.jobs.live.retain(|live| live.id() != job.id());
        self.jobs.lingering.push(job.clone());
        self.remove_subagent(job);
        // A query that this task holds can only settle through another turn.
        let awaited =
            job.is_task() && self.query.as_ref().is_some_and(|query| !query.is_stopping());
        self.inbox.add_notice(job.clone(), starts_turn || awaited);
        self.tasks_changed();
        self.remember(job.clone())
    }

    /// Nothing observes the job any more.
    pub(crate) fn job_gone(&mut self, job: &Job) {
        self.remove_subagent(job);
        self.jobs.lingering.retain(|other| other.id() != job.id());
        if let Some(index) = self.jobs.live.iter().position(|live| live.id() == job.id()) {
            self.jobs.live.remove(index);
            if self.closing && job.outlives_session() && !job.state().has_ended() {
                self.jobs.unfollowed.push(job.record());
            }
            self.tasks_changed();
        }
    }

    /// Keeps a finished job in memory. Returns the one that this pushes out, to be dropped outside
    /// the lock.
    pub(crate) fn remember(&mut self, job: Job) -> Option<Job> {
        let recent = &mut self.jobs.recent;
        recent.push_back(job);
        (recent.len() > self.setup.limits.recent_jobs).then(|| recent.pop_front()).flatten()
    }

    pub(crate) fn job(&self, id: &JobId) -> Option<Job> {
        let Jobs { live, lingering, recent, .. } = &self.jobs;
        let mut known = live.iter().chain(lingering).chain(recent).chain(self.inbox.jobs());
        known.find(|job| job.id() == id).cloned()
    }

    /// The jobs that run, or may have left something behind.
    pub(crate) fn live_jobs(&self) -> Vec<Job> {
        self.jobs.live.iter().chain(&self.jobs.lingering).cloned().collect()
    }

    pub(crate) fn has_running_jobs(&self) -> bool {
        !self.jobs.live.is_empty()
    }

    /// The work that holds a query.
    pub(super) fn tasks(&self) -> Vec<Task> {
        let own = self.own_tasks().map(|job| Task::new(job.id().clone(), job.label()));
        own.chain(self.turn.backend_tasks.clone()).collect()
    }

    pub(super) fn task_ids(&self) -> Vec<JobId> {
        let of_backend = self.turn.backend_tasks.iter().map(|task| &task.id);
        self.own_tasks().map(Job::id).chain(of_backend).cloned().collect()
    }

    pub(super) fn unfollowed_tasks(&self) -> impl Iterator<Item = &JobId> {
        let statuses = self.jobs.unfollowed.iter().map(|record| &record.status);
        statuses.filter(|status| status.kind == JobKind::Task).map(|status| &status.job)
    }

    fn own_tasks(&self) -> impl Iterator<Item = &Job> {
        self.jobs.live.iter().filter(|job| job.is_task())
    }

    /// The jobs that have ended and still have processes.
    pub(super) fn leftovers(&self) -> impl Iterator<Item = &Job> {
        self.jobs.lingering.iter().filter(|job| job.left_something())
    }
}
