//! From what the agent asks to a request that this server accepts.

mod body;
mod conversation;
mod images;
mod schema;
mod tools;

use std::collections::HashSet;

use anyhow::Context as _;
use parking_lot::Mutex;
use rig_core::completion::CompletionRequest;
use scopetree_host::ModelRequest;
use serde_json::json;

use self::conversation::Conversation;
use self::images::Images;
use crate::codec::{Decoder, Request};
use crate::format::Format;
use crate::model::Settings;
use crate::stored;

/// What the server has refused, in an earlier attempt at this call.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Omit {
    pub(crate) reasoning: bool,
    pub(crate) images: bool,
}

/// What a request holds that could be left out.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Sent {
    pub(crate) has_reasoning: bool,
    pub(crate) has_images: bool,
}

pub(crate) struct Prepared {
    pub(crate) request: Request,
    pub(crate) decoder: Decoder,
    pub(crate) sent: Sent,
    /// To be stored with the reply.
    pub(crate) context: stored::Context,
}

pub(crate) async fn prepare(
    settings: &Settings,
    asked: &ModelRequest<'_>,
    omit: Omit,
) -> anyhow::Result<Prepared> {
    let format = settings.endpoint.format;
    let mut tools = tools::offer(format, asked).await;
    let images = if omit.images { Images::default() } else { Images::load(asked).await };
    let Conversation { messages, has_reasoning, context } =
        Conversation::new(settings, asked, &tools, &images, omit);

    // They are added afterwards, since rig would copy, sort and hash them only to pass them on.
    let unchanged = tools.iter_mut().filter(|_| !settings.codec.rewrites_schemas());
    let schemas = unchanged.map(|tool| std::mem::take(&mut tool.parameters)).collect();
    let mut request = CompletionRequest::from(messages)
        .tools(tools)
        .max_tokens(settings.reply_limit().map(u64::from));
    // Compatible servers have their own words for a normal end.
    request.accept_unknown_finish_reasons = true;
    if format == Format::Responses {
        // The provider keeps nothing, so it sends its reasoning along, encrypted.
        request = request.additional_params(json!({ "store": false }));
    }
    let failed = || format!("cannot make a request for {}", settings.model);
    let (mut request, decoder) = settings.codec.encode(request).with_context(failed)?;
    request.body =
        body::finish(format, &request.body, schemas, &settings.body).with_context(failed)?;
    request.headers.extend(settings.endpoint.headers.clone());
    let sent = Sent { has_reasoning, has_images: !images.is_empty() };
    Ok(Prepared { request, decoder, sent, context })
}

/// For trouble that each request of a session runs into again.
async fn warn_once(asked: &ModelRequest<'_>, message: String) {
    const REMEMBERED: usize = 1024;
    #[derive(Default)]
    struct Warned(Mutex<HashSet<String>>);

    let warned = asked.session().extension::<Warned>();
    let is_new = {
        let mut warned = warned.0.lock();
        warned.len() < REMEMBERED && warned.insert(message.clone())
    };
    if is_new {
        asked.warn(&message).await;
    }
}
