//! Which jobs are meant: the filters of the list, and ids that are cut short.

use std::collections::HashMap;
use std::path::PathBuf;

use clap::Args;
use scopetree_host::store::{JobFilter, JobQuery, JobRecord};
use scopetree_host::{JobId, SessionId};

use super::inspector::Inspector;
use crate::exit::Failure;
use crate::text::one_line;

/// How many of the jobs that an id could mean are named.
const CANDIDATES_SHOWN: usize = 5;
/// Far more than subagents can nest.
const MAX_ANCESTORS: usize = 64;

#[derive(Debug, Default, PartialEq, Args)]
pub(super) struct Filter {
    /// List only the jobs that have not ended
    #[arg(long)]
    running: bool,
    /// List only the jobs of this session and its subagents. Either end of its id is enough
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// List only the jobs of sessions in this directory, or below it
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

impl Filter {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The stored jobs that match, oldest first.
    pub(super) async fn jobs(&self, inspector: &Inspector) -> Result<Vec<JobRecord>, Failure> {
        let state = if self.running { JobFilter::Running } else { JobFilter::All };
        let mut jobs = inspector.host.store().jobs(&JobQuery::new(state)).await?;
        if self.session.is_none() && self.dir.is_none() {
            return Ok(jobs);
        }
        let mut matches = HashMap::new();
        for job in &jobs {
            if !matches.contains_key(&job.session) {
                matches.insert(job.session.clone(), self.admits(inspector, &job.session).await?);
            }
        }
        jobs.retain(|job| matches[&job.session]);
        Ok(jobs)
    }

    async fn admits(&self, inspector: &Inspector, id: &SessionId) -> Result<bool, Failure> {
        let store = inspector.host.store();
        let Some(mut session) = store.session(id).await? else { return Ok(false) };
        if let Some(dir) = &self.dir {
            // A session outlives its directory.
            let dir = dir.canonicalize().or_else(|_| std::path::absolute(dir));
            if !session.cwd.starts_with(dir.map_err(Failure::usage)?) {
                return Ok(false);
            }
        }
        let Some(wanted) = &self.session else { return Ok(true) };
        for _ in 0..MAX_ANCESTORS {
            if is_short_for(wanted, session.id.as_str()) {
                return Ok(true);
            }
            let Some(parent) = &session.parent else { break };
            let Some(parent) = store.session(parent).await? else { break };
            session = parent;
        }
        Ok(false)
    }
}

/// The one job whose id is `given`, or starts or ends with it.
pub(super) async fn resolve(inspector: &Inspector, given: &str) -> Result<JobId, Failure> {
    let unknown = match inspector.job(given).await {
        Ok(job) => return Ok(job.status.job),
        Err(failure) => failure,
    };
    let mut jobs = inspector.host.store().jobs(&JobQuery::new(JobFilter::All)).await?;
    jobs.retain(|job| is_short_for(given, job.status.job.as_str()));
    if jobs.len() <= 1 {
        return jobs.pop().map(|job| job.status.job).ok_or(unknown);
    }
    let newest = jobs.iter().rev().take(CANDIDATES_SHOWN).map(|job| job.status.job.as_str());
    let (given, newest) = (one_line(given, 64), newest.collect::<Vec<_>>().join(", "));
    Err(Failure::usage(format!("{given} could mean {} jobs, such as {newest}", jobs.len())))
}

/// The `job_` or `ses_` may be left out. Ids start with the time, so their ends differ sooner.
fn is_short_for(given: &str, id: &str) -> bool {
    let (kind, random) = id.split_once('_').unwrap_or(("", id));
    let given = given.trim();
    let given = given.strip_prefix(kind).and_then(|rest| rest.strip_prefix('_')).unwrap_or(given);
    !given.is_empty() && (random.starts_with(given) || random.ends_with(given))
}
