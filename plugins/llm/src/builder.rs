use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};

use crate::codec::Codec;
use crate::endpoint::Endpoint;
use crate::format::Format;
use crate::model::Settings;
use crate::{Llm, Price};

/// What the formats call the limit of a reply.
pub(crate) const LIMIT_FIELDS: [&str; 3] =
    ["max_tokens", "max_completion_tokens", "max_output_tokens"];
/// The fields that make a request what it is.
const OWN_FIELDS: [&str; 5] = ["messages", "input", "system", "instructions", "stream"];

/// Options for an [`Llm`]. Nothing is checked until [`build`](Self::build).
#[derive(Clone)]
#[must_use]
pub struct LlmBuilder {
    model: String,
    base_url: Option<String>,
    key: Option<String>,
    max_tokens: Option<u32>,
    context: Option<u64>,
    price: Option<Price>,
    headers: Vec<(String, String)>,
    body: Map<String, Value>,
    retries: u32,
    first_backoff: Duration,
    stall_timeout: Duration,
}

/// Why an [`Llm`] could not be built. No request has been made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// The model is not `PROVIDER::NAME` with a known provider.
    #[error("invalid model {model:?}: {problem}")]
    #[non_exhaustive]
    Model {
        /// What was given.
        model: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The base URL cannot be used. It is not repeated here, since it may hold a secret.
    #[error("invalid base URL: {problem}")]
    #[non_exhaustive]
    BaseUrl {
        /// What is wrong with it.
        problem: String,
    },
    /// No key was given, and the provider's variable is unset or blank.
    #[error("no API key: set {variable} (to any value, for a server that needs no key)")]
    #[non_exhaustive]
    MissingKey {
        /// The variable to set.
        variable: &'static str,
    },
    /// The key cannot go in an HTTP header.
    #[error("the API key ({variable}) holds a character that is not printable ASCII")]
    #[non_exhaustive]
    InvalidKey {
        /// The provider's variable.
        variable: &'static str,
    },
    /// The HTTP client could not be set up, as on a system with no root certificates.
    #[error("cannot set up the HTTP client: {problem}")]
    #[non_exhaustive]
    Client {
        /// What went wrong.
        problem: String,
    },
    /// The context size, the price, a header or a request field cannot be used.
    #[error("invalid model setting: {problem}")]
    #[non_exhaustive]
    Setting {
        /// Which one, and what is wrong with it.
        problem: String,
    },
}

impl LlmBuilder {
    pub(crate) fn new(model: String) -> Self {
        Self {
            model,
            base_url: None,
            key: None,
            max_tokens: None,
            context: None,
            price: None,
            headers: Vec::new(),
            body: Map::new(),
            retries: 5,
            first_backoff: Duration::from_millis(500),
            stall_timeout: Duration::from_secs(300),
        }
    }

    /// Talks to another server of the same wire format. The URL usually ends in `/v1`.
    ///
    /// The default comes from `ANTHROPIC_BASE_URL` or `OPENAI_BASE_URL`, or is the provider's own.
    pub fn base_url(mut self, url: impl Into<String>) -> Self {
        self.base_url = Some(url.into());
        self
    }

    /// Uses `key` instead of the provider's environment variable.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Limits each reply, reasoning included. The default is the most that the model allows.
    pub fn max_tokens(mut self, tokens: u32) -> Self {
        self.max_tokens = Some(tokens);
        self
    }

    /// The model's context size in tokens, which tells the agent when to compact.
    /// The default comes from a built-in catalogue, if that lists the model.
    pub fn context_size(mut self, tokens: u64) -> Self {
        self.context = Some(tokens);
        self
    }

    /// What its tokens cost. The default is the cost that the server reports, or the catalogue's.
    pub fn price(mut self, price: Price) -> Self {
        self.price = Some(price);
        self
    }

