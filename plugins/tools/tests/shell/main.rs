//! The `shell` and `jobs` plugins on a real host, with real processes.
//!
//! A test runs under the supervisor and in process groups, unless it needs the supervisor.
#![cfg(target_os = "linux")]

#[macro_use]
mod support;

mod agent;
mod brief;
mod detached;
mod environment;
mod foreground;
mod reading;
mod refusals;
mod shortages;
mod stopping;
mod terminal;
mod updates;
mod waiting;
