//! Floor 9: the agent loop. It uses only the public API, and a test compiles it outside the crate.

mod chat;
mod checkpoint;
mod compaction;
mod error;
mod history;
mod hooks;
mod model;
mod recap;
mod request;
mod size;
mod summary;
mod turn;
mod typed;

use std::sync::Arc;

use async_trait::async_trait;
use tracing::Instrument;

pub use self::error::{ModelError, ModelErrorKind};
use self::history::History;
pub use self::model::{Model, ModelReply};
pub use self::request::ModelRequest;
use self::size::Gauge;
use self::turn::Turn;
use crate::{Backend, Link, Terminal};

/// The agent loop: a [`Backend`] that calls a [`Model`] and runs the tools that it asks for.
///
/// When the conversation nears a [known size](Model::context_size), or
/// [overflows](ModelErrorKind::ContextOverflow), the agent compacts it. The model then sees the
/// first and the latest prompt, the live jobs, the pending wakes, a summary and the recent messages.
#[derive(Clone)]
#[must_use]
pub struct Agent {
    model: Arc<dyn crate::Model>,
    system: Option<String>,
    window: usize,
    context: Option<u64>,
}

impl Agent {
    /// An agent that shows `model` the whole conversation, for as long as it fits.
    pub fn new(model: impl crate::Model) -> Self {
        Self { model: Arc::new(model), system: None, window: usize::MAX, context: None }
    }

    /// Opens the system prompt with `text`.
    pub fn system(mut self, text: impl Into<String>) -> Self {
        self.system = Some(text.into());
        self
    }

    /// Keeps in view, and in memory, only about the last `messages`. The store keeps them all.
    ///
    /// If the latest prompt is not among them, one more message restates the task and the live jobs.
    pub fn window(mut self, messages: usize) -> Self {
        self.window = messages;
        self
    }

    /// Sets the context size in tokens that decides when to compact, in place of the [model's
    /// own](Model::context_size).
    pub fn context_size(mut self, tokens: u64) -> Self {
        self.context = Some(tokens);
        self
    }
}

#[async_trait]
impl Backend for Agent {
    async fn run(&self, link: Link) -> anyhow::Result<()> {
        let mut history = History::load(&link, self.window).await?;
        let mut gauge = Gauge::new(self.context.or_else(|| self.model.context_size()));
        loop {
            link.wait_for_input().await;
            link.turn_started();
            let turn = link
                .scope()
                .scoped("turn", async |scope| {
                    let (history, gauge) = (&mut history, &mut gauge);
                    let turn = Turn {
                        agent: self,
                        link: &link,
                        scope: &scope,
                        history,
                        gauge,
                        misfits: 0,
                    }
                    .run()
                    .await;
                    if turn.is_err() && link.scope().is_closing() {
                        // The interrupt is on its way, and a refusal must not overtake it.
                        std::future::pending::<()>().await;
                    }
                    Ok(turn?)
                })
                .instrument(link.span())
                .await;
            link.turn_ended(turn.clone().unwrap_or_else(|cause| Terminal::error(cause.summary())))
                .await;
            // After a limit or a failure of the store, no answer may settle.
            turn?;
            link.idle();
        }
    }

    fn reads_images(&self) -> bool {
        self.model.reads_images()
    }

    fn lacks_price(&self) -> bool {
        self.model.lacks_price()
    }

    fn gives_typed_answers(&self) -> bool {
        true
    }

    fn reads_conversation(&self) -> bool {
        true
    }
}

impl std::fmt::Debug for Agent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Agent").finish_non_exhaustive()
    }
}
