//! `scopetree jobs`: the jobs in a state directory, whichever host started them.

mod inspector;
mod list;
mod logs;
mod stop;

use std::time::Duration;

use clap::{Args, Subcommand};
use scopetree_host::parse_duration;

use self::inspector::Inspector;
use crate::console;
use crate::context::Context;
use crate::exit::{Exit, Failure};
use crate::listing::write_failure;

#[derive(Debug, Args)]
pub(crate) struct JobsArgs {
    /// Print one JSON object a line
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Print a job's output
    Logs {
        id: String,
        /// Keep printing until the job ends
        #[arg(long, short)]
        follow: bool,
    },
    /// Stop a job and everything that it started
    Stop {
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
            None => list::run(&inspector, args.json).await,
            Some(Action::Logs { id, follow }) => {
                logs::run(&inspector, id, *follow, args.json).await
            }
            Some(Action::Stop { id, grace }) => stop::run(&inspector, id, *grace, args.json).await,
        }
    };
    context.signals.or_stop(work).await.unwrap_or_else(|signal| Ok(Exit::Signal(signal)))
}

async fn print(text: String) -> Result<Exit, Failure> {
    console::print(text).await.map_or_else(write_failure, |()| Ok(Exit::Success))
}
