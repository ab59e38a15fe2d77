//! A subagent is a job whose work is a held query on a session of its own.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use scopetree::Scope;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;

use super::{JobContext, Origin, Recovered, Runner, Session, SessionOptions};
use crate::backend::Backend;
use crate::base::{Error, ErrorCode, JobId, SessionId, within};
use crate::data::{Ceiling, Event, JobState, Outcome, QueryOptions, Released};
use crate::driver::Query;
use crate::job::{Ending, FutureWork, Job, JobSpec};
use crate::state::State;
use crate::store::{JobRecord, SUBAGENT_RUNNER};
use crate::tool::ToolCall;

const RECOVERIES: u32 = 3;

/// A question for a subagent.
#[derive(Debug, Clone)]
#[must_use]
pub struct SubagentSpec {
    prompt: String,
    job: JobSpec,
    backend: Option<Arc<dyn Backend>>,
}

impl SubagentSpec {
    /// A background subagent with its parent's backend, and no time limit of its own.
    pub fn new(prompt: impl Into<String>) -> Self {
        let prompt = prompt.into();
        let job =
            JobSpec::new(format!("subagent: {}", prompt.trim().lines().next().unwrap_or_default()));
        Self { prompt, job, backend: None }
    }

    /// Stops it if the tool call that starts it is cancelled.
    pub fn foreground(mut self) -> Self {
        self.job = self.job.foreground();
        self
    }

    /// Stops it as `timed_out` after this long.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.job = self.job.timeout(timeout);
        self
    }

    /// Runs it on another backend. That cannot be stored, so a crash makes it `lost`.
    pub fn backend(mut self, backend: impl Backend) -> Self {
        self.backend = Some(Arc::new(backend));
        self
    }
}

/// What is stored to find a subagent's session, and to resume it.
#[derive(Serialize, Deserialize)]
struct Assignment {
    session: SessionId,
    prompt: String,
}

impl Session {
    /// Starts a subagent as a job, whose text is the subagent's final answer.
    ///
    /// That answer is held like a query's. If a tool call waits for it, the hold ends at the
    /// running query's ceiling, and the job fails with an answer that may be stale. A detached job
    /// that the subagent leaves running passes to this session. After a crash, resuming this session resumes the
    /// subagent under the same job, up to three times, unless it has its own
    /// [`backend`](SubagentSpec::backend).
    pub async fn start_subagent(&self, spec: SubagentSpec) -> Result<Job, Error> {
        self.launch_subagent(spec, None).await
    }

    pub(crate) async fn launch_subagent(
        &self,
        spec: SubagentSpec,
        call: Option<&ToolCall>,
    ) -> Result<Job, Error> {
        let SubagentSpec { prompt, mut job, backend } = spec;
        if prompt.trim().is_empty() {
            return Err(Error::invalid("a subagent's `prompt` must not be empty"));
        }
        let assignment = Assignment { session: SessionId::random(), prompt };
        let state = serde_json::json!(assignment);
        job = job.runner(SUBAGENT_RUNNER);
        match backend {
            None => job = job.recoverable(state),
            // It cannot resume, but a crash must still lead to the jobs of its session.
            Some(_) => job.runner_state = state,
        }
        let subagent = self.reserve_subagent(backend, assignment)?;
        self.launch(job, call, async move |job: JobContext| Ok(subagent.start(&job))).await
    }

    /// Only a session with a backend can resume a subagent.
    pub(crate) fn subagent_runner(&self, name: &str) -> Option<Arc<dyn Runner>> {
        (name == SUBAGENT_RUNNER && self.options().backend.is_some())
            .then(|| Arc::new(SubagentRunner) as _)
    }

    fn reserve_subagent(
        &self,
        backend: Option<Arc<dyn Backend>>,
        assignment: Assignment,
    ) -> Result<Subagent, Error> {
        let limits = &self.env().limits;
        let Some(backend) = backend.or(self.options().backend.clone()) else {
            return Err(Error::new(
                ErrorCode::Unsupported,
                "this session has no backend to run a subagent on",
            ));
        };
        if self.0.depth >= limits.subagent_depth {
            return Err(Error::limit(
                "levels of subagents",
                limits.subagent_depth,
                "do this part yourself",
            ));
        }
        let permit = self.0.subagents.clone().try_acquire_owned();
        let permit = permit
            .map_err(|_| Error::limit("running subagents", limits.subagents, "wait for one"))?;
        let options = SessionOptions {
            backend: Some(backend),
            idle_limit: None,
            paused: true,
            ..self.options().clone()
        };
        Ok(Subagent { parent: self.clone(), options, assignment, _permit: permit })
    }
}

