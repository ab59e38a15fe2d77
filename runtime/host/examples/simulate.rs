//! Runs the simulation on every core: `cargo run --profile bench --example simulate -- 0..100000`.
//!
//! It goes on past a failure, and lists the seeds for each kind. A single seed prints its history.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use scopetree_host::testing::Simulation;

fn main() -> Result<()> {
    let chosen = std::env::args().nth(1).context("give a seed, or FROM..TO")?;
    // The simulated code panics on purpose.
    std::panic::set_hook(Box::new(|_| {}));
    let Some((from, to)) = chosen.split_once("..") else {
        let history = Simulation::new().replay(chosen.parse()?);
        print!("{history}");
        ensure!(history.violations().is_empty(), "a guarantee was broken");
        return Ok(());
    };
    let seeds = from.parse()?..to.parse()?;
    let kinds = failures_by_kind(seeds.clone())?;
    for (kind, seeds) in &kinds {
        println!("{} seeds, such as {:?}: {kind}", seeds.len(), &seeds[..seeds.len().min(4)]);
    }
    ensure!(kinds.is_empty(), "some guarantees were broken");
    println!("the guarantees held on {} seeds", seeds.count());
    Ok(())
}

fn failures_by_kind(seeds: Range<u64>) -> Result<BTreeMap<String, Vec<u64>>> {
    let (seeds, kinds) = (Mutex::new(seeds), Mutex::new(BTreeMap::<_, Vec<_>>::new()));
    let next = || seeds.lock().unwrap().next();
    let work = || {
        let simulation = Simulation::new();
        for seed in std::iter::from_fn(next) {
            if let Some(violation) = simulation.replay(seed).violations().first() {
                kinds.lock().unwrap().entry(kind_of(violation)).or_default().push(seed);
            }
        }
    };
    let cores = std::thread::available_parallelism()?.get();
    std::thread::scope(|threads| (0..cores).for_each(|_| drop(threads.spawn(work))));
    Ok(kinds.into_inner()?)
}

/// Its first words, without the ids.
fn kind_of(violation: &str) -> String {
    let words = violation.split(' ').filter(|word| !word.contains("_0"));
    words.take(9).collect::<Vec<_>>().join(" ")
}
