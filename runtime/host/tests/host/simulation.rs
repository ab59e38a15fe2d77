//! The seeded simulation. The example `simulate` runs more seeds.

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

// Each of these seeds reaches its rare case for as long as the workload is unchanged.

/// The store loses its reply to that message.
#[test]
fn a_suspend_does_not_store_a_prompt_again_that_a_message_may_have_taken() {
    Simulation::new().run(92_974..92_975);
}

/// A turn fails while its query is being cancelled, before it could take the prompt.
#[test]
fn a_sent_prompt_gets_its_turn_after_a_cancelled_query() {
    Simulation::new().run(259_957..259_958);
}

/// The session closes and is resumed while the store has yet to forget the job.
#[test]
fn a_resume_does_not_find_a_job_whose_launch_was_refused() {
    Simulation::new().run(214_159..214_160);
}

/// A subagent's session is still closing when the store comes back.
#[test]
fn a_subagents_session_keeps_its_claim_while_its_orphans_are_settled() {
    Simulation::new().run(222_338..222_339);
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
