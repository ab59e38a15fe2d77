//! `scopetree completions`.

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use crate::cli::Cli;
use crate::exit::{Exit, Failure};
use crate::listing::print;

#[derive(Debug, Args)]
pub(crate) struct CompletionsArgs {
    /// The shell
    shell: Shell,
}

pub(crate) async fn run(args: CompletionsArgs) -> Result<Exit, Failure> {
    // The generator panics if a write fails, as one to a closed stdout does.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "scopetree", &mut script);
    print(String::from_utf8_lossy(&script).into_owned()).await
}
