//! Real HTTP in both wire formats, against a provider on loopback.

mod conversation;
mod failures;
mod program;
mod setup;
mod support;
