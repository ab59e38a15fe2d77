use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use scopetree_host::{Model, ModelError, ModelErrorKind, ModelReply, ModelRequest, async_trait};
use serde_json::{Map, Value};

use crate::catalogue::{self, Facts};
use crate::codec::Codec;
use crate::endpoint::Endpoint;
use crate::failure::{Failure, Remedy};
use crate::format::Format;
use crate::request::{self, Omit};
use crate::retry::{Backoff, Next};
use crate::{BuildError, LlmBuilder, Price, reply};

/// The Messages API needs a limit, also for a model that the catalogue does not list.
const UNLISTED_MAX_TOKENS: u32 = 64_000;

/// A model behind Anthropic's Messages API, or OpenAI's Responses or Chat Completions API.
///
/// Text is streamed as it arrives. A busy server and a broken stream are retried. Any other reply
/// that is incomplete is an error. Clones share their connections.
#[derive(Clone)]
pub struct Llm(pub(crate) Arc<Settings>);

pub(crate) struct Settings {
    /// `PROVIDER::NAME`.
    pub(crate) model: String,
    pub(crate) name: String,
    pub(crate) endpoint: Endpoint,
    pub(crate) codec: Codec,
    /// The first look at the catalogue takes milliseconds, which a model that is never used is spared.
    pub(crate) facts: OnceLock<Facts>,
    /// These three are as they were set, and not the catalogue's.
    pub(crate) max_tokens: Option<u32>,
    pub(crate) context: Option<u64>,
    pub(crate) price: Option<Price>,
    pub(crate) body: Map<String, Value>,
    pub(crate) retries: u32,
    pub(crate) first_backoff: Duration,
    pub(crate) stall_timeout: Duration,
    /// Tells an outage, which is worth waiting for, from a wrong address.
    pub(crate) has_answered: AtomicBool,
}

impl Settings {
    pub(crate) fn facts(&self) -> &Facts {
        let Endpoint { format, url, .. } = &self.endpoint;
        self.facts.get_or_init(|| catalogue::facts(*format, url, &self.name))
    }

    /// Only Anthropic's format must have one.
    pub(crate) fn reply_limit(&self) -> Option<u32> {
        let listed =
            || self.facts().max_tokens.unwrap_or_else(|| unlisted_max_tokens(self.context));
        self.max_tokens.or_else(|| (self.endpoint.format == Format::Messages).then(listed))
    }
}

/// Some servers refuse a request whose prompt and limit together exceed the context. Compaction
/// keeps a fifth of it free.
fn unlisted_max_tokens(context: Option<u64>) -> u32 {
    let free = context.and_then(|tokens| u32::try_from(tokens.div_ceil(5)).ok());
    free.map_or(UNLISTED_MAX_TOKENS, |free| free.min(UNLISTED_MAX_TOKENS))
}

impl Llm {
    /// `anthropic::NAME`, `openai::NAME` or `openai-responses::NAME`, with the key from the
    /// provider's usual variable.
    pub fn new(model: impl Into<String>) -> Result<Self, BuildError> {
        Self::builder(model).build()
    }

    /// Like [`new`](Self::new), with options.
    pub fn builder(model: impl Into<String>) -> LlmBuilder {
        LlmBuilder::new(model.into())
    }

    /// The price that was set, or else the catalogue's.
    pub fn price(&self) -> Option<Price> {
        self.0.price.or(self.0.facts().price)
    }
}

#[async_trait]
impl Model for Llm {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        let settings = &*self.0;
        let mut backoff = Backoff::new(settings.retries, settings.first_backoff);
        let mut omit = Omit::default();
        let mut was_empty = false;
        loop {
            let prepared = request::prepare(settings, request, omit).await?;
            let sent = prepared.sent;
            let Failure { message, retry, remedy } =
                match reply::receive(settings, prepared, request).await {
                    Ok(reply) => return Ok(reply),
                    Err(failure) => failure,
                };
            let (delay, note) = match remedy {
                Some(Remedy::Report(ModelErrorKind::Empty)) if !was_empty => {
                    was_empty = true;
                    (Duration::ZERO, " (asking once more)".to_owned())
                }
                Some(Remedy::Report(kind)) => return Err(ModelError::new(kind, message).into()),
                Some(Remedy::Compact(size)) => {
                    let error = ModelError::new(ModelErrorKind::ContextOverflow, message);
                    return Err(error.with_context_size(size).into());
                }
                Some(Remedy::OmitReasoning) if sent.has_reasoning => {
                    omit.reasoning = true;
                    (Duration::ZERO, " (retrying without the earlier reasoning)".to_owned())
                }
                Some(Remedy::OmitImages) if sent.has_images => {
                    omit.images = true;
                    (Duration::ZERO, " (retrying without the images)".to_owned())
                }
                _ => match backoff.next(retry, settings.has_answered.load(Ordering::Relaxed)) {
                    Next::GiveUp(note) => anyhow::bail!("{message}{note}"),
                    Next::Wait(delay, note) => (delay, note),
                },
            };
            request.report_retry(&format!("{message}{note}")).await;
            tokio::time::sleep(delay).await;
        }
    }

    fn qualified_name(&self) -> Option<&str> {
        Some(&self.0.model)
    }

    fn context_size(&self) -> Option<u64> {
        self.0.context.or(self.0.facts().context)
    }

    fn reads_images(&self) -> bool {
        self.0.codec.reads_images()
    }

    fn lacks_price(&self) -> bool {
        self.price().is_none()
    }
}

impl fmt::Debug for Llm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Llm")
            .field("model", &self.0.model)
            .field("address", &self.0.endpoint.address)
            .finish_non_exhaustive()
    }
}
