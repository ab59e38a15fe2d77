use crate::{Error, ErrorCode, Link, Message, ToolResult, ToolUse};

const CUT_OFF: &str = "this call was cut off before it returned, and may have had some effect; \
    a job that it started is announced separately";

/// The conversation in the shape that providers accept.
pub(super) struct History {
    messages: Vec<Message>,
    window: usize,
}

impl History {
    /// Loads it, and answers any call that an interrupt or a crash left without a result.
    pub(super) async fn load(link: &Link, window: usize) -> Result<Self, Error> {
        // Further back than the window, so that the last reply's calls are in view.
        const CALLS: usize = 1024;
        let mut history = Self { messages: Vec::new(), window };
        for message in link.session().last_messages(window.saturating_add(CALLS)).await? {
            history.push(message);
        }
        for call in history.unanswered() {
            let result = ToolResult::from(Error::new(ErrorCode::Cancelled, CUT_OFF));
            history.push(link.record(Message::tool_result(&call, result.output, true)).await?);
        }
        Ok(history)
    }

    pub(super) fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Results are stored as they come, and kept here in the order of their calls.
    pub(super) fn push(&mut self, message: Message) {
        let is_user = matches!(message, Message::User { .. });
        if !is_user && self.messages.is_empty() {
            return;
        }
        self.messages.push(message);
        if is_user {
            return self.slide();
        }
        let Some(reply) = self.last_reply() else { return };
        let (before, results) = self.messages.split_at_mut(reply + 1);
        if let Message::Assistant { calls, .. } = &before[reply] {
            results
                .sort_by_cached_key(|result| calls.iter().position(|call| answers(result, call)));
        }
    }

    /// Cuts only before a user message, which parts no call from its result.
    fn slide(&mut self) {
        let excess = self.messages.len().saturating_sub(self.window.max(1));
        let cut = self.messages[excess..]
            .iter()
            .position(|message| matches!(message, Message::User { .. }));
        self.messages.drain(..cut.map_or(0, |cut| excess + cut));
    }

    /// The place of the last message that is not a tool's result.
    fn last_reply(&self) -> Option<usize> {
        self.messages.iter().rposition(|message| !matches!(message, Message::ToolResult { .. }))
    }

    fn unanswered(&self) -> Vec<ToolUse> {
        let [Message::Assistant { calls, .. }, results @ ..] =
            &self.messages[self.last_reply().unwrap_or(0)..]
        else {
            return Vec::new();
        };
        calls
            .iter()
            .filter(|call| !results.iter().any(|result| answers(result, call)))
            .cloned()
            .collect()
    }
}

fn answers(result: &Message, request: &ToolUse) -> bool {
    matches!(result, Message::ToolResult { call, .. } if *call == request.id)
}
