//! The host's rules, through its public API, on the paused clock.

// Compiled again here, where nothing private is in reach.
#[path = "../../src/agent/mod.rs"]
#[allow(dead_code, unreachable_pub, unused_imports)]
mod agent_outside;
mod bounds;
mod brief_form;
mod calls;
mod compaction;
mod containment;
mod floors;
mod foreign;
mod hold;
mod images;
mod inspection;
mod jobs;
mod limits;
mod model_requests;
mod notices;
mod outcomes;
mod plugins;
mod query;
mod recovery;
mod sessions;
mod simulation;
mod stress;
mod subagents;
mod support;
mod tools;

// What `agent_outside` imports from its crate.
use scopetree_host::*;
mod updates;
