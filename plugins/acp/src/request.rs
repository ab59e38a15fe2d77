//! What a client asks for when it opens a session.

use std::path::{Path, PathBuf};

use agent_client_protocol::v1::schema::McpServer;
use scopetree::Scope;
use scopetree_host::{Error, Host, PluginEntry, Session, SessionId, SessionOptions};
use scopetree_mcp::McpPlugin;
use scopetree_tools::Permissions;

use crate::Approver;

/// Short enough for a plugin's name, with a number added.
const NAME_CHARS: usize = 28;

/// A client's request to create a session or to load a stored one. Prepare a host, and then call
/// [`open`](Self::open).
#[derive(Debug)]
pub struct SessionRequest {
    pub(crate) cwd: PathBuf,
    pub(crate) stored: Option<SessionId>,
    pub(crate) mcp_servers: Vec<PluginEntry>,
    pub(crate) scope: Scope,
    pub(crate) approver: Approver,
}

impl SessionRequest {
    /// The session's working directory, as an absolute path.
    pub fn cwd(&self) -> &Path {
        &self.cwd
    }

    /// The session to load, or `None` for a new one.
    pub fn stored(&self) -> Option<&SessionId> {
        self.stored.as_ref()
    }

    /// The client's MCP servers, as plugins to activate after your own.
    ///
    /// Plugins belong to a location. Only a host per session keeps one session's servers from
    /// another session in the same directory.
    pub fn mcp_servers(&self) -> Vec<PluginEntry> {
        self.mcp_servers.clone()
    }

    /// A scope for what should end with the session. It closes when the client closes the session
    /// or leaves.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// An approver that sends permission requests to the client.
    pub fn approver(&self) -> Approver {
        self.approver.clone()
    }

    /// Session options that use [`approver`](Self::approver). Add a backend to them.
    pub fn options(&self) -> SessionOptions {
        let approver = self.approver();
        SessionOptions::new()
            .approver(async move |request| approver.decide(request, &Permissions::new()).await)
    }

    /// Opens or resumes the session in `host`. It closes with [`scope`](Self::scope), which keeps a
    /// clone of `host` until then.
    pub async fn open(&self, host: &Host, options: SessionOptions) -> Result<Session, Error> {
        let (location, options) = (host.location_async(&self.cwd).await?, options.paused());
        let session = match &self.stored {
            Some(id) => location.resume(id, options).await?,
            None => location.open(options).await?,
        };
        let (open, host) = (session.clone(), host.clone());
        self.scope.defer(async move |_| {
            let closed = open.close().await;
            drop(host);
            Ok(closed?)
        })?;
        Ok(session)
    }
}

pub(crate) fn as_plugins(servers: Vec<McpServer>) -> Result<Vec<PluginEntry>, Error> {
    let mut names = Vec::new();
    let plugin = |server| match server {
        McpServer::Stdio(server) => {
            let plugin = McpPlugin::new(free_name(&server.name, &mut names), server.command);
            let set = |plugin: McpPlugin, (name, value)| plugin.env(name, value);
            let variables = server.env.into_iter().map(|variable| (variable.name, variable.value));
            Ok(variables.fold(plugin.args(server.args), set).into())
        }
        McpServer::Http(server) => {
            let plugin = McpPlugin::http(free_name(&server.name, &mut names), server.url);
            let headers = server.headers.into_iter();
            Ok(headers.fold(plugin, |plugin, it| plugin.header(it.name, it.value)).into())
        }
        _ => Err(Error::invalid("an MCP server must use stdio or streamable HTTP")),
    };
    servers.into_iter().map(plugin).collect()
}

/// Editors allow any name, and providers allow few characters in a tool's.
fn free_name(wanted: &str, taken: &mut Vec<String>) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    let stem: String = wanted.trim().chars().take(NAME_CHARS).map(plain).collect();
    let (mut name, mut number) = (stem.clone(), 1);
    while name.is_empty() || taken.contains(&name) {
        number += 1;
        name = format!("{stem}{number}");
    }
    taken.push(name.clone());
    name
}
