//! Floor 5: a job, and the traits through which the host drives outside work.

mod control;
mod future;
mod output;
mod spec;
mod verdict;
mod work;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use scopetree::Scope;
use tokio::time::Instant;

pub use self::control::Control;
pub(crate) use self::future::FutureWork;
use self::output::TextOutput;
pub use self::output::{Chunk, Output};
pub use self::spec::JobSpec;
pub(crate) use self::verdict::{Stop, Verdict};
pub use self::work::{Ending, ProcessInfo, Progress, Work};
use crate::base::{Error, JobId, Monitor, SessionId, millis};
use crate::data::{JobKind, JobState, JobStatus, Notice, StopOutcome, StopReport};
use crate::store::JobRecord;

/// A handle to a job. Dropping it does nothing to the job.
#[derive(Clone)]
pub struct Job(Arc<Inner>);

struct Inner {
    id: JobId,
    /// When this host began to observe it, and how old it was then.
    observed: (Instant, u64),
    state: Monitor<Changing>,
    read_cursor: AtomicU64,
    /// Calls and deliveries that may yet carry the ending. While there is one, no notice is sent.
    watchers: AtomicUsize,
}

/// The part of a job that changes.
struct Changing {
    /// Shows an ending only once that is stored.
    record: JobRecord,
    verdict: Verdict,
    /// Dropped once nothing of the job is alive.
    work: Option<Arc<dyn Work>>,
    output: Option<Arc<dyn Output>>,
    observed: bool,
    /// The job's scope, once it has work.
    scope: Option<Scope>,
    /// How long a stop may take after its grace.
    stop_deadline: Duration,
}

impl Job {
    /// A job that an observer is about to take on.
    pub(crate) fn observed(record: JobRecord, now_ms: u64) -> Self {
        Self::new(record, now_ms, Verdict::Open, None)
    }

    /// A job that is only known from its record.
    pub(crate) fn stored(record: JobRecord, now_ms: u64, output: Option<Arc<dyn Output>>) -> Self {
        Self::new(record, now_ms, Verdict::Natural, output)
    }

    fn new(
        record: JobRecord,
        now_ms: u64,
        verdict: Verdict,
        output: Option<Arc<dyn Output>>,
    ) -> Self {
        let observed = matches!(verdict, Verdict::Open);
        Self(Arc::new(Inner {
            id: record.status.job.clone(),
            observed: (Instant::now(), now_ms.saturating_sub(record.started_ms)),
            state: Monitor::new(Changing {
                record,
                verdict,
                work: None,
                output,
                observed,
                scope: None,
                stop_deadline: Duration::ZERO,
            }),
            read_cursor: AtomicU64::new(0),
            watchers: AtomicUsize::new(0),
        }))
    }

    /// The job's id.
    pub fn id(&self) -> &JobId {
        &self.0.id
    }

    /// The session that started it.
    pub fn session(&self) -> SessionId {
        self.0.state.read(|state| state.record.session.clone())
    }

    /// Its state, more cheaply than [`status`](Self::status).
    pub fn state(&self) -> JobState {
        self.0.state.read(|state| state.record.status.state)
    }

    /// Its status now. Looking acknowledges nothing; see [`ToolCall::report`](crate::ToolCall::report).
    pub fn status(&self) -> JobStatus {
        let (mut status, work) = self.0.state.read(|s| (s.record.status.clone(), s.work.clone()));
        let progress = work.map(|work| work.progress()).unwrap_or_default();
        status.live_processes = progress.live_processes;
        if !status.state.has_ended() {
            status.duration_ms = self.age_ms();
            (status.exit_code, status.signal) = (progress.exit_code, progress.signal);
            status.leader_exited = status.exit_code.or(status.signal).is_some();
            status.containment = progress.containment;
        }
        status
    }

    /// Its live processes on this machine.
    pub(crate) fn processes(&self) -> Vec<ProcessInfo> {
        let work = self.0.state.read(|state| state.work.clone());
        work.map(|work| work.processes()).unwrap_or_default()
    }

    /// Its answer or the tail of its output, once it has ended.
    pub fn text(&self) -> Option<String> {
        self.0.state.read(|s| s.record.status.state.has_ended().then(|| s.record.text.clone()))
    }

