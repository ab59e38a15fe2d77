//! The core through its public API. `effect` holds the behaviours compared with Effect's.

#![cfg(not(scopetree_loom))]
#![expect(clippy::disallowed_methods, reason = "the core must also work from plain tokio tasks")]

mod causes;
mod closing;
mod combinators;
mod dropping;
mod effect;
mod failures;
mod inspection;
mod layers;
mod random_trees;
mod rules;
mod scale;
mod serving;
mod support;
mod with_tokio;
