//! The jobs that a subagent leaves in its own session when it ends.

use std::collections::HashMap;

use crate::base::{Error, JobId, SessionId, millis};
use crate::data::JobState;
use crate::env::Env;
use crate::job::Ending;
use crate::store::{JobFilter, JobQuery, JobRecord, Write};

/// The writes that end what a dead host left running under `ended`. `known` has what the runners
/// found of those jobs.
///
/// After a crash a subagent can end without opening its session, and then nothing ever will.
pub(super) async fn orphans_of(
    env: &Env,
    ended: &JobRecord,
    known: &HashMap<JobId, Ending>,
) -> Vec<Write> {
    let conclude = |mut job: JobRecord| {
        let ending = known.get(&job.status.job).cloned().unwrap_or_else(Ending::host_died);
        let status = &mut job.status;
        status.state = if job.stopping { JobState::Stopped } else { ending.state };
        (status.reason, status.survivors) = (ending.reason, ending.survivors);
        (status.exit_code, status.signal) = (ending.exit_code, ending.signal);
        status.leader_exited = status.exit_code.or(status.signal).is_some();
        status.live_processes = 0;
        let age_ms = env.clock.now_ms().saturating_sub(job.started_ms);
        status.duration_ms = ending.duration.map_or(age_ms, millis);
        job.file_bytes = env.files.size(&status.job);
        Write::PutJob(Box::new(job))
    };
    left_under(env, ended).await.into_iter().map(conclude).collect()
}

/// What a dead host left running under a subagent, at any depth. Detached and remote jobs may
/// rightly be alive, so they are left out.
pub(crate) async fn left_under(env: &Env, subagent: &JobRecord) -> Vec<JobRecord> {
    let (mut left, mut sessions) = (Vec::new(), Vec::new());
    if subagent.recoveries > 0 {
        sessions.extend(subagent.subagent_session());
    }
    while let Some(id) = sessions.pop() {
        let jobs = left_running(env, &id).await.unwrap_or_else(|error| {
            tracing::warn!(session = %id, "its jobs stay listed as running: {error}");
            Vec::new()
        });
        for job in jobs {
            match job.subagent_session() {
                Some(session) => sessions.push(session),
                None if job.recoverable => continue,
                None => {}
            }
            left.push(job);
        }
    }
    left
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
