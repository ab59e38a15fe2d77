//! Shell, job, subagent, permission, audit and wake plugins for scopetree.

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
