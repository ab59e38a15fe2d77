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

mod backend;
mod clock;
mod duration;
mod error;
mod event;
mod host;
mod id;
mod job;
mod limits;
mod location;
mod message;
mod model;
mod monitor;
mod plugin;
mod query;
mod session;
mod snapshot;
pub mod store;
#[cfg(feature = "testing")]
pub mod testing;
mod text;
mod tool;
pub mod util;
mod wake;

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

pub use backend::{Agent, Backend, Checked, Control, Link, Task, Terminal};
pub use duration::{DurationArg, parse_duration};
pub use error::{Error, ErrorCode};
pub use event::{Event, Outcome, Released, Usage};
pub use host::{Host, HostBuilder};
pub use id::{HostId, JobId, SessionId, WakeId};
pub use job::{
    Chunk, Ending, Job, JobContext, JobKind, JobSpec, JobState, JobStatus, Notice, Output,
    ProcessInfo, Progress, Recovered, Runner, StopOutcome, StopReport, Work,
};
pub use limits::{Deadlines, Limits};
pub use location::Location;
pub use message::{Message, ToolUse};
pub use model::{Model, ModelReply, ModelRequest};
pub use plugin::{Activation, Plugin, PluginEntry, PluginInfo, PluginProblem, Rebuild};
pub use query::{Ceiling, HoldInfo, Query, QueryOptions};
pub use session::{
    Approval, ApprovalRequest, Cursor, Events, Receipt, Session, SessionOptions, SubagentSpec,
};
pub use snapshot::{Blocker, HostSnapshot, LocationSnapshot, SessionSnapshot};
pub use tool::{
    Decision, NoArguments, Reply, Tool, ToolCall, ToolResult, ToolSpec, parse_arguments,
};
pub use wake::{Wake, WakeSpec};
