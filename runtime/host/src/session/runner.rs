//! What a job is launched with, and how it is found again.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use scopetree::Scope;

use super::Session;
use crate::base::JobId;
use crate::driver::Observer;
use crate::job::{Ending, Output, Work};
use crate::store::JobRecord;

/// What a job is launched or recovered with.
#[derive(Debug, Clone)]
pub struct JobContext {
    id: JobId,
    scope: Scope,
    session: Session,
}

impl JobContext {
    pub(super) fn new(session: &Session, observer: &Observer) -> Self {
        let id = observer.job().id().clone();
        Self { id, scope: observer.scope().clone(), session: session.clone() }
    }

    /// The job's id, which is already stored.
    pub fn id(&self) -> &JobId {
        &self.id
    }

    /// The scope that owns the job's resources.
    ///
    /// It also closes when the host lets go of a detached job, which must then keep running.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// The session that the job belongs to.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Creates the job's private directory, or finds it again. Retention deletes it.
    ///
    /// It does so on the calling thread, which can block. In async code, prefer
    /// [`dir_async`](Self::dir_async).
    pub fn dir(&self) -> std::io::Result<PathBuf> {
        self.session.env().files.create(&self.id)
    }

    /// Like [`dir`](Self::dir), on a blocking thread. It finishes even if this future is dropped.
    /// The job's scope waits for it, and refuses it once it is closing.
    pub async fn dir_async(&self) -> std::io::Result<PathBuf> {
        let (context, blocking) = (self.clone(), self.session.env().blocking);
        let created = self
            .scope
            .uninterruptible(async move { Ok(blocking.run(move || context.dir()).await) });
        created.await.map_err(std::io::Error::other)?.ok_or(std::io::ErrorKind::Interrupted)?
    }
}

/// Finds one kind of job again from its stored record: after a restart, or once the session no
/// longer keeps the job in memory.
///
/// A plugin registers it with [`Activation::runner`](crate::Activation::runner), and a job names it
/// with [`JobSpec::runner`](crate::JobSpec::runner).
///
/// ```
/// use scopetree_host::store::JobRecord;
/// use scopetree_host::{Activation, Ending, JobContext, Recovered, Runner, async_trait};
///
/// /// For jobs that write their result into their directory.
/// struct Exports;
///
/// #[async_trait]
/// impl Runner for Exports {
///     async fn recover(&self, _: &JobRecord, job: JobContext) -> anyhow::Result<Recovered> {
///         // With no result, the job is `lost`.
///         let result = std::fs::read_to_string(job.dir_async().await?.join("result"))?;
///         Ok(Recovered::Ended(Ending::completed(result)))
///     }
/// }
///
/// // Its jobs start with `JobSpec::new(label).runner("export").recoverable(state)`.
/// async fn activate(plugin: Activation) -> anyhow::Result<()> {
///     Ok(plugin.runner("export", Exports)?)
/// }
/// ```
#[async_trait]
pub trait Runner: Send + Sync + 'static {
    /// Opens the output of a job that has ended, or that runs under another host.
    ///
    /// `dir` is the job's directory. With `None` or an error, the stored tail is used.
    async fn output(
        &self,
        _record: &JobRecord,
        _dir: &Path,
    ) -> anyhow::Result<Option<Arc<dyn Output>>> {
        Ok(None)
    }

    /// Finds a detached or [recoverable](crate::JobSpec::recoverable) job whose host has gone.
    ///
    /// The host may have died before launching it. An error makes the job `lost`.
    async fn recover(&self, _record: &JobRecord, _job: JobContext) -> anyhow::Result<Recovered> {
        Ok(Recovered::Ended(Ending::host_died()))
    }

    /// Kills what is left of a job whose host has gone and that is neither detached nor
    /// recoverable, and says how the job ended.
    ///
    /// `dir` is the job's directory, which may not exist. With `None` or an error, the job is
    /// `lost`. This can be called more than once for a job. `scope` closes when it returns.
    async fn clean_up(
        &self,
        _record: &JobRecord,
        _dir: &Path,
        _scope: &Scope,
    ) -> anyhow::Result<Option<Ending>> {
        Ok(None)
    }

    /// Finds what a job that ended under an earlier host has left running, such as a daemon, so
    /// that it can be counted and stopped.
    ///
    /// Only the work's `progress`, `processes` and `stop` are used. `scope` closes when the job
    /// leaves memory, which must stop nothing.
    async fn leftovers(
        &self,
        _record: &JobRecord,
        _dir: &Path,
        _scope: &Scope,
    ) -> anyhow::Result<Option<Arc<dyn Work>>> {
        Ok(None)
    }
}

/// What [`Runner::recover`] found.
#[non_exhaustive]
pub enum Recovered {
    /// The job still runs, and is observed again.
    Running(Arc<dyn Work>),
    /// It has ended. Without a text, the notice quotes the tail of [`Runner::output`].
    Ended(Ending),
}

impl std::fmt::Debug for Recovered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Running(_) => f.write_str("Running"),
            Self::Ended(ending) => f.debug_tuple("Ended").field(ending).finish(),
        }
    }
}
