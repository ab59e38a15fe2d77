//! Plugins, background jobs, sessions and the held query, on [`scopetree`].
//!
//! A [`Host`] has one [`Location`] per working directory. A location runs a list of
//! [`Plugin`]s, which register [`Tool`]s, and has [`Session`]s, which call them. A tool may start
//! a [`Job`]; the session hears of its end once, as a [`Notice`]. [`Session::query`] asks one
//! question and holds the answer until that background work has been taken into account.
//!
//! ```
//! use scopetree_host::testing::{ScriptedModel, last_user_text};
//! use scopetree_host::{
//!     Activation, Agent, Host, JobSpec, ModelReply, NoArguments, PluginEntry, SessionOptions, Tool,
//! };
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> anyhow::Result<()> {
//! let counter = PluginEntry::from_fn("counter", async |plugin: Activation| {
//!     plugin.tool(Tool::new("count", "Counts in the background.", async |call, _: NoArguments| {
//!         let job = call.start_job(JobSpec::new("count"), async |_scope| {
//!             tokio::time::sleep(std::time::Duration::from_millis(50)).await;
//!             Ok("42 sheep".to_owned())
//!         });
//!         Ok(format!("started {}", job.await?.id()))
//!     }))?;
//!     Ok(())
//! });
//! let model = ScriptedModel::new()
//!     .call("count", serde_json::json!({}))
//!     .otherwise(|messages| ModelReply::text(last_user_text(messages)));
//!
//! let host = Host::builder().build().await?;
//! let location = host.location(".")?;
//! location.activate([counter]).await?;
//! let session = location.open(SessionOptions::new().backend(Agent::new(model))).await?;
//! let outcome = session.query("How many?").await?.outcome().await;
//! assert!(outcome.text.contains("42 sheep"));
//! host.close().await?;
//! # Ok(()) }
//! ```
#![forbid(unsafe_code)]

mod agent;
mod backend;
mod base;
mod data;
mod driver;
mod env;
mod host;
mod job;
mod location;
mod plugin;
mod session;
mod state;
pub mod store;
#[cfg(feature = "testing")]
pub mod testing;
mod tool;

/// The version of `anyhow` whose `Result` this crate's traits return.
pub use anyhow;
/// The attribute that implementations of this crate's traits need.
pub use async_trait::async_trait;
/// The version of `schemars` whose `JsonSchema` describes a tool's arguments.
pub use schemars;
/// The core that this host is built on.
pub use scopetree;
/// The version of `serde_json` whose `Value` appears in this API.
pub use serde_json;

pub use agent::{Agent, Model, ModelError, ModelErrorKind, ModelReply, ModelRequest};
pub use backend::{Backend, Link};
pub use base::{
    ApprovalId, Backoff, Deadlines, DurationArg, Error, ErrorCode, HostId, JobId, Limits,
    SessionId, WakeId, parse_duration, util,
};
pub use data::{
    AnswerFormat, Approval, ApprovalRequest, ApprovalState, ApprovalStatus, Budget, Ceiling,
    Checked, Compaction, Decision, Event, Finish, HoldInfo, Image, JobKind, JobState, JobStatus,
    JobUpdate, Message, ModelCall, Notice, Offer, Outcome, PluginInfo, PluginMessage,
    PluginProblem, Prompt, QueryOptions, Rebuild, Released, StopOutcome, StopReport, Task,
    Terminal, ToolResult, ToolSpec, ToolUse, UpdateReason, Usage, Wake, WakeSpec, brief,
};
pub use driver::{Events, Query, Receipt};
pub use host::{Blocker, Host, HostBuilder, HostSnapshot, LocationSnapshot, SessionSnapshot};
pub use job::{Chunk, Control, Ending, Job, JobSpec, Output, ProcessInfo, Progress, Work};
pub use location::Location;
pub use plugin::{Activation, Needs, Plugin, PluginEntry, PluginState, Reload};
pub use session::{
    AgentSpec, JobContext, Recovered, Runner, Session, SessionOptions, SubagentSpec,
};
pub use state::Cursor;
pub use store::SessionInfo;
pub use tool::{NoArguments, Reply, Tool, ToolCall, parse_arguments};
