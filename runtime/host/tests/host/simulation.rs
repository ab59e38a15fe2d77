//! The seeded simulation. `SEEDS=0..100000` chooses the seeds of `chosen_seeds`.

use std::collections::BTreeMap;

use scopetree_host::testing::Simulation;
use scopetree_host::{Activation, NoArguments, PluginEntry, Tool};

use crate::support::{Flaky, Log, no_input};

#[test]
fn the_guarantees_hold_on_seeds_0_to_500() {
    Simulation::new().run(0..500);
}

#[test]
fn the_guarantees_hold_on_seeds_500_to_1000() {
    Simulation::new().run(500..1000);
}

#[test]
fn a_seed_replays_exactly() {
    let simulation = Simulation::new();
    for seed in 0..40 {
        assert_eq!(simulation.replay(seed).to_string(), simulation.replay(seed).to_string());
    }
    assert_ne!(simulation.replay(0).to_string(), simulation.replay(1).to_string());
}

#[test]
fn an_authors_plugin_and_store_take_part() {
    let (calls, stores) = (Log::default(), Log::default());
    let (called, opened) = (calls.clone(), stores.clone());
    let greeter = PluginEntry::from_fn("greeter", async move |plugin: Activation| {
        Ok(plugin.tool(Tool::new("greet", "", async move |_, _: NoArguments| called.note("hi")))?)
    });
    let open = move || {
        opened.push("opened");
        std::future::ready(Flaky::default())
    };
    Simulation::new().plugin(greeter).call("greet", no_input()).store(open).run(0..20);
    assert!(!calls.take().is_empty());
    assert_eq!(stores.take().len(), 20);
}

#[test]
fn a_plugin_that_outlives_its_host_is_found() {
    let sticky = PluginEntry::from_fn("sticky", async |plugin: Activation| {
        Ok(plugin.scope().defer(|_| std::future::pending())?)
    });
    let history = Simulation::new().plugin(sticky).replay(3);
    let names_it = |broken: &String| broken.starts_with("invariant 1") && broken.contains("sticky");
    assert!(history.violations().iter().any(names_it), "{history}");
}

/// Goes on past a failure, and lists the seeds for each kind. A single seed prints its history.
#[test]
#[ignore = "a long run, or one seed's history"]
fn chosen_seeds() {
    let chosen = std::env::var("SEEDS").unwrap_or("0..100000".into());
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is a number, or FROM..TO");
    let Some((from, to)) = chosen.split_once("..") else {
        let history = Simulation::new().replay(number(&chosen));
        println!("{history}");
        return assert_eq!(history.violations(), [""; 0]);
    };
    let simulation = Simulation::new();
    let mut kinds = BTreeMap::<String, Vec<u64>>::new();
    for seed in number(from)..number(to) {
        if let Some(violation) = simulation.replay(seed).violations().first() {
            let is_plain = |word: &&str| !word.contains("_0");
            let kind: Vec<_> = violation.split(' ').filter(is_plain).take(9).collect();
            kinds.entry(kind.join(" ")).or_default().push(seed);
        }
    }
    for (kind, seeds) in &kinds {
        println!("{} seeds, such as {:?}: {kind}", seeds.len(), &seeds[..seeds.len().min(4)]);
    }
    assert!(kinds.is_empty());
}
