//! A subagent at work.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use parking_lot::Mutex;
use scopetree::Scope;
use tokio::sync::{OwnedSemaphorePermit, SetOnce};

use super::{Assignment, Findings};
use crate::base::{Error, JobId, within};
use crate::data::{Ceiling, Event, JobState, Outcome, QueryOptions, Released};
use crate::driver::Query;
use crate::job::{Correspondent, Ending, FutureWork, Job};
use crate::session::{JobContext, Origin, Role, Session, SessionOptions};
use crate::state::State;

pub(super) struct Subagent {
    parent: Session,
    options: SessionOptions,
    role: Role,
    assignment: Assignment,
    contact: Arc<Contact>,
    _permit: OwnedSemaphorePermit,
}

/// What a subagent's job can reach of it.
#[derive(Default)]
pub(super) struct Contact {
    /// Set once its query has begun, or to `None` if that never will.
    session: SetOnce<Option<Session>>,
    findings: Mutex<Findings>,
}

impl Contact {
    pub(super) async fn session(&self) -> Option<&Session> {
        self.session.wait().await.as_ref()
    }
}

#[async_trait]
impl Correspondent for Contact {
    async fn tell(&self, text: &str) -> anyhow::Result<()> {
        if text.trim().is_empty() {
            return Err(Error::invalid("a message for a subagent must not be empty").into());
        }
        let session = self.session().await.ok_or_else(|| Error::closed("the subagent"))?;
        Ok(if session.env().keeps_values {
            session.enqueue(text).await
        } else {
            session.send(text)
        }?)
    }

    fn findings(&self) -> Option<String> {
        self.findings.lock().report()
    }
}

impl Drop for Subagent {
    fn drop(&mut self) {
        let _ = self.contact.session.set(None);
    }
}

impl Subagent {
    pub(super) fn new(
        parent: &Session,
        options: SessionOptions,
        role: Role,
        assignment: Assignment,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        let (parent, contact) = (parent.clone(), Arc::default());
        Self { parent, options, role, assignment, contact, _permit: permit }
    }

    pub(super) fn contact(&self) -> Arc<Contact> {
        self.contact.clone()
    }

    pub(super) fn start(self, job: &JobContext) -> FutureWork {
        let (id, contact) = (job.id().clone(), self.contact());
        FutureWork::start(job.scope(), move |scope| self.run(scope, id).boxed())
            .with_correspondent(contact)
    }

    async fn run(self, scope: Scope, job: JobId) -> anyhow::Result<Ending> {
        let outcome = self.ask(&scope, &job).await;
        if self.parent.env().suspension.has_begun()
            && !outcome.as_ref().is_ok_and(Outcome::is_success)
        {
            // The suspend may be why. The job is about to be left for the next host, or stopped.
            std::future::pending::<()>().await;
        }
        Ok(ending_of(outcome?, self.contact.findings()))
    }

    async fn ask(&self, scope: &Scope, job: &JobId) -> Result<Outcome, Error> {
        let Self { parent, assignment, .. } = self;
        let job = parent.job(job).await?;
        let (id, role) = (assignment.session.clone(), self.role.clone().into());
        let origin = Origin::Subagent { id, parent: parent.clone(), role };
        let child = Session::open(parent.location(), scope, origin, self.options.clone()).await?;
        parent.state().update(|state| state.add_subagent(&job, &child.core().state));

        let mut prompt = assignment.prompt.as_str();
        if child.message_count() > assignment.earlier_messages {
            let so_far = child.messages_from(assignment.earlier_messages).await?;
            *self.contact.findings.lock() = Findings::of(&so_far);
            if so_far.iter().any(|message| message.prompt().is_some()) {
                prompt = "";
            }
        }
        let options = QueryOptions::new().ceiling(Ceiling::Unlimited).close_session();
        let query = child.query_with(prompt, options).await?;
        let _ = self.contact.session.set(Some(child.clone()));
        tokio::select! {
            biased;
            outcome = self.forward_events(query) => Ok(outcome),
            never = self.bound_hold(&job, &child) => match never {},
        }
    }

    async fn forward_events(&self, mut query: Query) -> Outcome {
        while let Some(event) = query.next().await {
            self.contact.findings.lock().note(&self.assignment.session, &event);
            match event {
                Event::Result(_) => break,
                // The parent has shown its own total.
                Event::Usage { .. } => {}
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
fn ending_of(outcome: Outcome, findings: Option<String>) -> Ending {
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
    let text = match findings.filter(|_| outcome.is_error) {
        Some(findings) => format!("{}\n\n{findings}", outcome.text),
        None => outcome.text,
    };
    Ending { reason, ..Ending::new(state).text(text) }
}
