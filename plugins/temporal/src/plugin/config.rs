//! The plugin's entry in a config file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use scopetree_host::DurationArg;
use serde::Deserialize;

use crate::server::Key;
use crate::{Server, Temporal};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Config {
    url: String,
    namespace: Option<String>,
    api_key_file: Option<PathBuf>,
    tls_ca: Option<PathBuf>,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
    tls_server_name: Option<String>,
    #[serde(default)]
    queues: Vec<String>,
    submit_timeout: Option<DurationArg>,
    queue_timeout: Option<DurationArg>,
    run_timeout: Option<DurationArg>,
    heartbeat_timeout: Option<DurationArg>,
    outage_timeout: Option<DurationArg>,
}

impl From<Config> for Temporal {
    fn from(config: Config) -> Self {
        let mut server = Server::new(config.url);
        server.namespace = config.namespace.unwrap_or(server.namespace);
        server.key = config.api_key_file.map(Key::File);
        (server.tls_ca, server.tls_server_name) = (config.tls_ca, config.tls_server_name);
        (server.tls_cert, server.tls_key) = (config.tls_cert, config.tls_key);
        let mut plugin = Self { queues: config.queues, ..Self::new(server) };
        let timeouts = &mut plugin.timeouts;
        for (timeout, given) in [
            (&mut timeouts.submit, config.submit_timeout),
            (&mut timeouts.queue, config.queue_timeout),
            (&mut timeouts.run, config.run_timeout),
            (&mut timeouts.heartbeat, config.heartbeat_timeout),
            (&mut timeouts.outage, config.outage_timeout),
        ] {
            *timeout = given.map_or(*timeout, Duration::from);
        }
        plugin
    }
}

impl Temporal {
    /// Passes the path of each key and certificate through `resolve`: for a config file whose
    /// paths are relative to itself.
    pub fn resolve_paths(mut self, resolve: impl Fn(&Path) -> PathBuf) -> Self {
        let Server { key, tls_ca, tls_cert, tls_key, .. } = &mut self.server;
        if let Some(Key::File(path)) = key {
            *path = resolve(path);
        }
        for path in [tls_ca, tls_cert, tls_key].into_iter().flatten() {
            *path = resolve(path);
        }
        self
    }
}
