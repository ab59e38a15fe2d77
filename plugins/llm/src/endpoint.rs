//! Where requests go, and with which secrets.

use std::time::Duration;

use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use scopetree_host::util::is_loopback;

use crate::BuildError;
use crate::format::Format;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const QUOTED_BYTES: usize = 300;

pub(crate) struct Endpoint {
    pub(crate) format: Format,
    pub(crate) url: Url,
    /// The base URL without its query, which may hold a secret.
    pub(crate) address: String,
    pub(crate) key: String,
    pub(crate) headers: HeaderMap,
    pub(crate) client: reqwest::Client,
}

impl Endpoint {
    pub(crate) fn new(
        named: Format,
        base_url: Option<&str>,
        key: Option<&str>,
        headers: &[(String, String)],
    ) -> Result<Self, BuildError> {
        let mut url =
            find_url(named, base_url).map_err(|problem| BuildError::BaseUrl { problem })?;
        let address = format!("{}{}", url.origin().ascii_serialization(), url.path());
        // OpenAI's current models take tools only through the Responses API.
        let is_openai = named == Format::Chat && address == named.base_url();
        let format = if is_openai { Format::Responses } else { named };
        url.set_path(&format!("{}{}", url.path(), format.path()));
        Ok(Self {
            key: find_key(format, key)?,
            headers: headers.iter().map(parse_header).collect::<Result<_, _>>()?,
            client: client(&url).map_err(|problem| BuildError::Client { problem })?,
            format,
            url,
            address,
        })
    }

    pub(crate) fn check(
        named: Format,
        base_url: Option<&str>,
        headers: &[(String, String)],
    ) -> Result<(), BuildError> {
        let url = base_url.map(|url| parse_url(named, url)).transpose();
        url.map_err(|problem| BuildError::BaseUrl { problem })?;
        headers.iter().try_for_each(|header| parse_header(header).map(drop))
    }

    /// A server's words, fit for a log or a terminal: one short line, without the secrets.
    pub(crate) fn quote(&self, text: &str) -> String {
        let headers = self.headers.values().filter_map(|value| value.to_str().ok());
        // A placeholder such as "x" is no secret, and would match all over the text.
        let secrets = headers.chain([self.key.as_str()]).filter(|secret| secret.len() >= 8);
        let text = secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "[key]"));
        let words = text.split(|c: char| c.is_whitespace() || c.is_control());
        let mut line =
            words.filter(|word| !word.is_empty()).take(QUOTED_BYTES).collect::<Vec<_>>().join(" ");
        if line.len() > QUOTED_BYTES {
            line.truncate(line.floor_char_boundary(QUOTED_BYTES));
            line.push('…');
        }
        line
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().into_owned();
    Some(value).filter(|value| !value.trim().is_empty())
}

fn find_url(format: Format, given: Option<&str>) -> Result<Url, String> {
    let name = format.url_variable();
    let (None, Some(text)) = (given, variable(name)) else {
        return parse_url(format, given.unwrap_or(format.base_url()));
    };
    let mut url = parse_url(format, &text).map_err(|problem| format!("{problem} (in {name})"))?;
    // Anthropic's SDKs add the version to their variable, and OpenAI's expect it to be there.
    if format == Format::Messages {
        url.set_path(&format!("{}v1/", url.path()));
    }
    Ok(url)
}

fn parse_url(format: Format, text: &str) -> Result<Url, String> {
    let text = text.trim();
    let lower = text.to_ascii_lowercase();
    if !lower.starts_with("http://") && !lower.starts_with("https://") {
        return Err("it must start with http:// or https://".to_owned());
    }
    let mut url = Url::parse(text).map_err(|error| error.to_string())?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(format!("put the key in {}, not in the URL", format.key_variable()));
    }
    if format == Format::Messages && url.query().is_some() {
        return Err("the Anthropic format takes no query string".to_owned());
    }
    url.set_fragment(None);
    url.set_path(&format!("{}/", url.path().trim_end_matches('/')));
    Ok(url)
}

fn find_key(format: Format, given: Option<&str>) -> Result<String, BuildError> {
    let name = format.key_variable();
    match given.map(str::to_owned).or_else(|| variable(name)).unwrap_or_default().trim() {
        "" => Err(BuildError::MissingKey { variable: name }),
        key if key.bytes().all(|byte| (b' '..=b'~').contains(&byte)) => Ok(key.to_owned()),
        _ => Err(BuildError::InvalidKey { variable: name }),
    }
}

fn parse_header((name, value): &(String, String)) -> Result<(HeaderName, HeaderValue), BuildError> {
    let invalid = |problem| BuildError::Setting { problem };
    let parsed = HeaderName::try_from(name.trim())
        .map_err(|_| invalid(format!("{name:?} is not the name of an HTTP header")))?;
    let mut value = HeaderValue::try_from(value.trim())
        .map_err(|_| invalid(format!("the header {parsed} holds a control character")))?;
    value.set_sensitive(true);
    Ok((parsed, value))
}

fn client(url: &Url) -> Result<reqwest::Client, String> {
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
    http.build().map_err(|error| root_cause(&error))
}

pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_openai_itself_moves_to_the_responses_api() {
        let url = |base| Endpoint::new(Format::Chat, Some(base), Some("-"), &[]).unwrap().url;
        assert_eq!(
            url("https://API.openai.com/v1").as_str(),
            "https://api.openai.com/v1/responses"
        );
        assert_eq!(
            url("http://127.0.0.1/v1?version=2").as_str(),
            "http://127.0.0.1/v1/chat/completions?version=2"
        );
    }
}