    /// Its output. A job that keeps none has its [`text`](Self::text), so ask again after the end.
    pub fn output(&self) -> Arc<dyn Output> {
        let output = self.0.state.read(|state| state.output.clone());
        output.unwrap_or_else(|| Arc::new(TextOutput::new(self.text().unwrap_or_default())))
    }

    /// How far its session has read the output. It restarts at 0 when the job leaves memory.
    pub fn read_cursor(&self) -> u64 {
        self.0.read_cursor.load(Ordering::Relaxed)
    }

    /// Moves [`read_cursor`](Self::read_cursor) forward.
    pub fn mark_read(&self, cursor: u64) {
        self.0.read_cursor.fetch_max(cursor, Ordering::Relaxed);
    }

    /// Waits until its end is stored. Cancel safe.
    ///
    /// The status is still `running` only if this host does not observe the job any more, as with
    /// a detached job whose session has closed.
    pub async fn ended(&self) -> JobStatus {
        self.0.state.until(|state| !state.observed).await;
        self.status()
    }

    /// Stops the job, by force after `grace`, and waits until its end is stored.
    ///
    /// A job that has ended keeps its state, and what it left behind is stopped. The stop of a
    /// running job goes on if this future is dropped. A later stop can shorten its grace.
    pub async fn stop(&self, grace: Duration) -> StopReport {
        let asked = self.request_stop(Stop::new(grace, None));
        self.0.state.until(|state| !state.observed).await;
        let (work, scope, limit) = self.0.state.read(|state| {
            (state.work.clone(), state.scope.clone(), grace.saturating_add(state.stop_deadline))
        });
        let survivors = match work {
            _ if asked => self.status().survivors,
            Some(work) => tokio::time::timeout(limit, work.stop(grace))
                .await
                .unwrap_or_else(|_| vec![format!("{} (no end in {limit:?})", self.id())]),
            _ if self.state().has_ended() && scope.is_some_and(|scope| !scope.is_closed()) => {
                self.status().survivors
            }
            _ if self.state().has_ended() => Vec::new(),
            _ => vec![format!("{}, which this host does not observe", self.id())],
        };
        let status = self.status();
        let outcome = if !survivors.is_empty() {
            StopOutcome::Incomplete
        } else if asked {
            StopOutcome::Stopped
        } else {
            StopOutcome::AlreadyEnded
        };
        StopReport { status, outcome, survivors }
    }

    /// Sends it input, and then the end of input if `eof` is set.
    pub async fn write(&self, text: &str, eof: bool) -> anyhow::Result<()> {
        match self.0.state.read(|state| state.work.clone().filter(|_| state.observed)) {
            Some(work) => work.write(text, eof).await,
            None => Err(Error::invalid(format!("job {} is not running here", self.id())).into()),
        }
    }

    pub(crate) fn record(&self) -> JobRecord {
        self.0.state.read(|state| state.record.clone())
    }

    pub(crate) fn notice(&self) -> Notice {
        self.0
            .state
            .read(|s| Notice::new(&s.record.session, s.record.status.clone(), &s.record.text))
    }

    pub(crate) fn label(&self) -> String {
        self.0.state.read(|state| state.record.status.label.clone())
    }

    pub(crate) fn is_task(&self) -> bool {
        self.0.state.read(|state| state.record.status.kind == JobKind::Task)
    }

    /// Whether anything of it was alive when it ended.
    pub(crate) fn left_something(&self) -> bool {
        self.0.state.read(|state| {
            state.record.status.live_processes > 0 || !state.record.status.survivors.is_empty()
        })
    }

    pub(crate) fn is_detached(&self) -> bool {
        self.0.state.read(|state| state.record.status.detached)
    }

    /// Holds its notice back until [`unwatch`](Self::unwatch).
    pub(crate) fn watch(&self) {
        self.0.watchers.fetch_add(1, Ordering::SeqCst);
    }

    pub(crate) fn unwatch(&self) {
        self.0.watchers.fetch_sub(1, Ordering::SeqCst);
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.0.watchers.load(Ordering::SeqCst) > 0
    }

    pub(crate) fn age_ms(&self) -> u64 {
        let (since, age_then) = self.0.observed;
        age_then.saturating_add(millis(since.elapsed()))
    }
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Job").field("id", self.id()).field("state", &self.state()).finish()
    }
}
