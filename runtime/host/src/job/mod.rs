//! Floor 5: a job, and the traits through which the host drives outside work.

mod control;
mod future;
mod guarded;
mod leftovers;
mod output;
mod spec;
mod verdict;
mod work;

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use scopetree::Scope;
use tokio::time::Instant;

pub use self::control::Control;
pub(crate) use self::future::{Correspondent, FutureWork};
pub(crate) use self::guarded::GuardedWork;
pub(crate) use self::leftovers::Leftovers;
use self::output::TextOutput;
pub use self::output::{Chunk, Output};
pub use self::spec::JobSpec;
pub(crate) use self::verdict::{Stop, Verdict};
pub use self::work::{Ending, ProcessInfo, Progress, Work};
use crate::base::{
    Blocking, Error, JobId, Monitor, SessionId, Suspension, deadline_in, dispose, millis, within,
};
use crate::data::{JobKind, JobState, JobStatus, Notice, StopOutcome, StopReport};
use crate::env::{Env, Lane};
use crate::store::JobRecord;

/// A handle to background work that a session has started, such as a process, a subagent or a
/// future. Dropping the handle does not affect the job.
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
    /// What the hooks have made of its notice's text.
    notice_text: OnceLock<String>,
    /// Orders the writes of its record.
    lane: Lane,
    /// How long a stop may take after its grace.
    stop_deadline: Duration,
    blocking: Blocking,
    suspension: Suspension,
}

/// The part of a job that changes.
struct Changing {
    /// Shows an ending only once that is stored.
    record: JobRecord,
    verdict: Verdict,
    /// Dropped once nothing of the job is alive.
    work: Option<Arc<GuardedWork>>,
    output: Option<Arc<dyn Output>>,
    observed: bool,
    /// The job's scope, once it has work.
    scope: Option<Scope>,
    /// It is over, but the store has not taken its ending within the store deadline.
    store_error: Option<Error>,
}

impl Drop for Changing {
    fn drop(&mut self) {
        if let Some(output) = self.output.take() {
            dispose(format_args!("the output of job {}", self.record.status.job), output);
        }
    }
}

impl Job {
    /// A job that an observer is about to take on.
    pub(crate) fn observed(record: JobRecord, env: &Env) -> Self {
        Self::new(record, env, Verdict::Open, None)
    }

    /// A job that is only known from its record.
    pub(crate) fn stored(record: JobRecord, env: &Env, output: Option<Arc<dyn Output>>) -> Self {
        Self::new(record, env, Verdict::Natural, output)
    }

