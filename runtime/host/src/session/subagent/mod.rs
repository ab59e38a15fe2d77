//! A subagent is a job whose work is a held query on a session of its own.

mod findings;
mod run;
mod spec;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use self::findings::Findings;
use self::run::Subagent;
pub use self::spec::SubagentSpec;
use super::role::{Role, check_budget};
use super::{JobContext, Recovered, Runner, Session, SessionOptions};
use crate::backend::Backend;
use crate::base::{Error, ErrorCode, SessionId, within};
use crate::data::Budget;
use crate::env::Env;
use crate::job::{Ending, Job};
use crate::state::State;
use crate::store::{JobRecord, SUBAGENT_RUNNER};
use crate::tool::ToolCall;

const RECOVERIES: u32 = 3;

/// What is stored to find a subagent's session, and to resume it.
#[derive(Serialize, Deserialize)]
struct Assignment {
    session: SessionId,
    prompt: String,
    /// How many of the session's messages belong to earlier jobs.
    #[serde(default)]
    earlier_messages: u64,
    agent: Option<String>,
    cwd: Option<PathBuf>,
    budget: Option<Budget>,
}

impl Session {
    /// Starts a subagent as a job. The job's text is the subagent's final answer, or what it had
    /// said so far if it fails or is stopped. [`Job::write`] sends it a message for its next step.
    ///
    /// The answer is held back like a query's. If a tool call is waiting for it, the hold ends at
    /// the running query's ceiling, and the job fails with an answer that may be stale. A detached
    /// job that the subagent leaves running passes to this session.
    ///
    /// After a crash, resuming this session resumes the subagent as the same job, at most three
    /// times in a row. That does not apply to a subagent with its own
    /// [`backend`](SubagentSpec::backend).
    pub async fn start_subagent(&self, spec: SubagentSpec) -> Result<Job, Error> {
        self.launch_subagent(spec, None).await
    }

    pub(crate) async fn launch_subagent(
        &self,
        spec: SubagentSpec,
        call: Option<&ToolCall>,
    ) -> Result<Job, Error> {
        let assignment = self.assign(&spec).await?;
        let state = serde_json::json!(assignment);
        let mut job = spec.job.runner(SUBAGENT_RUNNER);
        match spec.backend {
            None => job = job.recoverable(state),
            // It cannot resume, but a crash must still lead to the jobs of its session.
            Some(_) => job.runner_state = state,
        }
        let subagent = self.reserve_subagent(spec.backend, assignment).await?;
        self.launch(job, call, async move |job: JobContext| Ok(subagent.start(&job))).await
    }

    /// Only a session with a backend can resume a subagent, unless that is a named agent.
    pub(crate) fn subagent_runner(&self, record: &JobRecord) -> Option<Arc<dyn Runner>> {
        let can_run = self.options().backend.is_some() || record.runner_state["agent"].is_string();
        (record.runner.as_deref() == Some(SUBAGENT_RUNNER) && can_run)
            .then(|| Arc::new(SubagentRunner) as _)
    }

    async fn assign(&self, spec: &SubagentSpec) -> Result<Assignment, Error> {
        if spec.prompt.trim().is_empty() {
            return Err(Error::invalid("a subagent's `prompt` must not be empty"));
        }
        let asked = SessionOptions {
            agent: spec.agent.clone(),
            budget: spec.budget,
            ..SessionOptions::new()
        };
        asked.check_store(self.env())?;
        let cwd = match &spec.cwd {
            Some(cwd) => Some(directory(self.env(), self.cwd().join(cwd)).await?),
            None => None,
        };
        let new = Assignment {
            session: SessionId::random(),
            prompt: spec.prompt.clone(),
            earlier_messages: 0,
            agent: asked.agent,
            cwd,
            budget: asked.budget,
        };
        match &spec.resume {
            Some(job) => self.follow_up(job, new, spec.backend.is_some()).await,
            None => Ok(new),
        }
    }

