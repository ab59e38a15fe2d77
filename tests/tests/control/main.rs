//! `scopetree tree` and `scopetree jobs`, from another process than the host's.

mod jobs;
mod socket;
mod support;
mod tree;