    fn new(
        record: JobRecord,
        env: &Env,
        verdict: Verdict,
        output: Option<Arc<dyn Output>>,
    ) -> Self {
        let observed = matches!(verdict, Verdict::Open);
        Self(Arc::new(Inner {
            id: record.status.job.clone(),
            observed: (Instant::now(), env.clock.now_ms().saturating_sub(record.started_ms)),
            state: Monitor::new(Changing {
                record,
                verdict,
                work: None,
                output,
                observed,
                scope: None,
                store_error: None,
            }),
            read_cursor: AtomicU64::new(0),
            watchers: AtomicUsize::new(0),
            notice_text: OnceLock::new(),
            lane: Lane::default(),
            stop_deadline: env.deadlines.stop,
            blocking: env.blocking,
            suspension: env.suspension.clone(),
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

    /// The job's current status. This does not count as delivering its result; for that, see
    /// [`ToolCall::report`](crate::ToolCall::report).
    ///
    /// It counts live processes on the calling thread, which can block. In async code, prefer
    /// [`status_async`](Self::status_async).
    pub fn status(&self) -> JobStatus {
        let work = self.0.state.read(|state| state.work.clone());
        self.status_with(work.map(|work| work.progress()).unwrap_or_default())
    }

    /// Like [`status`](Self::status), but counts the live processes on a blocking thread.
    pub async fn status_async(&self) -> JobStatus {
        let work = self.0.state.read(|state| state.work.clone());
        let work = work.filter(|work| !work.is_future() && work.may_have_leftovers());
        let Some(work) = work else { return self.status_with(Progress::default()) };
        let progress = within(self.0.stop_deadline, self.0.blocking.run(move || work.progress()));
        self.status_with(progress.await.flatten().unwrap_or_default())
    }

    fn status_with(&self, progress: Progress) -> JobStatus {
        let mut status = self.0.state.read(|state| state.record.status.clone());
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
        self.0.state.sleep_until(|state| !state.observed).await;
        self.status_async().await
    }

    /// Waits until its end is stored, or until the store has failed to take it in time.
    pub(crate) async fn end_stored(&self) -> Result<(), Error> {
        let outcome = |state: &Changing| match &state.store_error {
            _ if !state.observed => Some(Ok(())),
            error => error.clone().map(Err),
        };
        self.0.state.find(outcome).await
    }

    /// Stops the job, by force after `grace`, and waits until its end is stored.
    ///
    /// A job that has ended keeps its state, and what it left behind is stopped. The stop of a
    /// running job goes on if this future is dropped. A later stop can shorten its grace. If the
    /// store fails, the stop is [incomplete](StopOutcome::Incomplete) at the store deadline.
    pub async fn stop(&self, grace: Duration) -> StopReport {
        let asked = self.request_stop(Stop::new(grace, None));
        let survivors = match self.end_stored().await {
            Err(error) => vec![format!("{}, whose ending is not stored: {error}", self.id())],
            Ok(()) if asked && self.state().has_ended() => self.record().status.survivors,
            Ok(()) => self.stop_leftovers(grace).await,
        };
        let status = self.status_async().await;
        let outcome = if !survivors.is_empty() {
            StopOutcome::Incomplete
        } else if asked {
            StopOutcome::Stopped
        } else {
            StopOutcome::AlreadyEnded
        };
        StopReport { status, outcome, survivors }
    }

    /// Stops what a job that nothing observes has left behind, and names what survives.
    async fn stop_leftovers(&self, grace: Duration) -> Vec<String> {
        let (work, scope) = self.0.state.read(|state| (state.work.clone(), state.scope.clone()));
        if let Some(work) = work {
            work.stop_within(grace, self.0.stop_deadline).await
        } else if !self.state().has_ended() {
            vec![format!("{}, which this host does not observe", self.id())]
        } else if scope.is_some_and(|scope| !scope.is_closed()) {
            self.record().status.survivors
        } else {
            Vec::new()
        }
    }

    /// Sends it input, and then the end of input if `eof` is set.
    pub async fn write(&self, text: &str, eof: bool) -> anyhow::Result<()> {
        match self.0.state.read(|state| state.work.clone().filter(|_| state.observed)) {
            Some(work) => work.write(text, eof).await,
            None if self.is_subagent() && self.state().has_ended() => {
                let advice = "start a subagent with it as `resume` to ask a follow-up";
                Err(Error::invalid(format!("subagent {} has ended; {advice}", self.id())).into())
            }
            None => Err(Error::invalid(format!("job {} is not running here", self.id())).into()),
        }
    }

    /// The job's current record. Unlike [`status`](Self::status), this does not inspect its
    /// processes.
    pub fn record(&self) -> JobRecord {
        self.0.state.read(|state| state.record.clone())
    }

    pub(crate) fn notice(&self) -> Notice {
        self.0.state.read(|Changing { record, .. }| {
            let (text, mut status) = (self.0.notice_text.get(), record.status.clone());
            status.reason.take_if(|_| text.is_some());
            Notice::new(&record.session, status, text.unwrap_or(&record.text))
        })
    }

    /// What the hooks see of its notice. The reason may be outside text too, so it moves here.
    pub(crate) fn text_for_hooks(&self) -> String {
        let Notice { status, text, .. } = self.notice();
        match status.reason {
            Some(reason) if text.is_empty() => reason,
            Some(reason) => format!("{reason}\n\n{text}"),
            None => text,
        }
    }

    pub(crate) fn set_notice_text(&self, text: String) {
        let _ = self.0.notice_text.set(text);
    }

    pub(crate) fn has_notice_text(&self) -> bool {
        self.0.notice_text.get().is_some()
    }

    /// The [label](crate::JobSpec::new) that it was started with, such as its command.
    pub fn label(&self) -> String {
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

    /// Whether it is a subagent, to which [`write`](Self::write) sends a message.
    pub fn is_subagent(&self) -> bool {
        self.0.state.read(|state| state.record.subagent_session().is_some())
    }

    pub(crate) fn is_detached(&self) -> bool {
        self.0.state.read(|state| state.record.status.detached)
    }

    pub(crate) fn is_recoverable(&self) -> bool {
        self.0.state.read(|state| state.record.recoverable)
    }

    /// Whether the close of its session, if that came now, would leave it for another host.
    pub(crate) fn outlives_session(&self) -> bool {
        self.is_detached() || self.0.suspension.has_begun() && self.is_recoverable()
    }

    /// Holds its notice back until [`unwatch`](Self::unwatch).
    pub(crate) fn watch(&self) {
        self.0.state.update(|_| self.0.watchers.fetch_add(1, Ordering::SeqCst));
    }

    pub(crate) fn unwatch(&self) {
        self.0.state.update(|_| self.0.watchers.fetch_sub(1, Ordering::SeqCst));
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.0.watchers.load(Ordering::SeqCst) > 0
    }

    /// Waits until [`is_watched`](Self::is_watched) gives `watched`.
    pub(crate) async fn until_watched_is(&self, watched: bool) {
        self.0.state.until(|_| self.is_watched() == watched).await;
    }

    pub(crate) fn lane(&self) -> &Lane {
        &self.0.lane
    }

    /// When its timeout runs out, which for a recovered job may be in the past.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let limit_ms = self.0.state.read(|state| state.record.timeout_ms)?;
        let (since, age_then) = self.0.observed;
        let overrun = Duration::from_millis(age_then.saturating_sub(limit_ms));
        let left = Duration::from_millis(limit_ms.saturating_sub(age_then));
        deadline_in(left).map(|_| since.checked_sub(overrun).unwrap_or(since) + left)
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
