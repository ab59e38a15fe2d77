//! Real hosts on SQLite with real shell jobs, killed by SIGKILL.
#![cfg(target_os = "linux")]

mod binary;
mod checks;
mod deploy;
mod doomed;
mod fatal_store;
mod fixture;
mod kills;
mod remains;
mod workload;
