//! What a subagent has said so far, for a parent that gets no final answer from it.

use crate::base::SessionId;
use crate::data::{Event, Message};

/// The latest so many bytes are kept, which fit a notice and the brief form of a result.
const KEPT_BYTES: usize = 12 << 10;

#[derive(Default)]
pub(super) struct Findings {
    earlier: String,
    /// The reply that is arriving, which a retry makes void.
    current: String,
}

impl Findings {
    pub(super) fn of(messages: &[Message]) -> Self {
        let mut findings = Self::default();
        for message in messages {
            if let Message::Assistant { text, .. } = message {
                append(&mut findings.current, text);
                findings.end_reply();
            }
        }
        findings
    }

    /// Takes in an event of the subagent `own`, or of one under it.
    pub(super) fn note(&mut self, own: &SessionId, event: &Event) {
        match event {
            Event::Text { session, text } if session == own => append(&mut self.current, text),
            Event::Retry { session, .. } if session == own => self.current.clear(),
            Event::ToolCall { session, .. } if session == own => self.end_reply(),
            Event::Held { .. } => self.end_reply(),
            _ => {}
        }
    }

    pub(super) fn report(&self) -> Option<String> {
        let mut said = self.earlier.clone();
        append(&mut said, &self.current);
        let said = said.trim();
        (!said.is_empty()).then(|| format!("It gave no final answer. It had said:\n{said}"))
    }

    fn end_reply(&mut self) {
        let reply = std::mem::take(&mut self.current);
        if !reply.trim().is_empty() {
            append(&mut self.earlier, &(reply + "\n\n"));
        }
    }
}

fn append(kept: &mut String, more: &str) {
    kept.push_str(more);
    if kept.len() > KEPT_BYTES {
        kept.replace_range(..kept.ceil_char_boundary(kept.len() - KEPT_BYTES * 3 / 4), "… ");
    }
}
