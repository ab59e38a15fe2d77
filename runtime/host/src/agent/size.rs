//! Whether a conversation fits the context. Sizes are in bytes, and no tokenizer is needed.

use std::borrow::Cow;

use crate::{Message, ToolSpec, brief};

const BYTES_PER_TOKEN: f64 = 4.0;
/// How full a request may make the context. The rest is for the reply, and for the estimate's error.
const FULL: f64 = 0.8;
/// An image at the largest size that providers read, about 1,600 tokens.
pub(super) const IMAGE_BYTES: usize = 6400;
/// The role, the id and the punctuation around a message, a call or a tool.
const FRAME_BYTES: usize = 80;
/// With less room than this, compaction could keep nothing of use.
const LEAST_ROOM: usize = 2048;
/// An overflow of a smaller request is taken to have had another cause than the context's size.
const LEAST_CONTEXT_BYTES: usize = 16 << 10;
/// What any model is taken to have room for.
const UNPROVEN_ROOM: usize = 12 << 10;

/// The context's size, and how densely this conversation's text makes tokens.
pub(super) struct Gauge {
    context: Option<u64>,
    /// Whether `context` is more than a guess from an overflow.
    is_stated: bool,
    bytes_per_token: f64,
    largest_accepted: usize,
    has_warned: bool,
}

impl Gauge {
    pub(super) fn new(context: Option<u64>) -> Self {
        // Cautious until the first reply has said how many tokens its request had.
        let bytes_per_token = 3.0;
        let is_stated = context.is_some();
        Self { context, is_stated, bytes_per_token, largest_accepted: 0, has_warned: false }
    }

    pub(super) fn tokens(&self, bytes: usize) -> u64 {
        (bytes as f64 / self.bytes_per_token) as u64
    }

    /// How large the messages may be beside `fixed` bytes, if the context's size is known.
    pub(super) fn room(&self, fixed: usize) -> Option<usize> {
        let bytes = self.context? as f64 * FULL * self.bytes_per_token;
        Some((bytes as usize).saturating_sub(fixed).max(LEAST_ROOM))
    }

    /// A warning, the first time that a request of `bytes` is sure to exceed a stated size.
    pub(super) fn excess(&mut self, bytes: usize) -> Option<String> {
        let least = (bytes as f64 / BYTES_PER_TOKEN) as u64;
        let context = self.context.filter(|context| self.is_stated && least > *context)?;
        (!std::mem::replace(&mut self.has_warned, true)).then(|| {
            format!(
                "the prompt, instructions and tools take about {least} tokens, over the context \
                 size of {context}; they are sent whole"
            )
        })
    }

    /// The provider has taken a request of `bytes`, and counted `tokens` in it.
    pub(super) fn accepted(&mut self, bytes: usize, tokens: u64) {
        self.largest_accepted = self.largest_accepted.max(bytes);
        if tokens > 0 {
            self.bytes_per_token = (bytes as f64 / tokens as f64).clamp(1.0, BYTES_PER_TOKEN);
        }
    }

    /// The provider has refused a request of `bytes`, and may have stated the context's size.
    pub(super) fn overflowed(&mut self, bytes: usize, stated: Option<u64>) {
        let guess =
            Some(self.tokens(bytes)).filter(|_| !self.is_stated && bytes >= LEAST_CONTEXT_BYTES);
        self.context = self.context.into_iter().chain(stated.or(guess)).min();
        self.is_stated |= stated.is_some();
    }

    /// The room for the one retry after `refused` bytes of messages overflowed.
    ///
    /// Unless the overflow stated a size, only what the provider has taken before is sure to fit.
    pub(super) fn room_for_retry(
        &self,
        fixed: usize,
        refused: usize,
        stated: Option<u64>,
    ) -> usize {
        let proven = self.largest_accepted.saturating_sub(fixed).max(UNPROVEN_ROOM);
        let limits = self.room(fixed).into_iter().chain(stated.is_none().then_some(proven));
        limits.fold(refused * 3 / 4, usize::min).max(LEAST_ROOM)
    }
}

pub(super) fn of_preamble(system: &str, tools: &[ToolSpec]) -> usize {
    let of_tool = |tool: &ToolSpec| {
        FRAME_BYTES + tool.name.len() + tool.description.len() + tool.input_schema.to_string().len()
    };
    system.len() + tools.iter().map(of_tool).sum::<usize>()
}

/// As a model reads it.
pub(super) fn of_message(message: &Message) -> usize {
    let body = match message {
        Message::ToolResult { tool, output, is_error, .. } => {
            brief::result(tool, output, *is_error).len()
        }
        Message::Assistant { text, calls, provider_data, .. } => {
            let calls = calls.iter().map(|call| FRAME_BYTES + call.input.to_string().len());
            // Reasoning takes room too. Much of what is stored of it is signatures and encoding.
            let reasoning = provider_data.as_ref().map_or(0, |data| data.to_string().len() / 2);
            text.len() + calls.sum::<usize>() + reasoning
        }
        other => other.text().map_or(0, str::len),
    };
    FRAME_BYTES + body + message.images().len() * IMAGE_BYTES
}

/// `text`, or its start and its end in about `max_bytes`.
pub(super) fn shorten(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() <= max_bytes {
        return text.into();
    }
    let half = max_bytes.saturating_sub(48) / 2;
    let (start, end) = (text.floor_char_boundary(half), text.ceil_char_boundary(text.len() - half));
    let gap = end - start;
    format!("{}[… {gap} bytes left out to save room …]{}", &text[..start], &text[end..]).into()
}
