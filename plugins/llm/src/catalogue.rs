//! What rig's built-in catalogue knows of a model.

use reqwest::Url;
use rig_core::catalog::{Catalog, ModelSpec};
use rig_core::providers::openai::wire::{self, Auth, Dialect};
use rig_core::providers::registry::ProviderId;

use crate::Price;
use crate::format::Format;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Facts {
    pub(crate) context: Option<u64>,
    pub(crate) max_tokens: Option<u32>,
    pub(crate) price: Option<Price>,
    /// The model's reasoning is valid only after the very prompt, tools and messages that led to it.
    pub(crate) binds_reasoning: bool,
}

pub(crate) fn facts(format: Format, url: &Url, name: &str) -> Facts {
    let vendor = if format == Format::Messages { "anthropic" } else { dialect(url).name };
    let spec = ProviderId::catalog(vendor).and_then(|id| Catalog::builtin().find(id, name));
    let binds_reasoning = match spec {
        Some(spec) if format == Format::Messages => spec.compat.binds_context,
        // A model that is newer than the catalogue, or Claude behind a gateway.
        _ => format == Format::Messages || name.to_ascii_lowercase().contains("claude"),
    };
    Facts {
        context: spec.and_then(|spec| spec.context_window).filter(|&n| n > 0).map(u64::from),
        max_tokens: spec.and_then(|spec| spec.max_output_tokens),
        price: spec.and_then(price),
        binds_reasoning,
    }
}

/// The habits of the OpenAI-compatible service at `url`. An unknown one is taken to be like OpenAI.
pub(crate) fn dialect(url: &Url) -> &'static Dialect {
    let serves = |dialect: &&Dialect| {
        Url::parse(dialect.base_url).is_ok_and(|known| known.origin() == url.origin())
    };
    let usable = wire::all().filter(|dialect| dialect.quirks.auth == Auth::Bearer);
    usable.filter(|_| url.scheme() == "https").find(serves).unwrap_or(&wire::OPENAI)
}

fn price(spec: &ModelSpec) -> Option<Price> {
    let listed = spec.pricing.as_ref()?;
    let price = Price::per_million(listed.input, listed.output)
        .cache_read(listed.cache_read.unwrap_or(listed.input))
        .cache_write(listed.cache_write.unwrap_or(listed.input));
    Some(price)
}
