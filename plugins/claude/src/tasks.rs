//! What is remembered of the CLI's background tasks between snapshots.

use std::collections::{HashMap, HashSet};

use scopetree_host::{JobState, JobStatus, Notice, SessionId, Task};
use tokio::time::Instant;

use crate::BackgroundTask;

/// Tasks that have left the list without a notification, before they are forgotten.
const UNANNOUNCED: usize = 1024;

#[derive(Debug, Default)]
pub(crate) struct Tasks {
    /// Those that hold nothing. The Stop hook's list does not mark them.
    ambient: HashSet<String>,
    /// The label and the start of each whose end is yet to be shown.
    started: HashMap<String, (String, Instant)>,
}

impl Tasks {
    pub(crate) fn note_ambient(&mut self, snapshot: &[BackgroundTask<'_>]) {
        let ambient = snapshot.iter().filter(|task| task.ambient);
        self.ambient = ambient.map(|task| task.id.to_owned()).collect();
    }

    /// The tasks of `snapshot` that hold a query.
    pub(crate) fn live(&mut self, snapshot: &[BackgroundTask<'_>]) -> Vec<Task> {
        if self.started.len() > snapshot.len() + UNANNOUNCED {
            self.started.clear();
        }
        let mut live = Vec::new();
        for task in snapshot.iter().filter(|task| !task.ambient && !self.ambient.contains(task.id))
        {
            let start = || (task.description.to_owned(), Instant::now());
            self.started.entry(task.id.to_owned()).or_insert_with(start);
            live.push(Task::new(task.id, task.description));
        }
        live
    }

    /// The notice of a task's end, unless it ran in the foreground, where its call's result tells.
    pub(crate) fn ended(
        &mut self,
        session: &SessionId,
        id: &str,
        status: &str,
        summary: &str,
    ) -> Option<Notice> {
        let (label, start) = self.started.remove(id)?;
        let state = match status {
            "completed" => JobState::Completed,
            "stopped" | "killed" => JobState::Stopped,
            _ => JobState::Failed,
        };
        let mut status = JobStatus::new(id.into(), state, label);
        status.duration_ms = scopetree_host::util::millis(start.elapsed());
        Some(Notice::new(session, status, summary))
    }
}
