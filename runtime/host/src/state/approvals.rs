//! The calls that wait for approval.
//!
//! A stored approval promises that its call has not begun, so the next host may run it. Only a
//! call that the conversation itself makes gets one: a nested call's caller has begun already.

use super::State;
use crate::base::{ApprovalId, Error};
use crate::data::{Approval, ApprovalState, ApprovalStatus, Event, ToolUse};

#[derive(Default)]
pub(super) struct Approvals {
    pub(super) asked: Vec<Asked>,
    /// The conversation's calls that are in flight.
    pub(super) calls: Vec<CallOfTurn>,
}

pub(super) struct Asked {
    pub(super) status: ApprovalStatus,
    pub(super) is_durable: bool,
    /// If not, it is from an earlier host, and its call has yet to be made again.
    has_waiter: bool,
}

pub(super) struct CallOfTurn {
    id: String,
    /// The form in which it was allowed before it was made again.
    allowed: Option<ToolUse>,
}

impl Approvals {
    pub(super) fn restore(&mut self, status: ApprovalStatus) {
        self.asked.push(Asked { status, is_durable: true, has_waiter: false });
    }

    pub(super) fn pending(&self) -> impl Iterator<Item = &ApprovalStatus> {
        self.asked.iter().map(|asked| &asked.status).filter(|status| status.is_pending())
    }

    pub(super) fn waiting(&self) -> usize {
        self.asked.iter().filter(|asked| asked.has_waiter).count()
    }

    fn position(&self, id: &ApprovalId) -> Option<usize> {
        self.asked.iter().position(|asked| asked.status.id == *id)
    }
}

impl State {
    pub(crate) fn call_of_turn_began(&mut self, call: &ToolUse) {
        self.approvals.calls.push(CallOfTurn { id: call.id.clone(), allowed: None });
    }

    pub(crate) fn call_of_turn_ended(&mut self, id: &str) {
        if let Some(index) = self.approvals.calls.iter().position(|call| call.id == id) {
            self.approvals.calls.remove(index);
        }
    }

    /// The person has allowed `call`, so a hook that asks about the same arguments has its answer.
    pub(crate) fn allow_in_advance(&mut self, call: &ToolUse) {
        if let Some(entry) = self.approvals.calls.iter_mut().find(|entry| entry.id == call.id) {
            entry.allowed = Some(call.clone());
        }
    }

    pub(crate) fn is_allowed_in_advance(&self, call: &ToolUse) -> bool {
        self.approvals.calls.iter().any(|entry| entry.allowed.as_ref() == Some(call))
    }

    /// Says whether the approval is one to store.
    pub(crate) fn approval_asked(&mut self, status: ApprovalStatus, may_store: bool) -> bool {
        let is_of_turn = self.approvals.calls.iter().any(|call| call.id == status.call.id);
        let is_durable = may_store && is_of_turn;
        self.approvals.asked.push(Asked { status, is_durable, has_waiter: true });
        is_durable
    }

    pub(crate) fn has_stored_approval(&self, call: &ToolUse) -> bool {
        self.approvals.asked.iter().any(|it| it.is_durable && it.status.call.id == call.id)
    }

    /// The approval that an earlier host has left for `call`, which now waits for it again.
    pub(crate) fn resume_approval(&mut self, call: &ToolUse) -> Option<ApprovalStatus> {
        let is_left = |asked: &&mut Asked| !asked.has_waiter && asked.status.call.id == call.id;
        let asked = self.approvals.asked.iter_mut().find(is_left)?;
        asked.has_waiter = true;
        Some(asked.status.clone())
    }

    pub(crate) fn pending_approvals(&self) -> Vec<ApprovalStatus> {
        self.approvals.pending().cloned().collect()
    }

    /// Shows the request, unless it has its answer already.
    pub(crate) fn announce_approval(&mut self, id: &ApprovalId) {
        let status = self.approvals.pending().find(|status| status.id == *id).cloned();
        status.into_iter().for_each(|status| self.emit(Event::Approval(status.into())));
    }

    /// Says whether `id` was pending here. The first answer stands.
    pub(crate) fn answer_approval(
        &mut self,
        id: &ApprovalId,
        answer: Approval,
    ) -> Result<bool, Error> {
        let Some(index) = self.approvals.position(id) else { return Ok(false) };
        self.refuse_if_closing()?;
        let status = &mut self.approvals.asked[index].status;
        if !status.is_pending() {
            return Ok(false);
        }
        status.set_answer(answer);
        let event = Event::Approval(status.clone().into());
        self.emit(event);
        Ok(true)
    }

    pub(crate) fn answer_to(&self, id: &ApprovalId) -> Option<Approval> {
        self.approvals.asked[self.approvals.position(id)?].status.answer()
    }

    /// The call has its answer, or was cancelled. A suspend leaves a stored approval as it is.
    pub(crate) fn approval_ended(&mut self, id: &ApprovalId) {
        let Some(index) = self.approvals.position(id) else { return };
        if self.approvals.asked[index].is_durable && self.setup.suspension.has_begun() {
            return;
        }
        let mut status = self.approvals.asked.remove(index).status;
        if status.is_pending() {
            status.state = ApprovalState::Withdrawn;
            self.emit(Event::Approval(status.into()));
        }
    }

    /// A turn has ended without making these calls again, so nothing will.
    pub(super) fn withdraw_unclaimed_approvals(&mut self) {
        let unclaimed = self.approvals.asked.iter().filter(|asked| !asked.has_waiter);
        for id in unclaimed.map(|asked| asked.status.id.clone()).collect::<Vec<_>>() {
            self.approval_ended(&id);
        }
    }
}
