//! The host's rules, through its public API, on the paused clock.

mod calls;
mod foreign;
mod hold;
mod inspection;
mod jobs;
mod notices;
mod plugins;
mod query;
mod recovery;
mod sessions;
mod stress;
mod subagents;
mod support;
mod tools;
