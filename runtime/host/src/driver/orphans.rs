//! The jobs that a subagent leaves in its own session when it ends.

use crate::base::{Error, SessionId};
use crate::data::JobState;
use crate::env::Env;
use crate::job::HOST_DIED;
use crate::store::{JobFilter, JobQuery, JobRecord, Write};

/// The endings of what a dead host left running under `ended`, at any depth.
///
/// After a crash a subagent can end without opening its session, and then nothing ever will.
/// Detached and remote jobs may still be alive, so they stay as they are.
pub(super) async fn orphans_of(env: &Env, ended: &JobRecord) -> Vec<Write> {
    let (mut writes, mut sessions) = (Vec::new(), Vec::new());
    if ended.recoveries > 0 {
        sessions.extend(ended.subagent_session());
    }
    while let Some(id) = sessions.pop() {
        let jobs = left_running(env, &id).await.unwrap_or_else(|error| {
            tracing::warn!(session = %id, "its jobs stay listed as running: {error}");
            Vec::new()
        });
        for mut job in jobs {
            match job.subagent_session() {
                Some(session) => sessions.push(session),
                None if job.recoverable => continue,
                None => {}
            }
            job.status.state = if job.stopping { JobState::Stopped } else { JobState::Lost };
            job.status.reason = Some(HOST_DIED.to_owned());
            job.status.live_processes = 0;
            job.status.duration_ms = env.clock.now_ms().saturating_sub(job.started_ms);
            job.file_bytes = env.files.size(&job.status.job);
            writes.push(Write::PutJob(Box::new(job)));
        }
    }
    writes
}

/// The session's running jobs, unless a host has it open.
async fn left_running(env: &Env, id: &SessionId) -> Result<Vec<JobRecord>, Error> {
    let session = env.retry_briefly(|| env.store.session(id)).await?;
    if session.is_none_or(|session| session.owner.is_some()) {
        return Ok(Vec::new());
    }
    let query = JobQuery::new(JobFilter::Running).session(id);
    env.retry_briefly(|| env.store.jobs(&query)).await
}
