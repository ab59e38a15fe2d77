//! What answers a session's prompts, and how it talks to the host.

mod link;

use std::sync::Arc;

use async_trait::async_trait;
use scopetree::Scope;

pub use self::link::Link;
use crate::base::{Error, ErrorCode, JobId, unless_interrupted};
use crate::data::Event;
use crate::query::Signal;
use crate::session::{Session, State};

/// Runs a session's turns: the [`Agent`](crate::Agent) loop, or an outside program.
///
/// A backend only reports what happens, through its [`Link`]. The host decides when an answer is
/// final, by one rule for all backends.
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// Serves one session, from its first input until [`Link::scope`] closes.
    ///
    /// The host closes that scope to stop everything: at a ceiling, for a dropped query, or with
    /// the session. Returning ends a running query as `ended`. Either way, new input leads to a
    /// new call.
    async fn run(&self, link: Link) -> anyhow::Result<()>;
}

#[async_trait]
impl<B: Backend + ?Sized> Backend for Arc<B> {
    async fn run(&self, link: Link) -> anyhow::Result<()> {
        B::run(self, link).await
    }
}

impl std::fmt::Debug for dyn Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Backend")
    }
}

/// Finer ways to stop a backend than closing it, for one that has tasks of its own.
#[async_trait]
pub trait Control: Send + Sync + 'static {
    /// Ends the running turn, spares the tasks, and waits until the turn has ended.
    /// After an error the backend is closed.
    async fn interrupt(&self) -> anyhow::Result<()>;

    /// Stops one of the backend's tasks.
    async fn stop_task(&self, _task: &JobId) -> anyhow::Result<()> {
        Err(Error::new(ErrorCode::Unsupported, "this backend cannot stop a single task").into())
    }
}

impl Session {
    /// Stops a task that the backend runs itself. A job is stopped with [`Job::stop`](crate::Job::stop).
    pub async fn stop_backend_task(&self, task: &JobId) -> Result<(), Error> {
        let known = |state: &State| state.backend_tasks.iter().any(|live| live.id == *task);
        let Some(control) =
            self.state().read(|state| state.control.clone().filter(|_| known(state)))
        else {
            return Err(Error::new(
                ErrorCode::UnknownJob,
                format!("the backend has no task {task} to stop"),
            ));
        };
        let stop = async |_| control.stop_task(task).await;
        Ok(self.work_scope().timeout(self.host().deadlines.stop, stop).await?)
    }
}

/// Runs the backend whenever there is input for it, one run at a time.
pub(crate) async fn drive(
    session: &Session,
    scope: &Scope,
    backend: &dyn Backend,
) -> anyhow::Result<()> {
    loop {
        let connect = |state: &mut State| {
            state.wants_turn().then(|| {
                let connection = state.connection.insert(scope.child("backend")).clone();
                (connection, state.inbox.prompts_sent, state.inbox.deliveries)
            })
        };
        let (connection, prompts_sent, deliveries) = session.state().update_when(connect).await;
        let result = connection
            .scoped("run", async |scope| {
                let result = backend.run(Link::new(session, scope.clone())).await;
                unless_interrupted(&scope, result).await
            })
            .await;
        let stopped_by_host = connection.is_closing();
        if let Err(cause) = connection.close().await {
            tracing::warn!(session = %session.id(), "the backend's cleanup failed: {cause}");
        }
        let error = result.err().map(|cause| cause.summary());
        let _control = session.state().update(|state| {
            if std::mem::take(&mut state.in_turn) || error.is_some() && !stopped_by_host {
                let text = error
                    .clone()
                    .filter(|_| !stopped_by_host)
                    .unwrap_or("the turn was cut off".into());
                state.log.push(Event::TurnEnded {
                    session: session.id().clone(),
                    text,
                    is_error: true,
                });
            }
            // A prompt that came during this run and was never taken deserves a run of its own.
            let untried = state.inbox.prompts_sent != prompts_sent && state.inbox.has_prompt();
            let in_query = state.query.as_ref().is_some_and(|query| query.prompt_taken);
            if stopped_by_host && in_query {
                // An interrupt from before this query has closed the run that took its prompt.
                state.interrupt_query();
            } else if !stopped_by_host && (in_query || !untried) {
                state.signal(Signal::Ended(error));
                // Or a backend that cannot start would be restarted for ever.
                if state.inbox.deliveries == deliveries {
                    state.inbox.hush();
                }
            }
            (state.connection, state.quiet_time, state.backend_idle) = (None, None, false);
            state.backend_tasks.clear();
            state.tasks_changed();
            state.inbox.take_back_wakes();
            state.control.take()
        });
    }
}
