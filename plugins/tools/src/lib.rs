//! The standard plugins for a [`scopetree_host::Host`].
//!
//! | Plugin | What it does |
//! |---|---|
//! | [`Shell`] | Runs scripts as jobs. |
//! | [`Jobs`] | Lets the model read, wait for, write to, stop and list its jobs. |
//! | [`Subagents`] | Lets the model start subagents. |
//! | [`Wakes`] | Lets the model schedule prompts for later. |
//! | [`Project`] | Tells the model its directory, its system, the date and the project's `AGENTS.md`. |
//! | [`Permissions`] | Allows or denies tool calls by rule, or sends them to the approver. |
//! | [`Audit`] | Appends every tool call to a file. |

mod audit;
mod jobs;
mod permissions;
mod project;
mod shell;
mod subagent;
mod wake;

pub use audit::Audit;
pub use jobs::{JobReport, Jobs};
pub use permissions::{Permissions, StandingApprovals};
pub use project::Project;
pub use shell::{Shell, ShellArguments, ShellStdin};
pub use subagent::Subagents;
pub use wake::Wakes;
