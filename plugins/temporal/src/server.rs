//! Where a Temporal server is, and how to be let in.

use std::path::{Path, PathBuf};
use std::time::Duration;

use scopetree_host::Error;
use scopetree_host::util::is_loopback;
use temporalio_client::{ClientTlsOptions, ConnectionOptions, RetryOptions, TlsOptions, Url};

const KEY_VARIABLE: &str = "TEMPORAL_API_KEY";
const DEFAULT_PORT: u16 = 7233;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A Temporal server and a namespace on it.
///
/// The settings are checked, and their files read, when a plugin or a worker starts.
#[derive(Debug, Clone)]
#[must_use]
pub struct Server {
    url: String,
    pub(crate) namespace: String,
    pub(crate) key: Option<Key>,
    pub(crate) tls_ca: Option<PathBuf>,
    pub(crate) tls_cert: Option<PathBuf>,
    pub(crate) tls_key: Option<PathBuf>,
    pub(crate) tls_server_name: Option<String>,
}

#[derive(Clone)]
pub(crate) enum Key {
    Given(String),
    File(PathBuf),
}

impl std::fmt::Debug for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Key")
    }
}

impl Server {
    /// The server at `http://HOST:PORT`, or with TLS at `https://HOST:PORT`.
    ///
    /// A bare `HOST:PORT` means `http`, and a bare `HOST` port 7233.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            namespace: "default".to_owned(),
            key: None,
            tls_ca: None,
            tls_cert: None,
            tls_key: None,
            tls_server_name: None,
        }
    }

    /// Sets the namespace. Default: `default`.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = namespace.into();
        self
    }

    /// Sets the API key. Default: the variable `TEMPORAL_API_KEY`.
    ///
    /// A key is refused unless the server uses TLS or is on this machine.
    pub fn api_key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(Key::Given(key.into()));
        self
    }

    /// Reads the [API key](Self::api_key) from a file.
    pub fn api_key_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.key = Some(Key::File(path.into()));
        self
    }

    /// Trusts the certificates in this PEM file in place of the system's.
    pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls_ca = Some(path.into());
        self
    }

    /// Presents a client certificate, from these PEM files.
    pub fn tls_identity(mut self, cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        (self.tls_cert, self.tls_key) = (Some(cert.into()), Some(key.into()));
        self
    }

    /// Expects this name in the server's certificate, in place of the URL's host.
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.tls_server_name = Some(name.into());
        self
    }

    /// Names the server in messages.
    pub(crate) fn place(&self) -> String {
        format!("Temporal at {} (namespace {:?})", self.url, self.namespace)
    }

    pub(crate) fn options(&self, identity: &str) -> Result<ConnectionOptions, Error> {
        if self.namespace.is_empty() {
            return Err(Error::invalid("the Temporal namespace is empty"));
        }
        let url = self.parse_url()?;
        Ok(ConnectionOptions::new(url.clone())
            .identity(identity)
            .maybe_tls_options(self.tls(&url)?)
            .maybe_api_key(self.read_key(&url)?)
            .connect_timeout(CONNECT_TIMEOUT)
            // It would run a task that no scope owns.
            .dns_load_balancing(None)
            .retry_options(RetryOptions::no_retries())
            .build())
    }

    fn parse_url(&self) -> Result<Url, Error> {
        if self.url.contains('@') {
            return Err(Error::invalid("a Temporal URL takes no user or password; use an API key"));
        }
        let bare = !self.url.contains("://");
        let text = if bare { format!("http://{}", self.url) } else { self.url.clone() };
        let usable = |url: &Url| matches!(url.scheme(), "http" | "https") && url.path() == "/";
        let mut url = Url::parse(&text).ok().filter(usable).ok_or_else(|| {
            let url = &self.url;
            Error::invalid(format!("{url:?} is not a Temporal URL, such as http://127.0.0.1:7233"))
        })?;
        if bare && url.port().is_none() && !self.url.ends_with(":80") {
            let _ = url.set_port(Some(DEFAULT_PORT));
        }
        Ok(url)
    }

    fn tls(&self, url: &Url) -> Result<Option<TlsOptions>, Error> {
        let identity = match (&self.tls_cert, &self.tls_key) {
            (None, None) => None,
            (Some(cert), Some(key)) => Some(
                ClientTlsOptions::builder()
                    .client_cert(read("TLS certificate", cert)?)
                    .client_private_key(read("TLS key", key)?)
                    .build(),
            ),
            _ => return Err(Error::invalid("tls_cert and tls_key must be given together")),
        };
        if url.scheme() != "https" {
            if identity.is_some() || self.tls_ca.is_some() || self.tls_server_name.is_some() {
                let message = format!("TLS settings need an https:// URL, not {:?}", self.url);
                return Err(Error::invalid(message));
            }
            return Ok(None);
        }
        let ca = self.tls_ca.as_deref().map(|path| read("TLS CA", path)).transpose()?;
        let tls = TlsOptions::builder()
            .maybe_server_root_ca_cert(ca)
            .maybe_domain(self.tls_server_name.clone())
            .maybe_client_tls_options(identity);
        Ok(Some(tls.build()))
    }

    fn read_key(&self, url: &Url) -> Result<Option<String>, Error> {
        let key = match &self.key {
            Some(Key::Given(key)) => key.clone(),
            Some(Key::File(path)) => String::from_utf8_lossy(&read("API key", path)?).into_owned(),
            None => match std::env::var(KEY_VARIABLE) {
                Ok(key) if !key.trim().is_empty() => key,
                _ => return Ok(None),
            },
        };
        let key = key.trim();
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::invalid("the Temporal API key must be one word of printable ASCII"));
        }
        if url.scheme() != "https" && !url.host_str().is_some_and(is_loopback) {
            let url = &self.url;
            let message =
                format!("the Temporal API key would go to {url} unencrypted; use https://");
            return Err(Error::invalid(message));
        }
        Ok(Some(key.to_owned()))
    }
}

