//! A server's URL and credentials, which go to that origin alone and into no message.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use reqwest::{
    Method, RequestBuilder, StatusCode, Url,
    header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue},
    redirect::Policy,
};
use scopetree_host::util::is_loopback;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 5;
/// A shorter token would also be found in text that has nothing to do with it.
const SHORTEST_HIDDEN: usize = 8;

pub(in crate::client) struct Endpoint {
    client: reqwest::Client,
    url: Url,
    token: Option<String>,
    token_env: Option<String>,
}

pub(in crate::client) fn parse_url(text: &str) -> anyhow::Result<Url> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("`url` must be a whole http:// or https:// URL")?;
    ensure!(
        url.username().is_empty() && url.password().is_none(),
        "`url` must hold no credentials; name a token's variable in `token_env`"
    );
    Ok(url)
}

impl Endpoint {
    pub(in crate::client) fn new(
        url: &str,
        token_env: Option<&str>,
        extra: &BTreeMap<String, String>,
    ) -> anyhow::Result<Self> {
        let url = parse_url(url)?;
        let mut headers = HeaderMap::new();
        for (name, value) in extra {
            let name = HeaderName::try_from(name.trim())
                .map_err(|_| anyhow!("{name:?} is not the name of an HTTP header"))?;
            let value = secret(value).with_context(|| format!("the header {name} is not valid"))?;
            headers.insert(name, value);
        }
        if let Some(variable) = token_env {
            headers.insert(AUTHORIZATION, bearer(variable)?);
        }
        let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let token = credentials.and_then(|text| text.rsplit(' ').next()).map(str::to_owned);
        let client = client(&url, headers).map_err(|error| anyhow!(root_cause(error)))?;
        Ok(Self { client, url, token, token_env: token_env.map(str::to_owned) })
    }

    pub(super) fn request(&self, method: Method) -> RequestBuilder {
        self.client.request(method, self.url.clone())
    }

    /// Text from the server, less the token if it has echoed that.
    pub(super) fn hide_token(&self, text: String) -> String {
        match &self.token {
            Some(token) if token.len() >= SHORTEST_HIDDEN && text.contains(token) => {
                text.replace(token, "[token]")
            }
            _ => text,
        }
    }

    /// Names only the origin, since a path or a query may hold a key.
    pub(super) fn unreachable(&self, error: reqwest::Error) -> String {
        let origin = self.url.origin().ascii_serialization();
        format!("cannot be reached at {origin}: {}", root_cause(error))
    }

    /// What a 401 or a 403 means.
    pub(super) fn unauthorized(&self, status: StatusCode) -> String {
        match (&self.token_env, &self.token) {
            (Some(variable), _) => format!("refused the token in {variable} (HTTP {status})"),
            (None, Some(_)) => format!("refused the Authorization header (HTTP {status})"),
            (None, None) => format!("refused access (HTTP {status}); does it need `token_env`?"),
        }
    }
}

fn secret(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(text.trim()).ok().filter(|_| text.is_ascii())?;
    value.set_sensitive(true);
    Some(value)
}

fn bearer(variable: &str) -> anyhow::Result<HeaderValue> {
    let token = std::env::var_os(variable).unwrap_or_default();
    match token.to_string_lossy().trim() {
        "" => bail!("`token_env` names {variable}, which is not set"),
        token => secret(&format!("Bearer {token}"))
            .with_context(|| format!("the token in {variable} has a character that HTTP forbids")),
    }
}

fn client(url: &Url, headers: HeaderMap) -> reqwest::Result<reqwest::Client> {
    let origin = url.origin();
    let redirects = Policy::custom(move |attempt| {
        // The other codes would turn a POST into a GET.
        let keeps_method = matches!(attempt.status().as_u16(), 307 | 308);
        let is_near = attempt.url().origin() == origin && attempt.previous().len() <= MAX_REDIRECTS;
        if keeps_method && is_near { attempt.follow() } else { attempt.stop() }
    });
    let builder = reqwest::Client::builder()
        .user_agent(concat!("scopetree/", env!("CARGO_PKG_VERSION")))
        .default_headers(headers)
        .redirect(redirects)
        .connect_timeout(CONNECT_TIMEOUT);
    let is_local = url.host_str().is_some_and(is_loopback);
    let builder = if is_local { builder.no_proxy() } else { builder };
    // Plain HTTP must work on a system that has no root certificates.
    if url.scheme() == "http" { builder.tls_certs_only([]) } else { builder }.build()
}

pub(super) fn root_cause(error: reqwest::Error) -> String {
    anyhow::Error::new(error.without_url()).root_cause().to_string()
}
