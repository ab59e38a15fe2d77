//! The host's rules, through its public API, on the paused clock.

// Compiled again here, where nothing private is in reach.
#[path = "../../src/agent/mod.rs"]
#[allow(dead_code, unreachable_pub, unused_imports)]
mod agent_outside;
mod agents;
mod approvals;
mod bounds;
mod brief_form;
mod budgets;
mod calls;
mod compaction;
mod containment;
mod deploys;
mod floors;
mod foreign;
mod hold;
mod hook_faults;
mod hooks;
mod images;
mod inspection;
mod jobs;
mod limits;
mod listing;
mod model_requests;
mod notices;
mod outcomes;
mod plugins;
mod query;
mod recovery;
mod reloads;
mod sessions;
mod simulation;
mod stress;
mod subagents;
mod support;
mod tools;
mod typed_answers;

// What `agent_outside` imports from its crate.
use scopetree_host::*;
mod updates;
