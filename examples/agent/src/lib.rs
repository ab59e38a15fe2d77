//! The `scopetree` program: argument parsing, wiring and rendering.
//!
//! This crate has no API. To embed an agent, use `scopetree-host`.

mod app;
mod backend;
mod cli;
mod commands;
mod config;
mod console;
mod context;
mod control;
mod exit;
mod listing;
mod log;
mod script;
mod signals;
mod text;
mod toml_file;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use scopetree::Scope;

use crate::cli::Cli;
use crate::context::Context;
use crate::exit::{Exit, Failure};
use crate::signals::Signals;

/// For whatever a command left open by returning early.
const CLOSE_DEADLINE: Duration = Duration::from_secs(30);

#[doc(hidden)]
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    log::install();
    let exit = match tokio::runtime::Runtime::new() {
        Ok(runtime) => {
            let exit = runtime.block_on(run(cli));
            // A read of stdin or a write to a stalled stdout cannot be interrupted.
            runtime.shutdown_background();
            exit
        }
        Err(error) => Failure::failed(format!("cannot start the runtime: {error}")).report(),
    };
    log::flush();
    exit.into()
}

async fn run(cli: Cli) -> Exit {
    let root = Scope::root("scopetree");
    let signals = match Signals::listen(&root) {
        Ok(signals) => signals,
        Err(error) => return Failure::failed(format!("cannot handle signals: {error}")).report(),
    };
    let context = Context { common: cli.common, scope: Scope::clone(&root), signals };
    let mut exit = cli.command.run(&context).await.unwrap_or_else(Failure::report);
    let signal = context.signals.received();
    if let Err(error) = root.close_within(CLOSE_DEADLINE).await {
        exit = Failure::from(error).report();
    }
    signal.map_or(exit, Exit::Signal)
}
