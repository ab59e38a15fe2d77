//! Remote jobs, against a real Temporal server and real worker processes.
//!
//! `.ci/steps/70-temporal` runs these. They need `temporal` and `openssl` on the `PATH`.
#![cfg(target_os = "linux")]

mod failures;
mod fleet;
mod hosts;
mod jobs;
mod offers;
mod security;
mod workers;
