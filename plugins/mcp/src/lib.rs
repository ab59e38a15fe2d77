//! The Model Context Protocol for scopetree, in both directions.
//!
//! - [`Server`] offers a session's tools to an MCP client.
//! - [`McpPlugin`] offers the tools and hooks of someone else's MCP server to sessions.
//!
//! ```no_run
//! use scopetree_host::{Host, SessionOptions};
//! use scopetree_mcp::{McpPlugin, Server};
//!
//! # #[tokio::main] async fn main() -> anyhow::Result<()> {
//! let host = Host::builder().build().await?;
//! let location = host.location(".")?;
//! location.activate([McpPlugin::new("notes", "notes-server").arg("--stdio").into()]).await?;
//! let session = location.open(SessionOptions::new()).await?;
//! let served = Server::new(session).serve_stdio().await;
//! host.close().await?;
//! # Ok(served?) }
//! ```
#![forbid(unsafe_code)]

mod client;
mod lines;
mod server;

pub use client::McpPlugin;
pub use server::{ServeError, Server};

/// The longest line that is read, from a client or a server. The rest of a longer one is skipped.
const MAX_LINE_BYTES: usize = 8 << 20;

/// `text` in at most `limit` characters, the last of which marks a cut.
fn clip(text: &str, limit: usize) -> String {
    match text.chars().nth(limit) {
        Some(_) => text.chars().take(limit.saturating_sub(1)).chain(['…']).collect(),
        None => text.to_owned(),
    }
}

fn implementation() -> rmcp::model::Implementation {
    rmcp::model::Implementation::new("scopetree", env!("CARGO_PKG_VERSION"))
}