struct Subagent {
    parent: Session,
    options: SessionOptions,
    assignment: Assignment,
    _permit: OwnedSemaphorePermit,
}

impl Subagent {
    fn start(self, job: &JobContext) -> FutureWork {
        let id = job.id().clone();
        FutureWork::start(job.scope(), move |scope| self.run(scope, id).boxed())
    }

    async fn run(self, scope: Scope, job: JobId) -> anyhow::Result<Ending> {
        let job = self.parent.job(&job).await?;
        let origin =
            Origin::Subagent { id: self.assignment.session.clone(), parent: self.parent.clone() };
        let child =
            Session::open(self.parent.location(), &scope, origin, self.options.clone()).await?;
        let (parent, spender) = (self.parent.clone(), child.clone());
        scope.defer(async move |_| {
            let usage = spender.usage();
            parent.state().update(|state| state.add_usage(usage));
            Ok(())
        })?;

        self.parent.state().update(|state| state.add_subagent(&job, &child.core().state));

        let begun = child.core().length() > 0;
        let prompt = if begun { "" } else { &self.assignment.prompt };
        let options = QueryOptions::new().ceiling(Ceiling::Unlimited).close_session();
        let query = child.query_with(prompt, options).await?;
        tokio::select! {
            biased;
            outcome = self.forward_events(query) => Ok(ending_of(outcome)),
            never = self.bound_hold(&job, &child) => match never {},
        }
    }

    async fn forward_events(&self, mut query: Query) -> Outcome {
        while let Some(event) = query.next().await {
            match event {
                Event::Result(_) => break,
                Event::Started { .. } | Event::Held { .. } | Event::Plugins(_) => {}
                event => self.parent.core().emit(event).await,
            }
        }
        query.outcome().await
    }

    /// Ends the subagent's hold once a call has waited on it for as long as the ceiling (rule 2).
    /// While nobody waits, it is a background task like any other.
    async fn bound_hold(&self, job: &Job, child: &Session) -> Infallible {
        child.state().until(State::is_holding).await;
        loop {
            job.until_watched_is(true).await;
            let limit = match self.parent.core().top().state.read(State::ceiling) {
                Ceiling::After(limit) => limit,
                Ceiling::Unlimited => Duration::MAX,
            };
            if within(limit, job.until_watched_is(false)).await.is_none() {
                child.state().update(State::end_hold);
                return std::future::pending().await;
            }
        }
    }
}

/// The reason also names what the subagent's end has stopped (rule 1).
fn ending_of(outcome: Outcome) -> Ending {
    let failure = match (&outcome.error, outcome.released) {
        _ if outcome.is_success() => None,
        (Some(error), _) => Some(error.as_str()),
        (None, Released::Ceiling) => Some("its hold ended at the ceiling, so its answer is stale"),
        _ if outcome.is_error => Some("the subagent's last turn failed"),
        _ => Some("the subagent was cut off before its final answer"),
    };
    let mut stopped = outcome.abandoned.iter().chain(&outcome.stopped).collect::<Vec<_>>();
    stopped.retain(|job| !outcome.left_running.contains(job));
    let lists = [("stopped", stopped), ("left running", outcome.left_running.iter().collect())];
    let named = lists.into_iter().filter(|(_, jobs)| !jobs.is_empty()).map(|(fate, jobs)| {
        let ids: Vec<_> = jobs.iter().map(|job| job.as_str()).collect();
        format!("its end {fate} {}", ids.join(", "))
    });
    let reasons: Vec<_> = failure.map(str::to_owned).into_iter().chain(named).collect();
    let state = if failure.is_some() { JobState::Failed } else { JobState::Completed };
    let reason = (!reasons.is_empty()).then(|| reasons.join("; "));
    Ending { reason, ..Ending::new(state).text(outcome.text) }
}

struct SubagentRunner;

#[async_trait]
impl Runner for SubagentRunner {
    async fn recover(&self, record: &JobRecord, job: JobContext) -> anyhow::Result<Recovered> {
        if record.recoveries > RECOVERIES {
            let reason = format!("its host died under it again after {RECOVERIES} resumes");
            return Ok(Recovered::Ended(Ending::lost(reason)));
        }
        let subagent =
            job.session().reserve_subagent(None, Assignment::deserialize(&record.runner_state)?)?;
        Ok(Recovered::Running(Arc::new(subagent.start(&job))))
    }
}
