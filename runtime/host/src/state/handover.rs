//! Passing a session from a host that is suspended, or has died, to the next one.

use super::State;
use crate::data::Message;
use crate::store::own_values::Presence;

#[derive(Default)]
pub(super) struct Handover {
    /// The conversation has input that no turn has finished with.
    in_turn: bool,
    length: u64,
    given_up_at: Option<u64>,
    /// An earlier host left the session open, and nobody has asked this one to carry on.
    was_left_open: bool,
    /// It has been opened completely. One whose resume fails is still left open.
    opened: bool,
    closed: bool,
    /// Its last transaction, which frees it in the store, has begun.
    pub(super) is_released: bool,
    /// A suspend waits for the running step to end, and no other starts.
    pub(super) winds_up: bool,
    /// The prompts of the last message that had any. The store may have it and not have said so.
    pub(super) last_taken: Vec<u64>,
    /// The backend waits for a next step, which it will not get.
    is_parked: bool,
}

impl Handover {
    /// Starts from a conversation of `length` messages. Its `last` matters only if it was left open.
    pub(super) fn restore(
        &mut self,
        stored: Option<Presence>,
        length: u64,
        last: Option<&Message>,
    ) {
        self.was_left_open = stored.is_some();
        self.length = length;
        self.given_up_at = stored.map_or(Some(length), |presence| presence.given_up_at);
        self.in_turn = self.given_up_at != Some(length) && last.is_some_and(calls_for_reply);
    }

    pub(super) fn presence(&self) -> Option<Presence> {
        (!self.closed).then_some(Presence { given_up_at: self.given_up_at })
    }

    pub(super) fn message_stored(&mut self, message: &Message) {
        self.length += 1;
        self.in_turn = calls_for_reply(message);
    }

    pub(super) fn closed_on_purpose(&mut self) {
        self.closed = self.opened || !self.was_left_open;
    }
}

fn calls_for_reply(message: &Message) -> bool {
    !matches!(message, Message::Assistant { calls, .. } if calls.is_empty())
}

impl State {
    pub(crate) fn opened(&mut self) {
        self.handover.opened = true;
    }

    pub(crate) fn was_opened(&self) -> bool {
        self.handover.opened && !self.is_closing()
    }

    /// A turn is over, however it ended. One that a suspend cut off is left for the next host.
    pub(super) fn close_turn(&mut self) {
        if !self.setup.suspension.has_begun() && std::mem::take(&mut self.handover.in_turn) {
            self.handover.given_up_at = Some(self.handover.length);
        }
    }

    /// Gives a turn to what the earlier host left unanswered. Says whether it had left the session.
    pub(crate) fn carry_on(&mut self) -> bool {
        if !std::mem::take(&mut self.handover.was_left_open) {
            return false;
        }
        self.paused = false;
        self.inbox.resumes_turn |= self.handover.in_turn && !self.turn.running;
        self.inbox.hasten_notices();
        true
    }

    pub(crate) fn wind_up(&mut self) {
        self.handover.winds_up = true;
    }

    pub(crate) fn winds_up(&self) -> bool {
        self.handover.winds_up
    }

    /// Says whether the backend must wait here, since the host is about to be suspended.
    pub(crate) fn park(&mut self) -> bool {
        self.handover.is_parked = self.handover.winds_up;
        self.handover.is_parked
    }

    /// Whether a suspend would now cut off nothing but waits, which the next host can take up.
    pub(crate) fn is_at_rest(&self) -> bool {
        let calls = self.approvals.calls.len() + self.outside_calls;
        let awaited = self.jobs.live.iter().filter(|job| job.is_watched() && job.is_recoverable());
        let waits = self.approvals.waiting() + awaited.count();
        let asks_model =
            self.turn.running && !self.handover.is_parked && self.approvals.calls.is_empty();
        self.is_closed() || !asks_model && calls <= waits
    }
}
