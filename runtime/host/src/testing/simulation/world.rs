//! What outlives a simulated host: the dice, the store's contents, and the record of what happened.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tokio::time::Instant;

use super::store::Outage;
use super::team::Promises;
use super::work::Process;
use crate::base::{Clock, HostId, JobId, SessionId, millis};
use crate::plugin::PluginEntry;
use crate::store::{JobRecord, Store};
use crate::testing::History;
use crate::testing::paused_clock;

/// Longer than any deadline of the host. Cleanup that hangs ends after this, so that a run can too.
pub(super) const STALL: Duration = Duration::from_secs(300);

pub(super) struct World {
    pub(super) faults: Faults,
    pub(super) clock: Clock,
    pub(super) store: Arc<dyn Store>,
    /// If not, the host sees a store of the first release.
    pub(super) keeps_values: bool,
    pub(super) guest_plugins: Vec<PluginEntry>,
    pub(super) guest_calls: Vec<(String, Value)>,
    began: Instant,
    dice: Mutex<fastrand::Rng>,
    history: Mutex<History>,
    ledger: Mutex<Ledger>,
    calm: AtomicBool,
}

/// The kinds of fault that one seed may have. Leaving some out lets the others go deeper.
#[derive(Debug, Clone, Copy)]
pub(super) struct Faults {
    pub(super) store: bool,
    pub(super) errors: bool,
    pub(super) hangs: bool,
    pub(super) panics: bool,
}

/// What outside code has seen, which is all that the checks rely on.
#[derive(Default)]
pub(super) struct Ledger {
    pub(super) outage: Option<Outage>,
    /// Each job as it was last committed.
    pub(super) jobs: BTreeMap<JobId, JobRecord>,
    pub(super) parents: BTreeMap<SessionId, Option<SessionId>>,
    pub(super) owners: BTreeMap<SessionId, HostId>,
    pub(super) processes: BTreeMap<JobId, Process>,
    /// Per top-level session, the model calls of its whole tree during each of its queries.
    pub(super) model_calls: BTreeMap<SessionId, Vec<u32>>,
    pub(super) tool_calls: u32,
    /// The prompts that `send` accepted and that are owed a turn, with their sessions.
    pub(super) prompts: Vec<(SessionId, String)>,
    /// The jobs that the workload has asked to make services.
    pub(super) services: BTreeSet<JobId>,
    pub(super) promises: Promises,
}

impl Ledger {
    pub(super) fn root_of(&self, session: &SessionId) -> SessionId {
        match self.parents.get(session) {
            Some(Some(parent)) => self.root_of(parent),
            _ => session.clone(),
        }
    }
}

impl World {
    pub(super) fn new(
        seed: u64,
        store: Arc<dyn Store>,
        guest_plugins: Vec<PluginEntry>,
        guest_calls: Vec<(String, Value)>,
    ) -> Arc<Self> {
        let mut dice = fastrand::Rng::with_seed(seed);
        let mut sometimes = || dice.u32(..5) < 2;
        let faults = Faults {
            store: sometimes(),
            errors: sometimes(),
            hangs: sometimes(),
            panics: sometimes(),
        };
        Arc::new(Self {
            faults,
            clock: paused_clock(),
            keeps_values: dice.u32(..4) > 0 && store.keeps_values(),
            store,
            guest_plugins,
            guest_calls,
            began: Instant::now(),
            dice: Mutex::new(dice),
            history: Mutex::new(History { seed, ..History::default() }),
            ledger: Mutex::default(),
            calm: AtomicBool::new(false),
        })
    }

    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock()
    }

    pub(super) fn history(&self) -> History {
        self.history.lock().clone()
    }

    pub(super) fn note(&self, step: impl Display) {
        let at = millis(self.began.elapsed());
        self.history.lock().steps.push(format!("{:>5}.{:03} {step}", at / 1000, at % 1000));
    }

    pub(super) fn violate(&self, what: impl Display) {
        self.note(format_args!("BROKEN: {what}"));
        self.history.lock().violations.push(what.to_string());
    }

    /// From here on nothing misbehaves, and the model starts no work.
    pub(super) fn calm_down(&self) {
        self.note("the faults end");
        self.calm.store(true, Ordering::Relaxed);
        self.ledger().outage = None;
    }

    pub(super) fn is_calm(&self) -> bool {
        self.calm.load(Ordering::Relaxed)
    }

    pub(super) fn below(&self, limit: u32) -> u32 {
        self.dice.lock().u32(..limit)
    }

    pub(super) fn one_in(&self, count: u32) -> bool {
        self.below(count) == 0
    }

    pub(super) fn pick<T: Clone>(&self, choices: &[T]) -> Option<T> {
        self.dice.lock().choice(choices).cloned()
    }

    /// One of `choices`, in milliseconds. They are few and round, so that things coincide.
    pub(super) fn pick_time(&self, choices: &[u64]) -> Duration {
        Duration::from_millis(self.pick(choices).unwrap_or_default())
    }

    /// Lets other tasks run, for no time or for a little.
    pub(super) async fn dawdle(&self) {
        match self.below(8) {
            0..4 => {}
            4 | 5 => {
                for _ in 0..=self.below(4) {
                    tokio::task::yield_now().await;
                }
            }
            _ => tokio::time::sleep(self.pick_time(&[1, 100, 1000])).await,
        }
    }

    /// Whether a fault of a kind that is `enabled` happens now.
    pub(super) fn strikes(&self, enabled: bool, one_in: u32, what: &str, fault: &str) -> bool {
        let strikes = enabled && !self.is_calm() && self.one_in(one_in);
        if strikes {
            self.note(format_args!("{what} {fault}"));
        }
        strikes
    }

    pub(super) fn maybe_panic(&self, what: &str) {
        if !std::thread::panicking() && self.strikes(self.faults.panics, 25, what, "panics") {
            // This skips the panic hook, which would fill the test's output.
            std::panic::resume_unwind(Box::new(format!("{what} panicked")));
        }
    }

    /// Delays, and perhaps hangs for ever, panics or fails.
    pub(super) async fn misbehave(&self, what: &str) -> anyhow::Result<()> {
        if self.strikes(self.faults.hangs, 25, what, "hangs") {
            std::future::pending::<()>().await;
        }
        self.falter(what).await
    }

    /// Like `misbehave`, for code that no deadline drops: its hang ends after [`STALL`].
    pub(super) async fn misbehave_for_a_while(&self, what: &str) -> anyhow::Result<()> {
        if self.strikes(self.faults.hangs, 25, what, "stalls") {
            tokio::time::sleep(STALL).await;
        }
        self.falter(what).await
    }

    async fn falter(&self, what: &str) -> anyhow::Result<()> {
        self.dawdle().await;
        self.maybe_panic(what);
        anyhow::ensure!(!self.strikes(self.faults.errors, 20, what, "fails"), "{what} failed");
        Ok(())
    }
}

/// The world as one host sees it. After that host's crash, nothing that it does counts.
#[derive(Clone)]
pub(super) struct Life {
    pub(super) world: Arc<World>,
    crashed: Arc<AtomicBool>,
}

impl Life {
    pub(super) fn new(world: &Arc<World>) -> Self {
        Self { world: world.clone(), crashed: Arc::default() }
    }

    pub(super) fn crash(&self) {
        self.crashed.store(true, Ordering::Relaxed);
    }

    pub(super) fn has_crashed(&self) -> bool {
        self.crashed.load(Ordering::Relaxed)
    }
}

impl std::ops::Deref for Life {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}
