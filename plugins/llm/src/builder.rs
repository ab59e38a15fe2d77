use std::fmt;
use std::time::Duration;

use genai::chat::{CacheControl, ChatOptions, ReasoningEffort};
use genai::resolver::{AuthData, Endpoint};
use genai::{ModelIden, ServiceTarget};
use reqwest::Url;
use scopetree_host::util::is_loopback;

use crate::Llm;
use crate::failure::root_cause;
use crate::provider::Provider;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Options for an [`Llm`]. Nothing is checked until [`build`](Self::build).
#[derive(Clone)]
#[must_use]
pub struct LlmBuilder {
    model: String,
    base_url: Option<String>,
    key: Option<String>,
    max_tokens: Option<u32>,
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
}

impl LlmBuilder {
    pub(crate) fn new(model: String) -> Self {
        Self {
            model,
            base_url: None,
            key: None,
            max_tokens: None,
            retries: 5,
            first_backoff: Duration::from_millis(500),
            stall_timeout: Duration::from_secs(300),
        }
    }

    /// Talks to another server of the same wire format. The URL usually ends in `/v1`.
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

    /// Checks the options and reads the key. It makes no request.
    pub fn build(self) -> Result<Llm, BuildError> {
        let (provider, name) = parse_model(&self.model)
            .map_err(|problem| BuildError::Model { model: self.model.clone(), problem })?;
        let url = parse_url(provider, self.base_url.as_deref().unwrap_or(provider.base_url()))
            .map_err(|problem| BuildError::BaseUrl { problem })?;
        let key = find_key(provider, self.key)?;
        let client = client(&url).map_err(|problem| BuildError::Client { problem })?;
        let model = format!("{}::{name}", provider.name());
        Ok(Llm {
            target: ServiceTarget {
                endpoint: Endpoint::from_owned(url.as_str()),
                auth: AuthData::from_single(&key),
                model: ModelIden::new(provider.adapter(), &model),
            },
            options: chat_options(provider, name, self.max_tokens),
            address: format!("{}{}", url.origin().ascii_serialization(), url.path()),
            provider,
            model,
            key,
            client,
            retries: self.retries,
            first_backoff: self.first_backoff,
            stall_timeout: self.stall_timeout,
            has_answered: Default::default(),
        })
    }
}

impl fmt::Debug for LlmBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LlmBuilder").field("model", &self.model).finish_non_exhaustive()
    }
}

fn parse_model(model: &str) -> Result<(Provider, &str), String> {
    let parts = model.split_once("::").map(|(provider, name)| (provider.trim(), name.trim()));
    let Some((wanted, name)) = parts.filter(|(_, name)| !name.is_empty()) else {
        return Err("write anthropic::NAME or openai::NAME".to_owned());
    };
    let known = Provider::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(wanted));
    known.map(|provider| (provider, name)).ok_or_else(|| {
        format!(
            "unknown provider {wanted:?}; use anthropic or openai, \
             with a base URL for a compatible server"
        )
    })
}

fn parse_url(provider: Provider, text: &str) -> Result<Url, String> {
    let text = text.trim();
    let lower = text.to_ascii_lowercase();
    if !lower.starts_with("http://") && !lower.starts_with("https://") {
        return Err("it must start with http:// or https://".to_owned());
    }
    let mut url = Url::parse(text).map_err(|error| error.to_string())?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(format!("put the key in {}, not in the URL", provider.key_variable()));
    }
    if provider == Provider::Anthropic && url.query().is_some() {
        return Err("the Anthropic format takes no query string".to_owned());
    }
    url.set_fragment(None);
    url.set_path(&format!("{}/", url.path().trim_end_matches('/')));
    Ok(url)
}

fn find_key(provider: Provider, given: Option<String>) -> Result<String, BuildError> {
    let variable = provider.key_variable();
    let from_environment = || Some(std::env::var_os(variable)?.to_string_lossy().into_owned());
    match given.or_else(from_environment).unwrap_or_default().trim() {
        "" => Err(BuildError::MissingKey { variable }),
        key if key.bytes().all(|byte| (b' '..=b'~').contains(&byte)) => Ok(key.to_owned()),
        _ => Err(BuildError::InvalidKey { variable }),
    }
}

fn client(url: &Url) -> Result<genai::Client, String> {
    // A redirect would carry the `x-api-key` header to wherever it points.
    let mut http = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT);
    if url.host_str().is_some_and(is_loopback) {
        http = http.no_proxy();
    }
    if url.scheme() == "http" {
        // Plain HTTP must work on a system that has no root certificates.
        http = http.tls_certs_only([]);
    }
    let http = http.build().map_err(|error| root_cause(&error))?;
    genai::Client::builder().with_reqwest(http).build().map_err(|error| error.to_string())
}

fn chat_options(provider: Provider, name: &str, max_tokens: Option<u32>) -> ChatOptions {
    let mut options = ChatOptions::default()
        .with_capture_usage(true)
        .with_capture_tool_calls(true)
        .with_capture_reasoning_content(true)
        // Without a stated wish to cache, genai turns off OpenAI's automatic caching.
        .with_cache_control(CacheControl::Ephemeral5m);
    options.max_tokens = max_tokens;
    // genai would read `qwen-max` as `qwen` at maximal effort. These values add nothing to a request.
    if ReasoningEffort::from_model_name(name).0.is_some() {
        options.reasoning_effort = Some(match provider {
            Provider::Anthropic => ReasoningEffort::Zero,
            Provider::OpenAi => ReasoningEffort::Budget(0),
        });
    }
    options
}
