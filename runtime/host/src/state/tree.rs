//! What a query's end stops or leaves behind, in the whole tree of subagents (rule 1).

use std::collections::HashSet;
use std::sync::Arc;

use super::State;
use crate::base::{JobId, Monitor};
use crate::data::ToolUse;
use crate::job::Job;

pub(super) struct Subagent {
    job: Job,
    /// Kept past its close, until what it has left running is this session's.
    state: Arc<Monitor<State>>,
}

/// The lists of an outcome, as they were when the query's end was decided.
#[derive(Default)]
pub(super) struct Aftermath {
    pub(super) abandoned: Vec<JobId>,
    pub(super) stopped: Vec<JobId>,
    pub(super) left_running: Vec<JobId>,
    pub(super) unapproved: Vec<ToolUse>,
}

impl Aftermath {
    /// A job that is passing from a subagent to its parent is known to both.
    pub(super) fn drop_repeats(&mut self) {
        for jobs in [&mut self.abandoned, &mut self.left_running] {
            let mut seen = HashSet::new();
            jobs.retain(|job| seen.insert(job.clone()));
        }
    }
}

/// What a query's end does to one session of its tree.
#[derive(Clone, Copy)]
pub(super) struct Fate {
    /// Its tasks held the query, as those under a service do not.
    pub(super) held_query: bool,
    pub(super) tasks_stop: bool,
    pub(super) closes: bool,
}

impl State {
    pub(crate) fn add_subagent(&mut self, job: &Job, state: &Arc<Monitor<State>>) {
        self.subagents.push(Subagent { job: job.clone(), state: state.clone() });
    }

    pub(crate) fn subagent_state(&self, job: &Job) -> Option<Arc<Monitor<State>>> {
        Some(self.subagents.iter().find(|subagent| subagent.job.id() == job.id())?.state.clone())
    }

    pub(super) fn remove_subagent(&mut self, job: &Job) {
        self.subagents.retain(|subagent| subagent.job.id() != job.id());
    }

    /// Adds this session and its subagents to `aftermath`.
    pub(super) fn survey(&self, fate: Fate, aftermath: &mut Aftermath) {
        if fate.held_query {
            aftermath.abandoned.extend(self.task_ids());
            aftermath.abandoned.extend(self.unfollowed_tasks().cloned());
            aftermath.unapproved.extend(self.approvals.pending().map(|it| it.call.clone()));
        }
        aftermath.left_running.extend(self.jobs.unfollowed.iter().map(|it| it.status.job.clone()));
        for job in &self.jobs.live {
            if job.outlives_session() {
                aftermath.left_running.push(job.id().clone());
            } else if fate.closes && !(fate.held_query && job.is_task()) {
                aftermath.stopped.push(job.id().clone());
            }
        }
        if fate.closes {
            aftermath.stopped.extend(self.leftovers().map(|job| job.id().clone()));
        }
        for Subagent { job, state } in &self.subagents {
            let closes = fate.closes || fate.tasks_stop && job.is_task();
            let held_query = fate.held_query && job.is_task();
            let fate = Fate { held_query, tasks_stop: closes, closes };
            state.read(|state| state.survey(fate, aftermath));
        }
    }
}
