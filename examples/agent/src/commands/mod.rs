//! One module per subcommand.

mod jobs;
mod mcp;
mod run;
mod tree;
pub(crate) mod worker;

use clap::Subcommand;

use crate::context::Context;
use crate::exit::{Exit, Failure};

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Ask one question, and hold the answer until its background work is done
    Run(Box<run::RunArgs>),
    /// Serve the shell and job tools over MCP, on stdin and stdout
    Mcp(mcp::McpArgs),
    /// Run the shell jobs that agents send to a Temporal queue
    Worker(Box<worker::WorkerArgs>),
    /// List the jobs in the state directory, live and past, or read or stop one
    Jobs(jobs::JobsArgs),
    /// Show what each running host is doing, and what holds its queries
    Tree(tree::TreeArgs),
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<Exit, Failure> {
        match self {
            Self::Run(args) => run::run(*args, context).await,
            Self::Mcp(args) => mcp::run(args, context).await,
            Self::Worker(args) => worker::run(*args, context).await,
            Self::Jobs(args) => jobs::run(args, context).await,
            Self::Tree(args) => tree::run(args, context).await,
        }
    }
}
