//! `scopetree tree` and `scopetree jobs`, from another process than the host's.

mod filters;
mod jobs;
mod socket;
mod support;
mod tree;
