//! `scopetree jobs`: the jobs in a state directory, whichever host started them.

mod filter;
mod inspector;
mod list;
mod logs;
mod stop;

use std::time::Duration;

use clap::{Args, Subcommand};
use scopetree_host::parse_duration;

use self::filter::{Filter, resolve};
use self::inspector::Inspector;
use crate::context::Context;
use crate::exit::{Exit, Failure};
use crate::listing::print;

#[derive(Debug, Args)]
pub(crate) struct JobsArgs {
    /// Print one JSON object per line
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    filter: Filter,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Print a job's output
    Logs {
        /// The job's id, or either end of it
        id: String,
        /// Keep printing until the job ends
        #[arg(long, short)]
        follow: bool,
    },
    /// Stop a job and everything that it started
    Stop {
        /// The job's id, or either end of it
        id: String,
        /// How long it gets to end by itself before it is killed
        #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "3s")]
        grace: Duration,
    },
}

pub(crate) async fn run(args: JobsArgs, context: &Context) -> Result<Exit, Failure> {
    let work = async {
        let inspector = Inspector::open(context).await?;
        match &args.action {
            None => list::run(&inspector, &args.filter, args.json).await,
            Some(_) if !args.filter.is_empty() => {
                Err(Failure::usage("--running, --session and --dir only filter the list"))
            }
            Some(Action::Logs { id, follow }) => {
                let id = resolve(&inspector, id).await?;
                logs::run(&inspector, id.as_str(), *follow, args.json).await
            }
            Some(Action::Stop { id, grace }) => {
                let id = resolve(&inspector, id).await?;
                stop::run(&inspector, id.as_str(), *grace, args.json).await
            }
        }
    };
    context.signals.or_stop(work).await.unwrap_or_else(|signal| Ok(Exit::Signal(signal)))
}
