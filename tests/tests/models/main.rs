//! Real HTTP in every wire formats, against a provider on loopback.

mod agents;
mod conversation;
mod failures;
mod images;
mod llama;
mod long;
mod program;
mod reasoning;
mod setup;
mod streams;
mod support;
mod tools;
mod traces;
