//! rig as a codec: it encodes requests and decodes events, and does no I/O.
//!
//! Its own HTTP layer has no bounds, so its transport here only hands over the encoded request,
//! and then yields the events that [`Decoder::feed`] is given.
#![allow(clippy::result_large_err, reason = "the error is rig's, and ends the call")]

use std::sync::Arc;

use futures::channel::mpsc;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use reqwest::Url;
use reqwest::header::HeaderMap;
use rig_core::ProviderError;
use rig_core::completion::{CompletionRequest, CompletionResponse, ReplayTarget};
use rig_core::driver::{Exchange, Model, Opened, Opening, Transport};
use rig_core::message::Origin;
use rig_core::operation::Completion;
use rig_core::providers::anthropic::wire::{self as anthropic, Messages, ToolInputStreaming};
use rig_core::providers::openai::OpenAIConfig;
use rig_core::providers::openai::responses_api::wire::Responses;
use rig_core::providers::openai::wire::Chat;
use rig_core::streaming::{CompletionStream, Item, StreamEvent};
use rig_core::wire::{Body, Encoded, Wire, WireFrame};

use crate::catalogue;
use crate::format::Format;

pub(crate) enum Codec {
    Messages(Messages),
    Chat(Chat),
    Responses(Responses),
}

pub(crate) struct Request {
    pub(crate) headers: HeaderMap,
    /// JSON.
    pub(crate) body: Vec<u8>,
}

impl Codec {
    pub(crate) fn new(format: Format, url: &Url, name: &str, key: &str) -> Self {
        let openai = || OpenAIConfig::with_key(catalogue::dialect(url), key);
        match format {
            Format::Chat => Self::Chat(Chat::new(openai(), name)),
            Format::Responses => Self::Responses(Responses::new(openai(), name)),
            Format::Messages => {
                // Under Anthropic's own name, rig would turn on a beta that gateways refuse.
                let mut dialect = anthropic::Dialect { name: "messages", ..anthropic::ANTHROPIC };
                // Compatible servers send thinking with no signature, and want it back.
                dialect.quirks.unsigned_thinking = true;
                Self::Messages(Messages {
                    provider: anthropic::AnthropicConfig::with_key(&dialect, key),
                    model: name.to_owned(),
                    default_max_tokens: None,
                    prompt_caching: true,
                    static_prefix_cache_ttl: None,
                    strict_tools: false,
                    tool_input_streaming: ToolInputStreaming::Off,
                })
            }
        }
    }

    fn target(&self) -> &dyn ReplayTarget {
        match self {
            Self::Messages(wire) => wire,
            Self::Chat(wire) => wire,
            Self::Responses(wire) => wire,
        }
    }

    /// rig sends a reply's own blocks back only if the reply has this origin.
    pub(crate) fn origin(&self) -> Origin {
        let target = self.target();
        Origin::new(target.api(), target.provider(), target.model())
    }

    /// False only for a model that is known to read none.
    pub(crate) fn reads_images(&self) -> bool {
        self.target().accepts(self.target().model()).user_images
    }

    /// Whether rig changes the tools' schemas, which it otherwise passes on as they are.
    pub(crate) fn rewrites_schemas(&self) -> bool {
        matches!(self, Self::Responses(wire) if wire.strict_tools)
    }

    pub(crate) fn encode(
        &self,
        request: CompletionRequest,
    ) -> Result<(Request, Decoder), ProviderError> {
        match self {
            Self::Messages(wire) => encode(wire.clone(), request),
            Self::Chat(wire) => encode(wire.clone(), request),
            Self::Responses(wire) => encode(wire.clone(), request),
        }
    }
}

fn encode<W>(wire: W, request: CompletionRequest) -> Result<(Request, Decoder), ProviderError>
where
    W: Wire<Op = Completion, Payload = Encoded, Frame = WireFrame>,
{
    let (events, receiver) = mpsc::unbounded();
    let relay = Relay { encoded: Arc::default(), events: Arc::new(Mutex::new(Some(receiver))) };
    let stream = Model::new(wire, relay.clone()).stream(request)?;
    let encoded = relay.encoded.lock().take().map(|encoded| encoded.request.into_parts());
    let Some((head, Body::Bytes(body))) = encoded else {
        return Err(ProviderError::request("no JSON request was made"));
    };
    let request = Request { headers: head.headers, body };
    Ok((request, Decoder { events, stream, has_ended: false }))
}

#[derive(Clone)]
struct Relay {
    encoded: Arc<Mutex<Option<Encoded>>>,
    events: Arc<Mutex<Option<mpsc::UnboundedReceiver<String>>>>,
}

impl<W: Wire<Payload = Encoded, Frame = WireFrame>> Transport<W> for Relay {
    fn send(&self, payload: Encoded, _: Exchange) -> Opening<WireFrame> {
        *self.encoded.lock() = Some(payload);
        let events = futures::stream::iter(self.events.lock().take()).flatten();
        Opening::ready(Opened::new(events.map(|data| Ok(WireFrame::Text(data)))))
    }
}

/// Puts one reply together.
pub(crate) struct Decoder {
    /// It never holds more than one, since each is decoded as it is sent.
    events: mpsc::UnboundedSender<String>,
    stream: CompletionStream,
    has_ended: bool,
}

impl Decoder {
    /// Takes one event's data, and returns the text that it adds to the reply.
    pub(crate) fn feed(&mut self, data: String) -> Result<String, ProviderError> {
        // It is closed once the reply has ended, and later events then mean nothing.
        let _ = self.events.unbounded_send(data);
        let mut added = String::new();
        while let Some(item) = self.stream.next().now_or_never() {
            match item.transpose()? {
                Some(Item::Event(StreamEvent::Text { text, .. })) => added += &text,
                Some(_) => {}
                None => {
                    self.has_ended = true;
                    break;
                }
            }
        }
        Ok(added)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// No more events will come.
    pub(crate) async fn finish(self) -> Result<CompletionResponse, ProviderError> {
        drop(self.events);
        self.stream.finish().await
    }
}
