//! The logs of jobs that died with their host. A log is measured when its job's end is stored,
//! which for these may be never, so retention would not count them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::base::JobId;
use crate::env::Env;
use crate::store::{JobFilter, JobQuery, JobRecord, Write};

/// Stores the size of each such log, and returns the jobs that have one.
pub(super) async fn measure(env: &Arc<Env>) -> anyhow::Result<HashSet<JobId>> {
    let (mut jobs, mut writes, mut is_closed) = (HashSet::new(), Vec::new(), HashMap::new());
    // Any other job can only end, and a stored ending stands, so no claim is needed to write it.
    let mut running = env.store.jobs(&JobQuery::new(JobFilter::Running)).await?;
    running.retain(|job| !job.recoverable);
    if running.is_empty() {
        return Ok(jobs);
    }
    let host = env.clone();
    let with_size = move |job: JobRecord| (host.files.size_of_logs(&job.status.job), job);
    let sizes = env.blocking.run(|| running.into_iter().map(with_size).collect::<Vec<_>>()).await;
    for (file_bytes, job) in sizes.into_iter().flatten().filter(|(bytes, _)| *bytes > 0) {
        if !is_closed.contains_key(&job.session) {
            let session = env.store.session(&job.session).await?;
            is_closed.insert(job.session.clone(), session.is_some_and(|s| s.owner.is_none()));
        }
        if is_closed[&job.session] {
            jobs.insert(job.status.job.clone());
            if file_bytes != job.file_bytes {
                writes.push(Write::PutJob(JobRecord { file_bytes, ..job }.into()));
            }
        }
    }
    if !writes.is_empty() {
        env.store.commit(&writes).await?;
    }
    Ok(jobs)
}
