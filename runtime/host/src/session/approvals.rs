//! Asking for a call's approval, and answering.

use scopetree::Scope;

use super::Session;
use crate::base::{ApprovalId, Error, ErrorCode, shorten};
use crate::data::{Approval, ApprovalRequest, ApprovalStatus, ToolResult, ToolUse};
use crate::driver::Receipt;
use crate::state::State;
use crate::tool::{Answered, Cleanup};

/// Takes a transition when it is dropped.
pub(crate) struct OnDrop<'a, F: FnMut(&mut State)>(&'a Session, F);

impl<F: FnMut(&mut State)> Drop for OnDrop<'_, F> {
    fn drop(&mut self) {
        self.0.state().update(&mut self.1);
    }
}

impl Session {
    /// The calls of this session and of its subagents that wait for approval.
    pub fn approvals(&self) -> Vec<ApprovalStatus> {
        self.tree().iter().flat_map(|it| it.state().read(State::pending_approvals)).collect()
    }

    /// Answers one of its [`approvals`](Self::approvals). The first answer stands, whether it comes
    /// from here or from the approver.
    ///
    /// With [`approvals_by_id`](crate::SessionOptions::approvals_by_id), the answer is stored before
    /// this returns. Past the store deadline this is an error, and the host goes on trying.
    pub async fn answer_approval(&self, id: &str, answer: Approval) -> Result<(), Error> {
        let id = ApprovalId::from(id.trim());
        for session in self.tree() {
            if session.state().update(|state| state.answer_approval(&id, answer.clone()))? {
                return session.core().save().await;
            }
        }
        let id = shorten(id.as_str(), 64);
        Err(Error::invalid(format!("no call of session {} waits for approval {id:?}", self.id())))
    }

    /// Waits until the call is allowed. With nobody to ask, it is refused at once.
    pub(crate) async fn approve(
        &self,
        scope: &Scope,
        request: ApprovalRequest,
    ) -> Result<(), Error> {
        if self.state().read(|state| state.is_allowed_in_advance(&request.call)) {
            return Ok(());
        }
        if !self.can_ask() {
            return Err(Error::new(ErrorCode::Denied, request.reason));
        }
        let (status, by_id) = (ApprovalStatus::pending(request), self.options().approvals_by_id);
        let is_durable = self.state().update(|state| state.approval_asked(status.clone(), by_id));
        self.wait_for_answer(scope, &status, is_durable).await
    }

    /// Counts one of the conversation's calls as in flight, until the guard is dropped.
    pub(crate) fn call_of_turn<'a>(
        &'a self,
        call: &'a ToolUse,
    ) -> OnDrop<'a, impl FnMut(&mut State)> {
        self.state().update(|state| state.call_of_turn_began(call));
        OnDrop(self, |state: &mut State| state.call_of_turn_ended(&call.id))
    }

    /// Runs that call, after any approval that an earlier host was waiting for.
    ///
    /// An error means that the call must get no result, since it is left for the next host.
    pub(crate) async fn run_call_of_turn(
        &self,
        turn: &Scope,
        call: &ToolUse,
    ) -> Result<Answered, Error> {
        let answered = match self.resume_approval(turn, call).await {
            Ok(()) => crate::tool::answer(self, turn, call.clone()).await,
            Err(refusal) => {
                let receipt = Receipt::new(self.core(), Vec::new());
                Answered {
                    result: ToolResult::from(refusal).into(),
                    receipt,
                    cleanup: Cleanup::default(),
                }
            }
        };
        if self.state().read(|state| state.has_stored_approval(call)) {
            let _ = answered.cleanup.run().await;
            return Err(Error::closed("the host"));
        }
        Ok(answered)
    }

    async fn resume_approval(&self, scope: &Scope, call: &ToolUse) -> Result<(), Error> {
        let Some(status) = self.state().update(|state| state.resume_approval(call)) else {
            return Ok(());
        };
        self.wait_for_answer(scope, &status, true).await?;
        self.state().update(|state| state.allow_in_advance(&status.call));
        Ok(())
    }

    async fn wait_for_answer(
        &self,
        scope: &Scope,
        status: &ApprovalStatus,
        is_durable: bool,
    ) -> Result<(), Error> {
        let id = &status.id;
        let waiting = OnDrop(self, |state: &mut State| state.approval_ended(id));
        if is_durable {
            self.core().save().await?;
        }
        self.state().update(|state| state.announce_approval(id));
        let answered = || self.state().find(|state| state.answer_to(id));
        let answer = tokio::select! {
            biased;
            answer = answered() => answer,
            answer = self.ask_approver(scope, status) => {
                let answer = answer?;
                self.state().update(|state| state.answer_approval(id, answer))?;
                answered().await
            }
        };
        if is_durable && self.state().read(State::winds_up) {
            // The next host acts on the answer, and has the time to.
            std::future::pending::<()>().await;
        }
        drop(waiting);
        if let Approval::Deny(reason) = answer {
            return Err(Error::new(ErrorCode::Denied, reason));
        }
        if !is_durable {
            return Ok(());
        }
        if self.state().read(|state| state.has_stored_approval(&status.call)) {
            return Err(Error::closed("the host"));
        }
        // The approval leaves the store before its call begins, so that no host runs it again.
        self.core().save().await
    }

    async fn ask_approver(
        &self,
        scope: &Scope,
        status: &ApprovalStatus,
    ) -> Result<Approval, Error> {
        let Some(approver) = self.options().approver.clone() else {
            if self.can_ask() {
                std::future::pending::<()>().await;
            }
            return Ok(Approval::Deny(status.reason.clone()));
        };
        match scope.scoped("approval", async |_| approver(status.request()).await).await {
            Ok(answer) => Ok(answer),
            Err(cause) if scope.is_closing() => Err(cause.into()),
            Err(cause) => Ok(Approval::Deny(format!("the approver failed: {}", cause.summary()))),
        }
    }

    fn can_ask(&self) -> bool {
        self.options().approver.is_some() || self.options().approvals_by_id
    }
}