fn read(what: &str, path: &Path) -> Result<Vec<u8>, Error> {
    std::fs::read(path).map_err(|error| {
        Error::invalid(format!("cannot read the {what} file {}: {error}", path.display()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    // Options are only built here. Nothing connects.
    fn options(server: Server) -> Result<ConnectionOptions, String> {
        server.options("test").map_err(|error| error.to_string())
    }

    fn keyed(url: &str) -> Server {
        Server::new(url).api_key("dummy\n")
    }

    #[test]
    fn a_bare_address_is_completed() {
        for (given, url) in [
            ("localhost", "http://localhost:7233/"),
            ("127.0.0.1:9", "http://127.0.0.1:9/"),
            ("[::1]", "http://[::1]:7233/"),
            ("https://localhost", "https://localhost/"),
        ] {
            let options = options(keyed(given)).unwrap();
            assert_eq!(options.target.as_str(), url);
            assert_eq!(options.tls_options.is_some(), url.starts_with("https"));
            assert_eq!(options.api_key.as_deref(), Some("dummy"));
        }
    }

    #[test]
    fn bad_settings_are_named() {
        for (server, cause) in [
            (keyed(""), "not a Temporal URL"),
            (keyed("grpc://localhost:1"), "not a Temporal URL"),
            (keyed("http://me:word@localhost"), "no user or password"),
            (keyed("localhost").namespace(""), "namespace is empty"),
            (keyed("localhost").tls_ca("ca.pem"), "need an https:// URL"),
            (keyed("https://localhost").tls_ca("/no/ca.pem"), "TLS CA file /no/ca.pem"),
            (keyed("localhost").api_key("two\nlines"), "one word"),
            (keyed("temporal.invalid"), "unencrypted"),
        ] {
            let error = options(server).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn debug_output_has_no_key() {
        assert!(!format!("{:?}", keyed("localhost")).contains("dummy"));
    }
}