    /// Sends an HTTP header with each request, in place of any that would have had that name.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Sets a field in each request's body, such as `temperature`. An object or a list is merged
    /// into the one that is there, and null removes the field.
    pub fn body_field(mut self, name: impl Into<String>, value: Value) -> Self {
        self.body.insert(name.into(), value);
        self
    }

    /// How many times a call is repeated when the server is busy or failing. The default is 5.
    pub fn retries(mut self, retries: u32) -> Self {
        self.retries = retries;
        self
    }

    /// The wait before the first retry, which then doubles. The default is 500 ms.
    pub fn first_backoff(mut self, delay: Duration) -> Self {
        self.first_backoff = delay;
        self
    }

    /// How long the server may send nothing before the call fails. The default is 5 minutes.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.stall_timeout = timeout;
        self
    }

    /// Checks the options that were set, as [`build`](Self::build) will. It needs no key.
    pub fn check(&self) -> Result<(), BuildError> {
        let (named, _) = self.format_and_name()?;
        self.check_settings().map_err(|problem| BuildError::Setting { problem })?;
        Endpoint::check(named, self.base_url.as_deref(), &self.headers)
    }

    /// Checks the options and reads the key. It makes no request.
    pub fn build(mut self) -> Result<Llm, BuildError> {
        self.check()?;
        self.apply_limit_to_body();
        let (named, name) = self.format_and_name()?;
        let endpoint =
            Endpoint::new(named, self.base_url.as_deref(), self.key.as_deref(), &self.headers)?;
        Ok(Llm(Arc::new(Settings {
            model: format!("{}::{name}", named.provider()),
            codec: Codec::new(endpoint.format, &endpoint.url, name, &endpoint.key),
            endpoint,
            name: name.to_owned(),
            facts: Default::default(),
            max_tokens: self.max_tokens,
            context: self.context,
            price: self.price,
            body: self.body,
            retries: self.retries,
            first_backoff: self.first_backoff,
            stall_timeout: self.stall_timeout,
            has_answered: Default::default(),
        })))
    }

    fn format_and_name(&self) -> Result<(Format, &str), BuildError> {
        parse_model(&self.model)
            .map_err(|problem| BuildError::Model { model: self.model.clone(), problem })
    }

    /// A field of the body chooses the limit's name, but `max_tokens` chooses its value.
    fn apply_limit_to_body(&mut self) {
        let Some(tokens) = self.max_tokens else { return };
        for name in LIMIT_FIELDS {
            if let Some(limit) = self.body.get_mut(name).filter(|limit| limit.is_number()) {
                *limit = tokens.into();
            }
        }
    }

    fn check_settings(&self) -> Result<(), String> {
        if self.context == Some(0) {
            return Err("the context size must be more than 0".to_owned());
        }
        if self.price.is_some_and(|price| !price.is_valid()) {
            return Err("a price must be a number that is not negative".to_owned());
        }
        if self.body.get("tools").is_some_and(|tools| !tools.is_array() && !tools.is_null()) {
            return Err("the request field `tools` must be a list".to_owned());
        }
        match OWN_FIELDS.iter().find(|field| self.body.contains_key(**field)) {
            Some(field) => Err(format!("the request field `{field}` cannot be replaced")),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for LlmBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LlmBuilder").field("model", &self.model).finish_non_exhaustive()
    }
}

fn parse_model(model: &str) -> Result<(Format, &str), String> {
    let parts = model.split_once("::").map(|(provider, name)| (provider.trim(), name.trim()));
    let Some((wanted, name)) = parts.filter(|(_, name)| !name.is_empty()) else {
        return Err("write anthropic::NAME or openai::NAME".to_owned());
    };
    let known = Format::ALL.into_iter().find(|known| known.provider().eq_ignore_ascii_case(wanted));
    known.map(|format| (format, name)).ok_or_else(|| {
        format!(
            "unknown provider {wanted:?}; use anthropic, openai or openai-responses, \
             with a base URL for a compatible server"
        )
    })
}
