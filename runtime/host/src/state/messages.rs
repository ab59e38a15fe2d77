//! Plugins' messages in the inbox. One that starts a turn is owed that turn, like a prompt.

use super::State;
use super::hold::Signal;
use crate::base::Error;
use crate::data::{Event, PluginMessage, Terminal};

const MOST_WAITING: usize = 256;

#[derive(Default)]
pub(super) struct Messages {
    waiting: Vec<Waiting>,
}

struct Waiting {
    message: PluginMessage,
    starts_turn: bool,
    /// A turn has taken it, so the same words again are news.
    was_taken: bool,
}

impl Messages {
    pub(super) fn wants_turn(&self) -> bool {
        self.waiting.iter().any(|waiting| waiting.starts_turn)
    }

    pub(super) fn defer(&mut self) {
        self.waiting.iter_mut().for_each(|waiting| waiting.starts_turn = false);
    }

    /// All that wait. They stay until they are [stored](State::messages_stored).
    pub(super) fn reserve(&mut self) -> Vec<PluginMessage> {
        self.waiting.iter_mut().for_each(|waiting| waiting.was_taken = true);
        self.waiting.iter().map(|waiting| waiting.message.clone()).collect()
    }
}

impl State {
    pub(crate) fn add_plugin_message(
        &mut self,
        message: PluginMessage,
        starts_turn: bool,
    ) -> Result<(), Error> {
        self.refuse_if_closing()?;
        let waiting = &mut self.inbox.messages.waiting;
        if let Some(same) = waiting.iter_mut().find(|it| !it.was_taken && it.message == message) {
            same.starts_turn |= starts_turn;
        } else if waiting.len() < MOST_WAITING {
            waiting.push(Waiting { message, starts_turn, was_taken: false });
        } else {
            let advice = "wait for a turn to take them";
            return Err(Error::limit("waiting messages from plugins", MOST_WAITING, advice));
        }
        Ok(())
    }

    /// For an agent that lives elsewhere.
    pub(crate) fn take_plugin_messages(&mut self) -> Vec<PluginMessage> {
        let free = self.inbox.messages.waiting.extract_if(.., |waiting| !waiting.was_taken);
        free.map(|waiting| waiting.message).collect()
    }

    /// The messages that were last reserved are in the stored conversation.
    pub(super) fn messages_stored(&mut self, messages: &[PluginMessage]) {
        self.inbox.messages.waiting.retain(|waiting| !waiting.was_taken);
        for message in messages {
            self.emit(Event::PluginMessage(message.clone().into()));
        }
    }

    /// Ends the turn, unless its answer could be final. That is given back, for the hooks to see.
    pub(crate) fn end_turn_unless_final(&mut self, terminal: Terminal) -> Option<Terminal> {
        let goes_on = self.inbox.owes_turn() || !self.task_ids().is_empty();
        if terminal.is_error || terminal.blank || goes_on || self.is_halting() {
            self.turn_ended(terminal);
            return None;
        }
        Some(terminal)
    }

    /// Ends the turn, whose answer a plugin has turned down. The hold never sees that answer, so
    /// it cannot become the result, and starts no ceiling.
    pub(crate) fn answer_rejected(&mut self, terminal: &Terminal, message: PluginMessage) {
        self.note_end_of_turn(terminal);
        self.inbox.messages.waiting.push(Waiting { message, starts_turn: true, was_taken: false });
        self.signal(Signal::Owed);
    }

    /// Ends the turn, whose answer a hook has failed to judge, and so may not settle (rule 1).
    pub(crate) fn answer_unjudged(&mut self, terminal: Terminal, error: Error) {
        self.warn(error.to_string());
        self.turn_ended(terminal);
        self.end_query(error);
    }
}
