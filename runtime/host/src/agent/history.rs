//! The part of the conversation that the model sees, in the shape that providers accept.

use super::checkpoint::Checkpoint;
use super::recap::Recap;
use super::size;
use crate::{Error, ErrorCode, Link, Message, Session, ToolResult, ToolUse};

const CUT_OFF: &str = "this call was cut off before it returned, and may have had some effect; \
    a job that it started is announced separately";
/// The room for a recap where only a window limits the view.
const WINDOW_ROOM: usize = 256 << 10;

pub(super) struct History {
    /// The recap's message if there is one, and then the stored messages from `start` on.
    view: Vec<Message>,
    has_recap: bool,
    start: u64,
    recap: Recap,
    /// The stored messages from this number up to `start` were never loaded.
    unread: Option<u64>,
    window: usize,
    /// How many messages of the view have been measured, and their size.
    measured: (usize, usize),
    /// The last answer since the last prompt.
    answer: Option<String>,
}

impl History {
    /// Loads it, and answers any call that an interrupt or a crash left without a result. One
    /// that still awaits its approval is left for the next turn.
    pub(super) async fn load(link: &Link, window: usize) -> Result<Self, Error> {
        // Further back than the window, so that the last reply's calls are in view.
        const CALLS: usize = 1024;
        let length = link.session().message_count();
        let checkpoint = if length > 0 { Checkpoint::load(link).await? } else { None };
        let (compacted, recap, shown) = match checkpoint.filter(|it| it.start <= length) {
            Some(Checkpoint { start, recap, shown, .. }) => (start, recap, Some(shown)),
            None => Default::default(),
        };
        let start = compacted.max(length.saturating_sub(window.saturating_add(CALLS) as u64));
        let mut history = Self {
            has_recap: shown.is_some(),
            view: shown.into_iter().collect(),
            start,
            recap,
            unread: (start > compacted).then_some(compacted),
            window: window.max(1),
            measured: (0, 0),
            answer: None,
        };
        for message in link.session().messages_from(start).await? {
            if history.kept().is_empty() && is_result(&message) {
                history.start += 1;
            } else {
                history.push(message);
            }
        }
        for call in history.unanswered().into_iter().filter(|call| !link.awaits_approval(call)) {
            let result = ToolResult::from(cut_off(link.session()));
            history.push(link.record(Message::tool_result(&call, result.output, true)).await?);
        }
        Ok(history)
    }

    /// All that the model sees.
    pub(super) fn view(&self) -> &[Message] {
        &self.view
    }

    /// The view without the recap.
    pub(super) fn kept(&self) -> &[Message] {
        &self.view[usize::from(self.has_recap)..]
    }

    /// Changes only what the model sees.
    pub(super) fn kept_mut(&mut self) -> &mut [Message] {
        self.measured = (0, 0);
        &mut self.view[usize::from(self.has_recap)..]
    }

    pub(super) fn earlier_answer(&self) -> Option<&str> {
        self.answer.as_deref()
    }

    /// The size of the view. Call it only while no call awaits its result.
    pub(super) fn bytes(&mut self) -> usize {
        let (count, bytes) = self.measured;
        let added: usize = self.view[count..].iter().map(size::of_message).sum();
        self.measured = (self.view.len(), bytes + added);
        self.measured.1
    }

    /// Results are stored as they come, and kept here in the order of their calls.
    pub(super) fn push(&mut self, message: Message) {
        match &message {
            Message::Assistant { text, calls, .. } if calls.is_empty() => {
                self.answer = Some(text.clone()).filter(|text| !text.trim().is_empty());
            }
            other if other.prompt().is_some() => self.answer = None,
            _ => {}
        }
        self.view.push(message);
        let Some(reply) = last_step(&self.view) else { return };
        let (before, results) = self.view.split_at_mut(reply + 1);
        if let Message::Assistant { calls, .. } = &before[reply] {
            results
                .sort_by_cached_key(|result| calls.iter().position(|call| answers(result, call)));
        }
    }

    /// Drops what has left the window. If the latest prompt has, a recap restates the task.
    pub(super) async fn slide(&mut self, session: &Session) -> Result<(), Error> {
        let kept = self.kept();
        let excess = kept.len().saturating_sub(self.window);
        if excess == 0 {
            return Ok(());
        }
        let first =
            |fits: fn(&Message) -> bool| Some(excess + kept[excess..].iter().position(fits)?);
        let has_task = first(|message| message.prompt().is_some()).is_some();
        let cut = match has_task {
            true => first(|message| matches!(message, Message::User { .. })),
            false => first(|message| !is_result(message)).or(last_step(kept)),
        };
        let cut = cut.unwrap_or(0);
        if has_task && self.recap.summary.is_empty() && self.unread.is_some() {
            self.cut(cut, self.recap.clone(), None);
            return Ok(());
        }
        let recap = self.recap_before(session, cut).await?;
        let needs_recap = !has_task || !recap.summary.is_empty();
        let shown = needs_recap.then(|| recap.message(session, &self.kept()[cut..], WINDOW_ROOM));
        self.cut(cut, recap, shown);
        Ok(())
    }

    /// The recap as it will be once the first `count` kept messages are gone, less their summary.
    pub(super) async fn recap_before(
        &mut self,
        session: &Session,
        count: usize,
    ) -> Result<Recap, Error> {
        if let Some(from) = self.unread {
            let mut unread = session.messages_from(from).await?;
            unread.truncate((self.start - from) as usize);
            self.recap.note_prompts(&unread);
            self.unread = None;
        }
        let mut recap = self.recap.clone();
        recap.note_prompts(&self.kept()[..count]);
        Ok(recap)
    }

    /// Replaces the first `count` kept messages with `recap`, also for later runs.
    pub(super) async fn compact(
        &mut self,
        link: &Link,
        count: usize,
        recap: Recap,
        room: usize,
    ) -> Result<(), Error> {
        let shown = recap.message(link.session(), &self.kept()[count..], room);
        let checkpoint = Checkpoint::new(self.start + count as u64, recap, shown);
        checkpoint.save(link).await?;
        self.cut(count, checkpoint.recap, Some(checkpoint.shown));
        Ok(())
    }

    fn cut(&mut self, count: usize, recap: Recap, shown: Option<Message>) {
        let end = usize::from(self.has_recap) + count;
        self.has_recap = shown.is_some();
        self.view.splice(..end, shown);
        self.start += count as u64;
        self.recap = recap;
        self.measured = (0, 0);
    }

    pub(super) fn unanswered(&self) -> Vec<ToolUse> {
        let [Message::Assistant { calls, .. }, results @ ..] =
            &self.view[last_step(&self.view).unwrap_or(0)..]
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

/// Names the running jobs, so that the model does not start one of them again.
fn cut_off(session: &Session) -> Error {
    let jobs = session.live_jobs().into_iter().filter(|job| !job.state().has_ended());
    let running: Vec<_> = jobs.take(32).map(|job| job.id().to_string()).collect();
    let note = if running.is_empty() { "" } else { "; still running: " };
    Error::new(ErrorCode::Cancelled, format!("{CUT_OFF}{note}{}", running.join(", ")))
}

/// A cut before any other message parts no call from its result.
pub(super) fn is_result(message: &Message) -> bool {
    matches!(message, Message::ToolResult { .. })
}

/// The place of the last message that is not a tool's result.
pub(super) fn last_step(messages: &[Message]) -> Option<usize> {
    messages.iter().rposition(|message| !is_result(message))
}

fn answers(result: &Message, request: &ToolUse) -> bool {
    matches!(result, Message::ToolResult { call, .. } if *call == request.id)
}
