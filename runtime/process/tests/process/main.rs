//! Real processes, under the supervisor and in process groups.
#![cfg(target_os = "linux")]

#[macro_use]
mod support;

mod disk;
mod hosts;
mod input;
mod output;
mod refusals;
mod resources;
mod stopping;
