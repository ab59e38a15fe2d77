//! One test for each behaviour that was recorded on Effect 4.2.1, named by its id in
//! `docs/effect.md`. `Fail` is an error, `Die` a panic and `Int` an interruption. Where a trace is
//! not Effect's, that page says why.

mod combinators;
mod containers;
mod fibers;
mod layers;
mod resources;
mod retries;
mod scopes;
