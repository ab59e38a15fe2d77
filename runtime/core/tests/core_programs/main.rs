//! Random programs on the paused clock, checked against the rules in `docs/core.md` and the
//! invariants in `ARCHITECTURE.md`. A seed replays exactly.
//!
//! `SCOPETREE_SEEDS` sets how many are run, and `SCOPETREE_SEED` runs one.

#![cfg(not(scopetree_loom))]

mod combinators;
#[path = "../support/log.rs"]
mod log;
mod program;
mod world;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::FutureExt;
use scopetree::Scope;
use tokio::runtime::Builder;

use crate::log::Log;
use crate::program::{Place, pause};
use crate::world::World;

/// Far longer than any program, on the paused clock.
const FOR_EVER: Duration = Duration::from_secs(1_000_000);

fn run_seed(seed: u64, log: &Log) -> Arc<World> {
    let (mut rng, world) = (Rng::with_seed(seed), Arc::<World>::default());
    log.take();
    // Rule 7: the root is older than its runtime.
    let root = Scope::root("root");
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let place = Place::root(&world, &root);
        place.defer(&mut rng);
        for _ in 0..3 {
            root.fork("top", place.body(&mut rng));
        }
        pause(rng.u64(..60)).await;
        let mut kept = root.close();
        match rng.u8(..4) {
            0 => drop((&mut kept).now_or_never()),
            1 => std::thread::scope(|threads| drop(threads.spawn(|| root.request_close()))),
            _ => {}
        }
        match tokio::time::timeout(FOR_EVER, root.close()).await {
            Ok(result) => place.hear(&result),
            Err(_) => return world.check(false, "invariant 1: a close ends"),
        }
        world.check(root.snapshot().iter().len() == 1, "invariant 1: a closed tree is empty");
        world.check_at_end(&log.take());
    });
    world
}

#[test]
fn random_programs_keep_every_rule() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let all = 0..number("SCOPETREE_SEEDS").unwrap_or(300);
    let seeds = number("SCOPETREE_SEED").map_or(all, |seed| seed..seed + 1);
    let (log, _recording) = Log::record(tracing::Level::WARN);
    let mut seeds_that_break: BTreeMap<_, Vec<u64>> = BTreeMap::new();
    let mut steps = 0;
    for seed in seeds {
        let world = run_seed(seed, &log);
        steps += world.steps();
        for rule in world.broken() {
            seeds_that_break.entry(rule).or_default().push(seed);
        }
    }
    let report = seeds_that_break
        .iter()
        .map(|(rule, seeds)| format!("{rule}: {} seeds, first {}\n", seeds.len(), seeds[0]));
    assert!(seeds_that_break.is_empty(), "\n{}", report.collect::<String>());
    assert!(steps > 0, "the programs did nothing");
}
