//! The `scopetree` program, and the parts of it that other programs can use.
//!
//! - [`Program`] is the whole command line, for a build of `scopetree` with your own plugins.
//! - [`Catalogue`] lists the plugins that a config file can name.
//! - [`ConfigFile`] keeps the plugins of an embedded host in step with such a file.
//!
//! To embed an agent, start with `scopetree-host`.

mod app;
mod backend;
mod cli;
mod commands;
mod config;
mod console;
mod context;
mod exit;
mod listing;
mod log;
#[cfg(feature = "otel")]
mod otel;
mod script;
mod signals;
mod text;
mod toml_file;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use scopetree::Scope;

use crate::cli::Cli;
pub use crate::config::{Catalogue, ConfigFile};
use crate::context::Context;
use crate::exit::{Exit, Failure};
use crate::signals::Signals;

/// For whatever a command left open by returning early.
const CLOSE_DEADLINE: Duration = Duration::from_secs(30);

/// The `scopetree` command line, with a choice of plugins.
///
/// ```no_run
/// use scopetree_agent::{Catalogue, Program};
///
/// fn main() -> std::process::ExitCode {
///     Program::new(Catalogue::new().enable("wake")).main()
/// }
/// ```
#[derive(Debug)]
#[must_use = "a program does nothing until `main` is called"]
pub struct Program {
    catalogue: Catalogue,
}

impl Program {
    /// A program whose config can name the plugins of `catalogue`.
    pub fn new(catalogue: Catalogue) -> Self {
        Self { catalogue }
    }

    /// Runs the command that the process's arguments name.
    ///
    /// Call it from `main`, outside any runtime: it starts tokio, handles signals, and installs a
    /// `tracing` subscriber unless there is one.
    pub fn main(self) -> ExitCode {
        let cli = Cli::parse();
        log::install();
        let exit = match tokio::runtime::Runtime::new() {
            Ok(runtime) => {
                let run = run(cli, self.catalogue);
                #[cfg(feature = "otel")]
                let run = otel::under_caller(run);
                let exit = runtime.block_on(run);
                #[cfg(feature = "otel")]
                otel::flush();
                // A read of stdin or a write to a stalled stdout cannot be interrupted.
                runtime.shutdown_background();
                exit
            }
            Err(error) => Failure::failed(format!("cannot start the runtime: {error}")).report(),
        };
        log::flush();
        exit.into()
    }
}

#[doc(hidden)]
pub fn main() -> ExitCode {
    Program::new(Catalogue::new()).main()
}

async fn run(cli: Cli, catalogue: Catalogue) -> Exit {
    let root = Scope::root("scopetree");
    let signals = match Signals::listen(&root) {
        Ok(signals) => signals,
        Err(error) => return Failure::failed(format!("cannot handle signals: {error}")).report(),
    };
    let context = Context { common: cli.common, scope: Scope::clone(&root), signals, catalogue };
    let mut exit = cli.command.run(&context).await.unwrap_or_else(Failure::report);
    let signal = context.signals.received();
    if let Err(error) = root.close_within(CLOSE_DEADLINE).await {
        exit = Failure::from(error).report();
    }
    signal.map_or(exit, Exit::Signal)
}
