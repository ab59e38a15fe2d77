//! Serves scopetree sessions to editors and orchestrators, over version 1 of the
//! [Agent Client Protocol](https://agentclientprotocol.com).
//!
//! Each prompt runs as a [query](scopetree_host::Session::query), so the client's turn stays open
//! until the background work is done. You choose each session's host, plugins and backend.
//!
//! ```no_run
//! use scopetree_acp::{Server, SessionRequest};
//! use scopetree_host::{Backend, Host};
//! use scopetree_tools::{Jobs, Permissions, Shell};
//!
//! async fn serve(scope: &scopetree::Scope, agent: impl Backend + Clone) -> anyhow::Result<()> {
//!     let server = Server::new(async move |request: SessionRequest| {
//!         let host = Host::builder().parent(request.scope()).build().await?;
//!         let mut plugins = vec![Permissions::new().into(), Shell::new().into(), Jobs::new().into()];
//!         plugins.extend(request.mcp_servers());
//!         host.location_async(request.cwd()).await?.activate(plugins).await?;
//!         Ok(request.open(&host, request.options().backend(agent)).await?)
//!     });
//!     Ok(server.serve_stdio(scope).await?)
//! }
//! ```
//!
//! # What the client sees
//!
//! | In scopetree | In the client |
//! |---|---|
//! | The model's text | Message chunks. A subagent's text is left out, since it comes back as its answer. |
//! | A tool call, also a subagent's | A tool call. That of a foreground command shows its latest output. |
//! | Waiting for background work | A tool call in progress, titled `Waiting for …` |
//! | A job's notice | A finished tool call, with the job's label and output |
//! | A warning, a retry, a stale answer | A quoted paragraph in the message |
//! | The [`Outcome`](scopetree_host::Outcome) | `_meta.scopetree` of the prompt's response |
//! | A limit | The stop reason `max_turn_requests` |
//! | A failed query | An error response, with the outcome as its `data.scopetree` |
//!
//! A message from the client may have 32 MiB and 65,536 JSON values. A client that stops reading
//! pauses the model. One client can have 256 sessions open.
#![forbid(unsafe_code)]

mod approver;
mod client;
mod content;
mod conversation;
mod history;
mod request;
mod server;
mod sessions;
mod updates;
mod wire;

pub use self::approver::Approver;
pub use self::request::SessionRequest;
pub use self::server::Server;
