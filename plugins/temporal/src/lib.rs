//! Runs shell jobs on other machines, through [Temporal](https://temporal.io).
//!
//! The [`Temporal`] plugin gives the `shell` tool a `queue` argument, and a [`Worker`] runs the
//! commands sent to its queue. Notices and queries treat a remote job like a local one.
//! Each is one standalone activity with one attempt, so a command never runs twice.
//!
//! **Whoever can submit to a queue can run any command on its workers.**
//!
//! ```no_run
//! use scopetree_host::{Host, PluginEntry};
//! use scopetree_temporal::{Server, Temporal, Worker};
//! use scopetree_tools::{Jobs, Shell};
//!
//! # async fn example(host: Host, scope: scopetree::Scope) -> anyhow::Result<()> {
//! let server = Server::new("http://127.0.0.1:7233");
//!
//! // Where the agent runs:
//! let plugins: [PluginEntry; 3] =
//!     [Shell::new().into(), Jobs::new().into(), Temporal::new(server.clone()).into()];
//! host.location(".")?.activate(plugins).await?;
//!
//! // Where the commands run, until `scope` closes:
//! let worker = Worker::new(server, "builds").max_jobs(4).start(&scope).await?;
//! worker.ended().await?;
//! # Ok(()) }
//! ```
#![forbid(unsafe_code)]

mod client;
mod outcome;
mod plugin;
mod server;
mod tail;
mod wire;
mod worker;

pub use plugin::Temporal;
pub use server::Server;
pub use worker::{RunningWorker, Worker};