    /// Turns `new` into an assignment on the conversation of the finished subagent `job`.
    async fn follow_up(
        &self,
        job: &str,
        new: Assignment,
        has_backend: bool,
    ) -> Result<Assignment, Error> {
        let record = self.job(job).await?.record();
        let id = &record.status.job;
        let earlier =
            record.subagent_session().and(Assignment::deserialize(&record.runner_state).ok());
        let Some(earlier) = earlier else {
            return Err(Error::invalid(format!(
                "job {id} is no subagent, so it cannot be resumed"
            )));
        };
        let is_at_work =
            |job: &Job| job.record().subagent_session().as_ref() == Some(&earlier.session);
        if let Some(job) =
            self.live_jobs().iter().find(|it| !it.state().has_ended() && is_at_work(it))
        {
            let message = format!(
                "that subagent is still running, as job {}; send it input instead",
                job.id()
            );
            return Err(Error::new(ErrorCode::Busy, message));
        }
        if !record.recoverable && !has_backend {
            return Err(Error::invalid(format!(
                "subagent {id} had a backend of its own, and needs it again"
            )));
        }
        let was = earlier.agent.as_deref().or(self.agent());
        if new.agent.as_deref().is_some_and(|asked| Some(asked) != was) {
            let was =
                was.map_or("had no named agent".to_owned(), |name| format!("is agent {name:?}"));
            return Err(Error::invalid(format!("subagent {id} {was}, and cannot become another")));
        }
        let env = self.env();
        let stored = env.retry_briefly(|| env.store.session(&earlier.session)).await?;
        Ok(Assignment {
            prompt: new.prompt,
            earlier_messages: stored.map_or(0, |stored| stored.messages),
            cwd: new.cwd.or(earlier.cwd),
            budget: new.budget.or(earlier.budget),
            ..earlier
        })
    }

    async fn reserve_subagent(
        &self,
        backend: Option<Arc<dyn Backend>>,
        assignment: Assignment,
    ) -> Result<Subagent, Error> {
        let mut role = Role::under(self, assignment.agent.as_deref()).await?;
        role.profile.cwd = assignment.cwd.clone().or(role.profile.cwd);
        role.profile.budget = assignment.budget.unwrap_or_default();
        let named = role.agent.as_ref().filter(|_| assignment.agent.is_some());
        let inherited = self.options();
        let options = SessionOptions {
            backend: backend
                .or(named.and_then(|it| it.backend.clone()))
                .or(inherited.backend.clone()),
            max_turns: named.and_then(|agent| agent.max_turns).or(inherited.max_turns),
            idle_limit: None,
            paused: true,
            ..inherited.clone()
        };
        if options.backend.is_none() {
            let message = "this session has no backend to run a subagent on";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        let above = self.core().ancestors().chain([self.core()]);
        for budget in above.map(|core| core.state.read(State::budget)).chain([role.budget()]) {
            check_budget(budget, &options)?;
        }
        let limits = &self.env().limits;
        if self.0.depth >= limits.subagent_depth {
            let advice = "do this part yourself";
            return Err(Error::limit("levels of subagents", limits.subagent_depth, advice));
        }
        let permit = self.0.subagents.clone().try_acquire_owned();
        let permit = permit
            .map_err(|_| Error::limit("running subagents", limits.subagents, "wait for one"))?;
        Ok(Subagent::new(self, options, role, assignment, permit))
    }
}

async fn directory(env: &Env, path: PathBuf) -> Result<PathBuf, Error> {
    let asked = path.clone();
    let find = move || asked.canonicalize().ok().filter(|it| it.is_dir() && it.to_str().is_some());
    env.blocking.run(find).await.flatten().ok_or_else(|| {
        let message =
            format!("a subagent cannot work in {}: it is no usable directory", path.display());
        Error::new(ErrorCode::CwdNotFound, message)
    })
}

struct SubagentRunner;

#[async_trait]
impl Runner for SubagentRunner {
    async fn recover(&self, record: &JobRecord, job: JobContext) -> anyhow::Result<Recovered> {
        let (parent, assignment) = (job.session(), Assignment::deserialize(&record.runner_state)?);
        let env = parent.env();
        let (session, from) = (assignment.session.clone(), assignment.earlier_messages);
        let reserved = match record.recoveries > RECOVERIES {
            true => Err(format!("its host died under it again after {RECOVERIES} resumes")),
            false => parent
                .reserve_subagent(None, assignment)
                .await
                .map_err(|error| format!("it cannot be resumed: {error}")),
        };
        let subagent = match reserved {
            Ok(subagent) => subagent,
            Err(reason) => {
                let said = env.retry_briefly(|| env.store.messages(&session, from)).await;
                let text = Findings::of(&said.unwrap_or_default()).report();
                return Ok(Recovered::Ended(Ending { text, ..Ending::lost(reason) }));
            }
        };
        let contact = subagent.contact();
        let work = subagent.start(&job);
        // So that its approvals can be answered as soon as the resume returns.
        within(env.store_wait().min(env.deadlines.activation / 2), contact.session()).await;
        Ok(Recovered::Running(Arc::new(work)))
    }
}
