//! Someone else's MCP server as a plugin.

mod connection;
mod hooks;
mod http;
mod inbound;
mod names;
mod results;
mod server;
mod settings;
mod tools;
mod watch;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use futures::{FutureExt, future::BoxFuture};
use scopetree_host::{Activation, Backoff, Location, Needs, Plugin, async_trait};
use serde::{Deserialize, Deserializer};

use self::{connection::Connection, settings::Settings, tools::Tools};
use crate::clip;

/// The most JSON values in one message from a server.
const MAX_VALUES: usize = 1 << 18;
const MAX_INSTRUCTION_CHARS: usize = 8192;

/// A plugin that offers an MCP server's tools as `NAME__TOOL`, and passes on its instructions.
///
/// Its id is `mcp:NAME`. The server is a [program](Self::new) or a [URL](Self::http). If it dies or
/// does not start, it is restarted with a backoff.
///
/// In a config, the keys are `name`, `command` or `url`, `headers`, and the names of the other
/// methods. There, a leading `~` in `command`, `args`, `cwd` and `watch` is the home directory.
#[derive(Clone)]
#[must_use]
pub struct McpPlugin {
    id: String,
    settings: Settings,
}

impl McpPlugin {
    /// Runs `command`, a program and not a shell line. `name` is up to 32 ASCII letters, digits,
    /// `_` and `-`; with any other, the activation fails.
    ///
    /// The server and all that it starts end with the plugin's activation. Of the host's
    /// environment it gets only `HOME`, `PATH`, the locale and the like, so no keys.
    pub fn new(name: impl AsRef<str>, command: impl Into<PathBuf>) -> Self {
        let (name, command) = (name.as_ref().to_owned(), Some(command.into()));
        Self::with(Settings { name, command, ..Settings::default() })
    }

    /// Connects to `url` over streamable HTTP. `name` is as for [`new`](Self::new).
    ///
    /// Only redirects within the URL's origin are followed, so no header reaches another.
    pub fn http(name: impl AsRef<str>, url: impl Into<String>) -> Self {
        let (name, url) = (name.as_ref().to_owned(), Some(url.into()));
        Self::with(Settings { name, url, ..Settings::default() })
    }

    fn with(settings: Settings) -> Self {
        Self { id: format!("mcp:{}", settings.name), settings }
    }

    /// Sends the value of this environment variable as a bearer token.
    pub fn token_env(mut self, name: impl Into<String>) -> Self {
        self.settings.token_env = Some(name.into());
        self
    }

    /// Sends a header with every HTTP request.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.headers.insert(name.into(), value.into());
        self
    }

    /// Adds an argument.
    pub fn arg(mut self, arg: impl Into<String>) -> Self {
        self.settings.args.push(arg.into());
        self
    }

    /// Adds several arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.env.insert(name.into(), value.into());
        self
    }

    /// Lets the server inherit one of the host's variables, such as a key.
    pub fn pass_env(mut self, name: impl Into<String>) -> Self {
        self.settings.pass_env.push(name.into());
        self
    }

    /// Sets the working directory, taken from the location's, which is also the default.
    pub fn cwd(mut self, dir: impl Into<PathBuf>) -> Self {
        self.settings.cwd = Some(dir.into());
        self
    }

    /// Offers only these tools, by the server's names for them.
    pub fn tools(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.tools = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// How long the server has to list its tools. Default: 25 s. The host's
    /// [activation deadline](scopetree_host::Deadlines::activation) also holds.
    pub fn start_timeout(mut self, limit: Duration) -> Self {
        self.settings.start_timeout = Some(limit.into());
        self
    }

    /// How long a call may go without an answer or progress before it is cancelled. Default: 5 min,
    /// or an hour with [`background_after`](Self::background_after).
    pub fn call_timeout(mut self, limit: Duration) -> Self {
        self.settings.call_timeout = Some(limit.into());
        self
    }

    /// Lets a call that takes longer than this go on as a background job, whose notice has the
    /// result. The job holds a query, and is stopped if the plugin is.
    pub fn background_after(mut self, wait: Duration) -> Self {
        self.settings.background_after = Some(wait.into());
        self
    }

    /// Uses the hooks that the server lists at `experimental.scopetree.hooks`, and lets it send
    /// `scopetree/notify`. This makes the plugin a [guard](Plugin::is_guard).
    pub fn hooks(mut self) -> Self {
        self.settings.hooks = true;
        self
    }

    /// How long one of its hooks may take. Default: the host's
    /// [hook deadline](scopetree_host::Deadlines::hook).
    pub fn hook_timeout(mut self, limit: Duration) -> Self {
        self.settings.hook_timeout = Some(limit.into());
        self
    }

    /// Restarts the server when the content of one of these files changes. A relative path starts
    /// at the server's working directory.
    pub fn watch(mut self, files: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.settings.watch.extend(files.into_iter().map(Into::into));
        self
    }
}

impl<'de> Deserialize<'de> for McpPlugin {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut settings = Settings::deserialize(deserializer)?;
        settings.check().map_err(serde::de::Error::custom)?;
        settings.expand_home();
        Ok(Self::with(settings))
    }
}

#[async_trait]
impl Plugin for McpPlugin {
    fn id(&self) -> &str {
        &self.id
    }

    fn is_guard(&self) -> bool {
        self.settings.hooks
    }

    fn revision(&self) -> String {
        format!("{:?}", self.settings)
    }

    fn needs(&self) -> Option<Needs> {
        Some(Needs::nothing())
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new())
    }

    fn changed(&self, location: &Location) -> Option<BoxFuture<'static, ()>> {
        let files = self.settings.watched(location.cwd());
        (!files.is_empty()).then(|| watch::changed(files).boxed())
    }

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        let started = self.start(plugin.clone()).await;
        if started.is_err() && self.settings.hooks {
            hooks::assume_redaction(&plugin);
        }
        started
    }
}

impl McpPlugin {
    async fn start(&self, plugin: Activation) -> anyhow::Result<()> {
        let (settings, cwd) = (&self.settings, plugin.location().cwd());
        let name = &settings.name;
        let named = || format!("the MCP server {name:?}");
        settings.check().with_context(named)?;
        watch::check(&settings.watched(cwd)).with_context(named)?;
        let address = settings.address(&self.id, cwd).with_context(named)?;
        let on_notify = settings.hooks.then(|| hooks::on_notify(&plugin, name));
        let (connection, listed) =
            Connection::start(plugin.scope(), settings, &address, on_notify).await?;
        let connection = Arc::new(connection);
        let tools =
            Tools::offer(&plugin, settings, &connection, listed.clone()).with_context(named)?;
        if settings.hooks {
            hooks::register(&plugin, &connection).with_context(named)?;
        }
        if let Some(limit) = settings.hook_timeout {
            plugin.hook_deadline(limit.into())?;
        }
        let instructions = connection.info.instructions.as_deref().unwrap_or_default().trim();
        if !instructions.is_empty() {
            let text = clip(instructions, MAX_INSTRUCTION_CHARS);
            plugin.instructions(format!("The MCP server of the `{name}__` tools says:\n{text}"))?;
        }
        plugin.scope().clone().fork("follow", async move |_| {
            let error = tokio::select! {
                biased;
                error = connection.server.ended() => error,
                never = tools.follow(listed) => match never {},
                never = connection.subscribe() => match never {},
            };
            tools.let_calls_end().await;
            plugin.fail(error);
            Ok(())
        });
        Ok(())
    }
}

/// Leaves out the settings, which may hold secrets.
impl std::fmt::Debug for McpPlugin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("McpPlugin").field("id", &self.id).finish_non_exhaustive()
    }
}
