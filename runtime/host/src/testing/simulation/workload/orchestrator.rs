//! What an embedder does that needs a store with values.

use super::{EVENTUALLY, PROMPTLY, Stage};
use crate::base::ErrorCode;
use crate::data::{Approval, Budget, JobState};
use crate::session::Session;
use crate::testing::simulation::checks::bounded;
use crate::testing::simulation::team::{REPLY_TOKENS, SCOUT};

impl Stage {
    /// Opens a session, perhaps as a named agent and with a budget.
    pub(super) async fn open_root(&self) -> Option<Session> {
        let (life, mut options) = (&self.life, self.options());
        let is_scout = life.keeps_values && life.one_in(3);
        let budget =
            (life.keeps_values && life.one_in(3)).then(|| REPLY_TOKENS * u64::from(life.below(12)));
        if is_scout {
            options = options.agent(SCOUT);
        }
        if let Some(tokens) = budget {
            options = options.budget(Budget::new().tokens(tokens));
        }
        // No plugin may start a turn before the session's agent is noted.
        let session =
            bounded(life, "open", PROMPTLY, self.location.open(options.paused())).await?.ok()?;
        life.note(format_args!("{} opens (a scout: {is_scout}, budget: {budget:?})", session.id()));
        let promises = &mut life.ledger().promises;
        promises.scouts.extend(is_scout.then(|| session.id().clone()));
        promises.budgets.extend(budget.map(|tokens| (session.id().clone(), tokens)));
        Some(session)
    }

    pub(super) async fn lift_budget(&self, session: &Session) -> anyhow::Result<()> {
        if self.life.ledger().promises.budgets.remove(session.id()).is_some() {
            session.set_budget(Budget::new()).await?;
        }
        Ok(())
    }

    pub(super) async fn enqueue(&self, session: &Session) {
        let (life, id) = (&self.life, session.id());
        let prompt = format!("<stored prompt {}>", life.below(u32::MAX));
        // Noted first, since a hook may refuse it before this returns.
        life.ledger().promises.stored_prompts.push((id.clone(), prompt.clone()));
        let promise = Unkept(self, Some(&prompt));
        let stored = bounded(life, "enqueue", PROMPTLY, session.enqueue(&prompt)).await;
        life.note(format_args!("{id}: enqueue {prompt}: {stored:?}"));
        if stored == Some(Ok(())) {
            promise.keep();
        }
    }

    pub(super) async fn answer_an_approval(&self, session: &Session) {
        let life = &self.life;
        let Some(pending) = life.pick(&session.approvals()) else { return };
        let answer = if life.one_in(2) { Approval::Allow } else { Approval::Deny("no".into()) };
        let answered = session.answer_approval(&pending.id, answer.clone());
        let answered = bounded(life, "answer_approval", PROMPTLY, answered).await;
        life.note(format_args!(
            "{}: {answer:?} to {}: {answered:?}",
            session.id(),
            pending.call.id
        ));
        if answered == Some(Ok(())) && answer != Approval::Allow {
            life.ledger().promises.spent_calls.insert(pending.call.id);
        }
    }

    pub(super) async fn take_over(&self) {
        let taken = self.location.take_over(self.options());
        let taken = bounded(&self.life, "take_over", EVENTUALLY, taken).await;
        self.life.note(format_args!("the host takes over {taken:?}"));
    }

    /// A suspend that succeeds has stored every queued prompt, and has stopped no subagent.
    pub(super) async fn suspend(&self) -> Option<Result<(), String>> {
        let life = &self.life;
        life.note("the host hands over");
        let suspended = bounded(life, "Host::suspend", PROMPTLY, self.host.suspend()).await?;
        if suspended.as_ref().is_err_and(|error| error.code() == ErrorCode::Unsupported) {
            return bounded(life, "Host::close", PROMPTLY, self.host.close())
                .await
                .map(|it| it.map_err(|it| it.to_string()));
        }
        let ledger = &mut *life.ledger();
        if suspended.is_ok() {
            let of_roots =
                ledger.prompts.iter().filter(|(id, _)| ledger.parents.get(id) == Some(&None));
            ledger.promises.stored_prompts.extend(of_roots.cloned());
        }
        for job in ledger
            .jobs
            .values()
            .filter(|job| job.recoverable && job.status.state == JobState::Stopped)
        {
            if job.status.reason.as_deref().is_some_and(|why| why.contains("suspended")) {
                life.violate(format_args!("invariant 15: a suspend stopped {}", job.status.job));
            }
        }
        Some(suspended.map_err(|error| error.to_string()))
    }
}

/// Forgets a prompt that was not accepted, also if its action is dropped.
struct Unkept<'a>(&'a Stage, Option<&'a String>);

impl Unkept<'_> {
    fn keep(mut self) {
        self.1 = None;
    }
}

impl Drop for Unkept<'_> {
    fn drop(&mut self) {
        self.0.life.ledger().promises.stored_prompts.retain(|(_, prompt)| Some(prompt) != self.1);
    }
}
