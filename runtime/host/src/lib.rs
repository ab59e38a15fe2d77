//! A runtime for agents whose tools start background work, built on [`scopetree`].
//!
//! A [`Host`] has one [`Location`] per working directory. A location runs a list of
//! [`Plugin`]s, which register [`Tool`]s, and has [`Session`]s, which call them. A tool may start
//! a background [`Job`]. When the job ends, its session is told once, by a [`Notice`].
//! [`Session::query`] sends a prompt, and holds back the answer until the agent has seen the
//! results of that background work.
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
//!
//! # Terms
//!
//! | Term | Meaning |
//! |---|---|
//! | Backend | What answers a session's prompts: the built-in [`Agent`] loop, or another [`Backend`]. |
//! | Turn | One run of the backend, from some input to an answer. |
//! | Step | One model call within a turn, with the tool calls that it asks for. |
//! | Task, service | The two [kinds](JobKind) of job. A query waits for tasks, but not for services. |
//! | Detached job | A job that keeps running after its session and its host have closed. |
//! | Ending | A job's final state and result. |
//! | Acknowledge | To record that an ending was delivered to the agent, so that it is not sent again. |
//! | Hold | A query's wait, once it has an answer, for running tasks and the turns that they cause. |
//! | Ceiling | The [time limit](Ceiling) of a hold. |
//! | Wake | A prompt that is [scheduled](Session::schedule) for later. |
//! | Rebuild | A [change](Location::activate) of a location's plugins while its sessions stay open. |
//! | Guard | A plugin [without which](Plugin::is_guard) all tool calls are refused. |
//!
//! # Extension points
//!
//! | To add | Implement |
//! |---|---|
//! | Tools, hooks or services | [`Plugin`] |
//! | A model provider | [`Model`] |
//! | Another agent loop, or an external agent program | [`Backend`] |
//! | A kind of job | [`Work`], and [`Runner`] to find it again after a restart |
//! | A database | [`store::Store`] |
//!
//! # Cargo features
//!
//! - `testing`: the `testing` module, with a test host, a scripted model and a simulation.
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
