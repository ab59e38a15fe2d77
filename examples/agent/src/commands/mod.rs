//! One module per subcommand.

mod acp;
mod ceiling;
mod completions;
mod jobs;
mod limits;
mod mcp;
mod run;
mod sessions;
mod tree;
pub(crate) mod worker;

use clap::Subcommand;

use crate::context::Context;
use crate::exit::{Exit, Failure};

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Ask one question, and hold the answer until its background work is done
    Run(Box<run::RunArgs>),
    /// Serve an editor over the Agent Client Protocol, on stdin and stdout
    Acp(Box<acp::AcpArgs>),
    /// Serve the shell and job tools over MCP, on stdin and stdout
    Mcp(mcp::McpArgs),
    /// Run the shell jobs that agents send to a Temporal queue
    Worker(Box<worker::WorkerArgs>),
    /// List the jobs in the state directory, live and past, or read or stop one
    Jobs(jobs::JobsArgs),
    /// List the stored sessions, newest first, or print one's conversation
    Sessions(sessions::SessionsArgs),
    /// Show what each running host is doing, and what holds its queries
    Tree(tree::TreeArgs),
    /// Watch a scripted agent use real background jobs. It needs no key
    Demo(run::DemoArgs),
    /// Print a script that lets a shell complete this program's arguments
    Completions(completions::CompletionsArgs),
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<Exit, Failure> {
        match self {
            Self::Run(args) => run::run(*args, context).await,
            Self::Acp(args) => acp::run(*args, context).await,
            Self::Mcp(args) => mcp::run(args, context).await,
            Self::Worker(args) => worker::run(*args, context).await,
            Self::Jobs(args) => jobs::run(args, context).await,
            Self::Sessions(args) => sessions::run(args, context).await,
            Self::Tree(args) => tree::run(args, context).await,
            Self::Demo(args) => run::run(args.into(), context).await,
            Self::Completions(args) => completions::run(args).await,
        }
    }
}
