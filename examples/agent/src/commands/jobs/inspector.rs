//! A host that only looks at the jobs of others. It reads no config and runs no turn.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use scopetree_host::store::{JobRecord, SessionRecord};
use scopetree_host::{Host, JobId, JobStatus, Location, SessionId};
use scopetree_tools::Shell;

use crate::config::StoreSettings;
use crate::context::Context;
use crate::exit::Failure;
use crate::text::one_line;

pub(super) struct Inspector {
    pub(super) state: PathBuf,
    pub(super) host: Host,
}

impl Inspector {
    pub(super) async fn open(context: &Context) -> Result<Self, Failure> {
        let state = context.state_dir()?;
        let host = match state.join("store.db").try_exists() {
            // An empty host answers the same, and looking creates nothing.
            Ok(false) => Host::builder().parent(&context.scope).build().await?,
            _ => context.open_host(&StoreSettings::keep_all(), Vec::new()).await?,
        };
        Ok(Self { state, host })
    }

    pub(super) async fn job(&self, id: &str) -> Result<JobRecord, Failure> {
        let (state, shown) = (self.state.display(), one_line(id, 64));
        let unknown = || Failure::usage(format!("there is no job {shown} in {state}"));
        self.host.store().job(&id.trim().into()).await?.ok_or_else(unknown)
    }

    pub(super) async fn session(&self, id: &SessionId) -> Result<SessionRecord, Failure> {
        let gone = || Failure::failed(format!("session {id} is no longer stored"));
        self.host.store().session(id).await?.ok_or_else(gone)
    }

    /// The session's location, with the one plugin that can read and stop processes.
    pub(super) async fn location(&self, session: &SessionId) -> Result<Location, Failure> {
        let location = self.host.location_of(session).await?;
        if location.plugins().is_empty() {
            location.activate([Shell::new().into()]).await?;
        }
        Ok(location)
    }

    /// The status of an ended job, with the count of what it has left running.
    pub(super) async fn with_leftovers(&self, job: &JobRecord) -> Option<JobStatus> {
        let location = self.location(&job.session).await.ok()?;
        Some(location.job(job.status.job.as_str()).await.ok()?.status_async().await)
    }

    /// Records what became of those of `jobs` that have no host, and returns the ones that were
    /// found still running.
    pub(super) async fn settle(
        &self,
        jobs: &[JobRecord],
    ) -> Result<HashMap<JobId, JobStatus>, Failure> {
        let unended = jobs.iter().filter(|job| !job.status.state.has_ended());
        let mut running = HashMap::new();
        for id in unended.map(|job| &job.session).collect::<HashSet<_>>() {
            if let Some(session) = self.host.store().session(id).await?
                && session.owner.is_none()
            {
                let found = self.location(id).await?.settle_session(id).await?;
                running.extend(found.into_iter().map(|status| (status.job.clone(), status)));
            }
        }
        Ok(running)
    }
}

/// Whether the job waits for its session to be resumed before anything more is known or done: a
/// subagent or a remote job. Only meaningful while the session has no host.
pub(super) fn needs_resume(job: &JobRecord) -> bool {
    !job.status.state.has_ended() && job.recoverable && !job.status.detached
}

pub(super) fn resume_hint(job: &JobRecord) -> String {
    format!("its host is gone; it is taken up when {} is resumed", job.session)
}
