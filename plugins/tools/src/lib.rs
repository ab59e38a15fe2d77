//! Shell, job, subagent, permission, audit and wake plugins for scopetree.

mod jobs;
mod shell;

pub use jobs::{JobReport, Jobs};
pub use shell::{Shell, ShellArguments, ShellStdin};
