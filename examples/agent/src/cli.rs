//! The flags that all subcommands share.

use std::num::NonZeroU32;
use std::path::PathBuf;

use clap::{Args, Parser};

use crate::commands::Command;

/// An agent whose background work never outlives it, and whose results are never lost
#[derive(Debug, Parser)]
#[command(name = "scopetree", bin_name = "scopetree", version, max_term_width = 100)]
pub(crate) struct Cli {
    #[command(flatten)]
    pub(crate) common: Common,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Common options")]
pub(crate) struct Common {
    /// Where sessions, jobs and logs are kept [default: ~/.local/state/scopetree]
    #[arg(long, global = true, value_name = "DIR")]
    pub(crate) state: Option<PathBuf>,
    /// The config file [default: ~/.config/scopetree/config.toml]
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Where the tools work [default: the current directory]
    #[arg(long, global = true, value_name = "DIR")]
    pub(crate) cwd: Option<PathBuf>,
}

/// Parses a flag's count. The standard parser's words for 0 are about Rust's types.
pub(crate) fn at_least_one(text: &str) -> Result<NonZeroU32, String> {
    text.trim().parse().map_err(|_| format!("write a whole number from 1 to {}", u32::MAX))
}
