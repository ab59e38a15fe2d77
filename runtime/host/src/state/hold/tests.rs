use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn signal() -> impl Strategy<Value = Signal<usize>> {
    let ids =
        prop::collection::vec(prop::sample::select(&["a", "b"][..]).prop_map(JobId::from), 0..2);
    prop_oneof![
        6 => Just(Signal::Message(0)),
        4 => Just(Signal::TurnStarted),
        8 => prop::option::of(ids).prop_map(Signal::Tasks),
        6 => Just(Signal::Terminal(Terminal::answer(""))),
        2 => Just(Signal::Terminal(Terminal::error(""))),
        2 => Just(Signal::Terminal(Terminal::blank())),
        6 => Just(Signal::Idle),
        2 => Just(Signal::Owed),
        1 => Just(Signal::Overdue),
        1 => Just(Signal::Stopped),
        2 => prop::sample::select(&[Timer::Ceiling, Timer::DrainGrace, Timer::Quiet][..]).prop_map(Signal::Elapsed),
        1 => prop_oneof![Just(Signal::Interrupted), Just(Signal::Ended(None)), Just(Signal::Failed(Error::invalid("")))],
    ]
}

/// Gives each message and real terminal its place, and ends the run as a driver always does.
fn numbered(mut signals: Vec<Signal<usize>>) -> Vec<Signal<usize>> {
    for (place, signal) in signals.iter_mut().enumerate() {
        match signal {
            Signal::Message(number) => *number = place,
            Signal::Terminal(terminal) if !terminal.blank => terminal.text = place.to_string(),
            _ => {}
        }
    }
    signals.extend([Signal::Ended(None), Signal::Stopped, Signal::Message(usize::MAX)]);
    signals
}

fn live_after(signals: &[Signal<usize>]) -> Vec<JobId> {
    let snapshot = |signal: &Signal<usize>| match signal {
        Signal::Tasks(live) => live.clone(),
        _ => None,
    };
    signals.iter().rev().find_map(snapshot).unwrap_or_default()
}

/// The terminal that should be held after `signals`, and its place.
fn held_after(signals: &[Signal<usize>]) -> Option<(usize, &Terminal)> {
    let terminals = || {
        signals.iter().enumerate().rev().filter_map(|(place, signal)| match signal {
            Signal::Terminal(terminal) => Some((place, terminal)),
            _ => None,
        })
    };
    terminals().find(|(_, terminal)| !terminal.blank).or(terminals().next())
}

/// The rule restated over the whole history, with none of the machine's state.
fn is_fresh_after(signals: &[Signal<usize>]) -> bool {
    let means_work = |signal: &Signal<usize>| match signal {
        Signal::Tasks(Some(live)) => !live.is_empty(),
        other => matches!(other, Signal::TurnStarted | Signal::Owed),
    };
    held_after(signals).is_some_and(|(place, _)| {
        live_after(&signals[..place]).is_empty() && !signals[place..].iter().any(means_work)
    })
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_run_has_one_truthful_terminal_and_keeps_its_messages(
        signals in prop::collection::vec(signal(), 0..40).prop_map(numbered)
    ) {
        let mut hold = Hold::default();
        let (mut decided, mut finished) = (None, None);
        for (place, signal) in signals.iter().enumerate() {
            let ceiling_ran = hold.wants(Timer::Ceiling);
            let action = hold.step(signal.clone());
            if finished.is_some() {
                prop_assert_eq!(action, None, "something came after the terminal");
                continue;
            }
            match (signal, &action) {
                (Signal::Message(number), _) => prop_assert_eq!(&action, &Some(Action::Pass(*number))),
                (_, action) => prop_assert!(!matches!(action, Some(Action::Pass(_)))),
            }
            if decided.is_none() && matches!(signal, Signal::Idle) {
                let settles = matches!(action, Some(Action::Finish(_)));
                prop_assert_eq!(settles, is_fresh_after(&signals[..place]));
            }
            match action {
                Some(Action::Stop) => prop_assert!(decided.replace(place).is_none()),
                Some(Action::Finish(verdict)) => finished = Some((*decided.get_or_insert(place), verdict)),
                _ if decided.is_some() => {}
                _ => {
                    prop_assert!(hold.wants(Timer::Ceiling) || !ceiling_ran, "the ceiling was reset");
                    let seen = &signals[..=place];
                    let waits = held_after(seen).is_some() && !is_fresh_after(seen);
                    prop_assert!(hold.wants(Timer::Ceiling) || !waits, "a hold has no ceiling");
                }
            }
        }
        let (place, verdict) = finished.expect("a terminal");
        let before = &signals[..place];
        prop_assert_eq!(verdict.released == Released::Settled, matches!(signals[place], Signal::Idle));
        let failed = matches!(signals[place], Signal::Failed(_));
        match held_after(before).filter(|_| !failed) {
            Some((_, held)) if !held.blank || verdict.released == Released::Settled => {
                prop_assert_eq!(&verdict.terminal, held);
            }
            _ => prop_assert!(verdict.terminal.is_error),
        }
    }
}
