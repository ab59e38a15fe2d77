use std::collections::BTreeSet;
use std::time::Duration;

use futures::{StreamExt, stream};
use scopetree_host::store::{JobQuery, JobRecord, Store};
use scopetree_sqlite::{SqliteOptions, SqliteStore};
use scopetree_tests::{PATIENCE, Sandbox, sandbox};

use crate::checks::{check, name};
use crate::fatal_store::Moment;
use crate::{doomed, workload};

const AT_ONCE: usize = 4;

struct Trial {
    was_killed: bool,
    /// The jobs as the last dead host left them.
    left_behind: Vec<JobRecord>,
}

/// Lets one host die at each of `deaths`, then finishes the conversation here and checks it.
async fn trial(deaths: &[Moment]) -> Trial {
    let (sandbox, mut was_killed) = (sandbox!(), Vec::new());
    for death in deaths {
        was_killed.push(doomed::run_until(&sandbox, *death).await);
    }
    let store = open_verified(&sandbox).await;
    let before = store.jobs(&JobQuery::default()).await.unwrap();
    let (state, cwd) = (sandbox.state(), sandbox.cwd());
    let finished = tokio::time::timeout(PATIENCE, workload::run(store.clone(), &state, &cwd));
    finished.await.unwrap_or_else(|_| panic!("{deaths:?}: the recovery hangs"));
    sandbox.wait_until_nothing_left().await;
    let checked = check(&sandbox, &store, &before).await;
    checked.unwrap_or_else(|error| panic!("{deaths:?}: {error:#}"));
    Trial { was_killed: was_killed[0], left_behind: before }
}

async fn open_verified(sandbox: &Sandbox) -> SqliteStore {
    let options = SqliteOptions::new().verify_bytes(u64::MAX);
    SqliteStore::open_with(sandbox.state(), options).await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_kill_before_or_after_any_write_loses_and_repeats_nothing() {
    const JOBS: usize = 6;
    let mut caught = BTreeSet::new();
    // Concurrent writes change places from run to run, so one sweep may miss a step of one job.
    for _ in 0..10 {
        let trials = stream::iter(0..).map(async |step| trial(&[Moment::at(step)]).await);
        let mut trials = trials.buffered(AT_ONCE);
        while let Some(trial) = trials.next().await.filter(|trial| trial.was_killed) {
            let phase = |job: &JobRecord| (name(job).to_owned(), job.is_unread(), job.acknowledged);
            caught.extend(trial.left_behind.iter().map(phase));
        }
        if caught.len() == JOBS * 3 {
            return;
        }
    }
    panic!("not every job was caught running, unread and heard of: {caught:?}");
}

/// A moment is a short way past some write, so the kills spread over the whole run on any machine.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn kills_at_200_random_moments_lose_and_repeat_nothing() {
    let mut random = fastrand::Rng::with_seed(0x5c09e);
    let mut moment = |steps| Moment {
        step: random.u64(0..steps),
        delay: Duration::from_micros(random.u64(1..4000)),
    };
    // In every fourth trial, the host that recovers is killed as well.
    let plans = (0..).map(|n| [moment(52)].into_iter().chain((n % 4 == 0).then(|| moment(16))));
    let trials = stream::iter(plans.map(Vec::from_iter)).map(async |deaths| trial(&deaths).await);
    let killed =
        trials.take(400).buffered(AT_ONCE).filter(|trial| std::future::ready(trial.was_killed));
    assert_eq!(killed.take(200).count().await, 200);
}
