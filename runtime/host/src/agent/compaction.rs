//! Making the view fit: which messages go, and what becomes of a last step that is too large.

use serde_json::json;

use super::history::{is_result, last_step};
use super::size::{self, Gauge, shorten};
use super::turn::{Stop, Turn};
use crate::{Event, Message, brief};

/// The most that is kept word for word, unless the last step alone is larger.
const RECENT_BYTES: usize = 80 << 10;
/// Enough for a notice's job and state, or a result's first and last line.
const LEAST_PART_BYTES: usize = 400;
/// A summary request can show that the context is smaller than was thought, and so need another.
const ROUNDS: usize = 3;

impl Turn<'_> {
    /// Brings the view well under its room, beside `fixed` bytes. Returns whether it has changed.
    pub(super) async fn compact(
        &mut self,
        fixed: usize,
        room_by: impl Fn(&Gauge) -> usize,
    ) -> Result<bool, Stop> {
        let mut room = room_by(self.gauge);
        let before = self.history.bytes();
        let tokens_before = self.gauge.tokens(fixed + before);
        let mut has_changed = false;
        for _ in 0..ROUNDS {
            has_changed |= shrink_last_step(self.history.kept_mut(), room / 2);
            let count = count_to_drop(self.history.kept(), room);
            if count == 0 {
                break;
            }
            let mut recap = self.history.recap_before(self.link.session(), count).await?;
            self.update_recap(&mut recap, count, fixed + room).await?;
            room = room_by(self.gauge);
            self.history.compact(self.link, count, recap, room).await?;
            has_changed = true;
            if self.history.bytes() <= room {
                break;
            }
        }
        if has_changed {
            let tokens_after = self.gauge.tokens(fixed + self.history.bytes());
            let session = self.link.session().id();
            self.link.emit(Event::compacted(session, tokens_before, tokens_after)).await;
        }
        Ok(has_changed)
    }
}

/// How many of `messages` to summarise. The last step stays, unless it cannot fit and is no prompt.
fn count_to_drop(messages: &[Message], room: usize) -> usize {
    let Some(last) = last_step(messages) else { return 0 };
    let mut bytes: usize = messages[last..].iter().map(size::of_message).sum();
    if bytes > room * 3 / 4 && messages[last].prompt().is_none() {
        return messages.len();
    }
    let mut count = last;
    for (place, message) in messages[..last].iter().enumerate().rev() {
        bytes += size::of_message(message);
        if bytes > (room / 4).min(RECENT_BYTES) {
            return count;
        }
        if !is_result(message) {
            count = place;
        }
    }
    // All of it seems to fit, and yet it was too much.
    last
}

/// Shortens the last step's results or notices evenly until it fits `max_bytes`, if that can be
/// done. A prompt is never shortened, since an answer to a part of it would pass for the whole.
fn shrink_last_step(messages: &mut [Message], max_bytes: usize) -> bool {
    let Some(last) = last_step(messages) else { return false };
    let step = &mut messages[last..];
    let size_of = |step: &[Message]| step.iter().map(size::of_message).sum::<usize>();
    let before = size_of(step);
    if before <= max_bytes {
        return false;
    }
    let mut part_bytes = max_bytes;
    let shrunk = loop {
        let shrunk: Vec<_> = step.iter().map(|message| shrink(message, part_bytes)).collect();
        part_bytes = part_bytes * 3 / 4;
        if size_of(&shrunk) <= max_bytes || part_bytes < LEAST_PART_BYTES {
            break shrunk;
        }
    };
    step.clone_from_slice(&shrunk);
    size_of(step) < before
}

fn shrink(message: &Message, part_bytes: usize) -> Message {
    let mut shrunk = message.clone();
    let prompt_bytes = message.prompt().map_or(0, str::len);
    match &mut shrunk {
        Message::ToolResult { tool, output, is_error, .. } => {
            let brief = brief::result(tool, output, *is_error);
            if brief.len() > part_bytes {
                *output = json!({ "text": shorten(&brief, part_bytes) });
                if let images @ [_, ..] = &message.images()[..] {
                    output["images"] = json!(images);
                }
            }
        }
        Message::User { text, host_bytes, .. } => {
            let (notices, prompt) = text.split_at(text.len() - prompt_bytes);
            let notices: Vec<_> =
                notices.split("\n\n").map(|one| shorten(one, part_bytes)).collect();
            let notices = notices.join("\n\n");
            *host_bytes = notices.len();
            *text = notices + prompt;
        }
        _ => {}
    }
    shrunk
}
