use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use genai::ServiceTarget;
use genai::chat::ChatOptions;
use scopetree_host::{Model, ModelReply, ModelRequest, async_trait};

use crate::provider::Provider;
use crate::retry::{Backoff, Next};
use crate::{BuildError, LlmBuilder, conversation, reply};

/// A model behind Anthropic's Messages API or OpenAI's Chat Completions API.
///
/// Text is streamed as it arrives. A busy or failing server is retried, as long as none of the
/// reply has been shown. A reply that is incomplete for any reason is an error.
/// Clones share their connections.
#[derive(Clone)]
pub struct Llm {
    pub(crate) provider: Provider,
    /// `PROVIDER::NAME`.
    pub(crate) model: String,
    /// The base URL without its query, which may hold a secret.
    pub(crate) address: String,
    pub(crate) key: String,
    pub(crate) client: genai::Client,
    pub(crate) target: ServiceTarget,
    pub(crate) options: ChatOptions,
    pub(crate) retries: u32,
    pub(crate) first_backoff: Duration,
    pub(crate) stall_timeout: Duration,
    /// Tells an outage, which is worth waiting for, from a wrong address.
    pub(crate) has_answered: Arc<AtomicBool>,
}

impl Llm {
    /// `anthropic::NAME` or `openai::NAME`, with the key from the provider's usual variable.
    pub fn new(model: impl Into<String>) -> Result<Self, BuildError> {
        Self::builder(model).build()
    }

    /// Like [`new`](Self::new), with options.
    pub fn builder(model: impl Into<String>) -> LlmBuilder {
        LlmBuilder::new(model.into())
    }
}

#[async_trait]
impl Model for Llm {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        let mut backoff = Backoff::new(self.retries, self.first_backoff);
        loop {
            let chat = conversation::chat_request(self, request);
            let failure = match reply::receive(self, chat, request).await {
                Ok(reply) => {
                    self.has_answered.store(true, Ordering::Relaxed);
                    return Ok(reply);
                }
                Err(failure) => failure,
            };
            let message = failure.message;
            match backoff.next(failure.retry, self.has_answered.load(Ordering::Relaxed)) {
                Next::GiveUp(note) => anyhow::bail!("{message}{note}"),
                Next::Wait(delay, note) => {
                    request.warn(&format!("{message}{note}")).await;
                    tokio::time::sleep(delay).await;
                }
            }
        }
    }
}

impl fmt::Debug for Llm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Llm")
            .field("model", &self.model)
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}
