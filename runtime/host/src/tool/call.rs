use std::mem::take;
use std::sync::Arc;

use parking_lot::Mutex;
use scopetree::Scope;
use serde_json::Value;
use tracing::Span;

use crate::base::{Error, ErrorCode};
use crate::data::{JobStatus, ToolResult, ToolUse, UpdateReason};
use crate::driver::{Receipt, Watch};
use crate::job::{Job, JobSpec, Stop, Work};
use crate::plugin::Lease;
use crate::session::{JobContext, Session, SubagentSpec};

/// One call of a tool, as its handler and the hooks see it.
///
/// A call *watches* the jobs that it starts or looks up. No notice is sent for a watched job while
/// the call lasts, since the call's own result may report how the job ended.
#[derive(Clone)]
pub struct ToolCall(Arc<Inner>);

struct Inner {
    id: String,
    session: Session,
    scope: Scope,
    nesting: usize,
    foreign: bool,
    /// `None` once the call is over, so that a handle which outlives it holds nothing back.
    open: Mutex<Option<Open>>,
}

#[derive(Default)]
struct Open {
    lease: Option<Lease>,
    watches: Vec<Watch>,
    foreground: Vec<Job>,
    span: Option<Span>,
}

impl ToolCall {
    pub(super) fn new(
        id: &str,
        session: &Session,
        scope: Scope,
        nesting: usize,
        foreign: bool,
    ) -> Self {
        let (id, session, open) =
            (id.to_owned(), session.clone(), Mutex::new(Some(Open::default())));
        Self(Arc::new(Inner { id, session, scope, nesting, foreign, open }))
    }

    /// The call's id.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// The session that calls.
    pub fn session(&self) -> &Session {
        &self.0.session
    }

    /// Whether the tool is a backend's own, such as Claude Code's `Bash`. The host does not run
    /// it, and the backend's own rules decide whether it needs approval.
    pub fn is_foreign(&self) -> bool {
        self.0.foreign
    }

    /// A scope that closes when the call ends. Work that should outlast it is a job.
    pub fn scope(&self) -> &Scope {
        &self.0.scope
    }

    /// Like [`Session::start_job`], and watches the job.
    pub async fn start_job<F, Fut>(&self, spec: JobSpec, body: F) -> Result<Job, Error>
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<String>> + Send + 'static,
    {
        self.session().launch_future(spec, Some(self), body).await
    }

    /// Like [`Session::start_work`], and watches the job.
    pub async fn start_work<F, Fut, W>(&self, spec: JobSpec, launch: F) -> Result<Job, Error>
    where
        F: FnOnce(JobContext) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<W>> + Send + 'static,
        W: Work,
    {
        self.session().launch(spec, Some(self), launch).await
    }

    /// Like [`Session::start_subagent`], and watches the job.
    pub async fn start_subagent(&self, spec: SubagentSpec) -> Result<Job, Error> {
        self.session().launch_subagent(spec, Some(self)).await
    }

    /// Like [`Session::job`], and watches the job.
    pub async fn job(&self, id: &str) -> Result<Job, Error> {
        let job = self.session().job(id).await?;
        self.watch(&job, false, false);
        Ok(job)
    }

    /// The job's status, for a tool that includes it in its result.
    ///
    /// If the job has ended, that result replaces the job's notice, so it must show this status and
    /// the end of the output. If the call fails, the notice is still sent.
    pub fn report(&self, job: &Job) -> JobStatus {
        self.watch(job, false, false);
        let status = job.status();
        self.watch(job, status.state.has_ended(), false);
        status
    }

    /// Like [`report`](Self::report), but counts the job's live processes on a blocking thread.
    pub async fn report_async(&self, job: &Job) -> JobStatus {
        self.watch(job, false, false);
        let status = job.status_async().await;
        self.watch(job, status.state.has_ended(), false);
        status
    }

    /// Calls another tool, through the hooks. If a rebuild is waiting for this call, the nested one
    /// runs among the old plugins too.
    ///
    /// The nested result acknowledges no notice, since the agent may never see it.
    pub async fn call_tool(&self, tool: &str, input: Value) -> ToolResult {
        const DEEPEST: usize = 16;
        if self.0.nesting >= DEEPEST {
            return Error::limit("nested tool calls", DEEPEST, "does a tool call itself?").into();
        }
        let request = ToolUse::new(tool, input);
        super::run(self.session(), self.scope(), request, Some(self), std::future::pending())
            .await
            .0
    }

    pub(crate) fn watch(&self, job: &Job, carries: bool, foreground: bool) {
        let mut open = self.0.open.lock();
        let Some(open) = open.as_mut().filter(|_| job.session() == *self.session().id()) else {
            return;
        };
        match open.watches.iter_mut().find(|watch| watch.job.id() == job.id()) {
            Some(watch) => watch.carried |= carries,
            None => open.watches.push(Watch::new(self.session().core(), job, carries)),
        }
        open.foreground.extend(foreground.then(|| job.clone()));
    }

    pub(crate) fn span(&self) -> Option<Span> {
        self.0.open.lock().as_ref()?.span.clone()
    }

    pub(super) fn set_span(&self, span: &Span) {
        self.0.open.lock().iter_mut().for_each(|open| open.span = Some(span.clone()));
    }

    pub(super) fn nesting(&self) -> usize {
        self.0.nesting
    }

    pub(crate) fn lease(&self) -> Option<Lease> {
        self.0.open.lock().as_ref()?.lease.clone()
    }

    pub(super) fn set_lease(&self, lease: Option<Lease>) {
        let _released =
            self.0.open.lock().as_mut().map(|open| std::mem::replace(&mut open.lease, lease));
    }

    /// Tells the session which jobs go on although their caller has stopped waiting.
    pub(super) fn give_up(&self) -> Error {
        let jobs = self.0.open.lock().as_ref().map(|open| open.foreground.clone());
        for job in jobs.iter().flatten() {
            let text = format!(
                "The call that started {:?} timed out, but the job was not stopped. Call job_wait \
                 for its result.",
                job.label()
            );
            self.session().send_update(job, UpdateReason::Backgrounded, &text);
        }
        Error::new(ErrorCode::Cancelled, "the caller stopped waiting")
    }

    /// Lets go of the call's jobs, since its caller gets a result.
    pub(super) fn finish(&self, is_error: bool) -> Receipt {
        let jobs = |open: &mut Open| (take(&mut open.watches), take(&mut open.foreground));
        let (mut watches, foreground) = self.0.open.lock().as_mut().map(jobs).unwrap_or_default();
        foreground.iter().for_each(Job::move_to_background);
        watches.retain(|watch| watch.carried && !is_error);
        Receipt::new(self.session().core(), watches)
    }

    /// Ends the call, and stops the foreground jobs that `finish` has not let go of.
    pub(super) fn abandon(&self) {
        let Some(open) = self.0.open.lock().take() else { return };
        let grace = self.session().env().deadlines.grace;
        for job in open.foreground.iter().filter(|job| !job.is_detached()) {
            job.request_stop(Stop::without_turn(grace, "the call that started it was cancelled"));
        }
    }
}

impl std::fmt::Debug for ToolCall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ToolCall").field(&self.0.id).finish()
    }
}
