//! One module per subcommand.

mod run;

use clap::Subcommand;

use crate::context::Context;
use crate::exit::{Exit, Failure};

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Ask one question, and hold the answer until its background work is done
    Run(Box<run::RunArgs>),
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<Exit, Failure> {
        match self {
            Self::Run(args) => run::run(*args, context).await,
        }
    }
}
