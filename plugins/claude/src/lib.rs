//! The Claude Code CLI as a [`Backend`](scopetree_host::Backend).
//!
//! Claude Code writes a `result` at the end of every turn, also while its background subagents and
//! shells still run. [`ClaudeCode`] reports its turns and tasks to the host, whose query holds back
//! each answer until it is final. The CLI runs supervised, so nothing that it starts outlives
//! its session.
//!
//! Tasks come from `background_tasks_changed` and the Stop hook, and wakes from that hook's
//! `session_crons`, which gives only a prompt's first 1,000 characters. A missing or malformed list
//! changes nothing. A query's usage is the CLI's running total less what earlier queries were
//! charged; a total that falls, as after `/clear`, counts as a new start.
//!
//! ```no_run
//! use scopetree_claude::ClaudeCode;
//! use scopetree_host::{Host, SessionOptions};
//!
//! # #[tokio::main] async fn main() -> anyhow::Result<()> {
//! let claude = ClaudeCode::new("claude").allowed_tools(["Agent", "Read", "Grep"]);
//! let host = Host::builder().build().await?;
//! let session = host.location(".")?.open(SessionOptions::new().backend(claude)).await?;
//! let outcome = session.query("Review each crate in a subagent.").await?.outcome().await;
//! println!("{:?}: {}", outcome.released, outcome.text);
//! host.close().await?;
//! # Ok(()) }
//! ```
#![forbid(unsafe_code)]

mod bare;
mod calls;
mod cli;
mod cost;
mod input;
mod lines;
mod message;
mod options;
mod plugins;
mod requests;
mod shared;
mod tasks;
mod terminal;
mod translate;
mod turns;

pub use message::{BackgroundTask, Block, Content, Kind, Message, SessionState, TurnResult};
pub use options::ClaudeCode;
