//! The Claude Code backend: against recordings, against shell scripts that stand in for the CLI,
//! and, in `.ci/steps/60-claude`, against the CLI itself.
#![cfg(unix)]

mod faults;
mod protocol;
#[cfg(target_os = "linux")]
mod real;
mod replay;
mod support;
