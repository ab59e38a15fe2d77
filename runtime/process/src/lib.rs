//! A process tree as a scoped resource, with bounded output.
//!
//! A [`Command`] is spawned into a [`Scope`](scopetree::Scope). When that scope closes, the process
//! and everything that it started is stopped, and the close waits until they have exited.
//!
//! ```
//! use scopetree_process::Command;
//!
//! # #[cfg(unix)] #[tokio::main] async fn main() -> anyhow::Result<()> {
//! let text = scopetree::scoped("build", async |scope| {
//!     let process = Command::shell("sleep 300 & echo started").spawn(&scope).await?;
//!     assert!(process.wait().await?.success());
//!     Ok(process.output().read(0, 4096)?.data)
//! })
//! .await?; // The `sleep` is gone by here.
//! assert_eq!(text, "started\n");
//! # Ok(()) }
//! # #[cfg(not(unix))] fn main() {}
//! ```
//!
//! The *leader* is the process that was spawned, and its *tree* is the leader with all its
//! descendants. [`Status`] reports separately whether the leader has exited, the output has ended,
//! and the tree is empty. [`Containment`] says how the tree's processes are tracked.
//!
//! The tokio runtime needs its I/O and time drivers.

mod command;
mod containment;
mod direct;
mod output;
mod pipes;
mod process;
mod shared;
mod status;
#[cfg(unix)]
mod supervisor;
#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod sys;

pub use self::{
    command::{Command, SpawnError, Stdin},
    containment::Containment,
    output::{Chunk, Output, render},
    pipes::{InputPipe, OutputPipe},
    process::{AttachError, ExitUnknown, Process, StopError},
    status::{Member, Status},
};

/// The supervisor program, or nothing if this target has none.
///
/// It normally runs from memory. Where the system forbids that, and also running files from the
/// temporary directory, install these bytes as a program and name it in `SCOPETREE_SUPERVISOR`.
pub fn supervisor_image() -> &'static [u8] {
    static IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/supervisor"));
    IMAGE
}
