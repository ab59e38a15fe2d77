//! Random programs on a multi-thread runtime, closed at a random moment. A seed fixes the program,
//! though not the interleaving. `SCOPETREE_SEEDS` sets how many are run.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use futures::FutureExt;
use futures::future::BoxFuture;
use scopetree::{Cause, Scope, ScopeOptions};

use crate::support::{die, park};

/// Fewer than a cause keeps, so that each one must be found by name.
const MAX_FAULTS: usize = 60;

/// What one program did.
#[derive(Default)]
struct World {
    faults: AtomicUsize,
    raised: Mutex<BTreeSet<String>>,
    heard: Mutex<BTreeSet<String>>,
    runs_of_each_finalizer: Mutex<Vec<Arc<AtomicU32>>>,
    violations: Mutex<Vec<String>>,
}

impl World {
    fn check(&self, holds: bool, promise: &str) {
        if !holds {
            self.violations.lock().unwrap().push(promise.to_owned());
        }
    }

    fn maybe_fault(&self, rng: &mut Rng) -> anyhow::Result<()> {
        let id = if rng.u8(..5) == 0 { self.faults.fetch_add(1, SeqCst) } else { MAX_FAULTS };
        if id >= MAX_FAULTS {
            return Ok(());
        }
        let name = format!("fault {id}");
        self.raised.lock().unwrap().insert(name.clone());
        if rng.bool() { die(&name) } else { Err(anyhow::Error::msg(name)) }
    }

    fn hear<T>(&self, result: Result<T, Cause>) {
        for reason in result.err().iter().flat_map(Cause::reasons) {
            self.heard.lock().unwrap().insert(reason.message().replace("panicked: ", ""));
        }
    }
}

type HasEnded = Box<dyn Fn() -> bool + Send>;

/// A scope, with what the test knows about it.
#[derive(Clone)]
struct Place {
    world: Arc<World>,
    /// The root first, and this scope last.
    scopes: Vec<Scope>,
    is_parallel: bool,
    /// What the scope owns, oldest first.
    owned: Arc<Mutex<Vec<HasEnded>>>,
}

async fn dawdle(yields: u8) {
    for _ in 0..yields {
        tokio::task::yield_now().await;
    }
}

/// Gives up on `work` after some yields, and so drops it at an arbitrary point.
async fn impatiently(yields: u8, work: impl Future<Output = ()>) {
    tokio::select! { biased; () = work => {}, () = dawdle(yields) => {} }
}

fn random_options(rng: &mut Rng) -> (ScopeOptions, bool) {
    match rng.u8(..6) {
        0 => (ScopeOptions::new().parallel(), true),
        1 => (ScopeOptions::new().fail_fast(), false),
        _ => (ScopeOptions::new(), false),
    }
}

impl Place {
    fn scope(&self) -> &Scope {
        self.scopes.last().unwrap()
    }

    fn below(&self, scope: Scope, is_parallel: bool) -> Self {
        let scopes = self.scopes.iter().cloned().chain([scope]).collect();
        Self { world: self.world.clone(), scopes, is_parallel, owned: Arc::default() }
    }

    fn own(&self, scope: &Scope) {
        let scope = scope.clone();
        self.owned.lock().unwrap().push(Box::new(move || scope.is_closed()));
    }

    fn check_alive(&self) {
        self.world.check(!self.scopes.iter().any(Scope::is_closed), "nothing runs after a close");
    }

    fn body(
        &self,
        rng: &mut Rng,
    ) -> impl FnOnce(Scope) -> BoxFuture<'static, anyhow::Result<()>> + Send + use<> {
        self.body_with(false, rng)
    }

    fn body_with(
        &self,
        is_parallel: bool,
        rng: &mut Rng,
    ) -> impl FnOnce(Scope) -> BoxFuture<'static, anyhow::Result<()>> + Send + use<> {
        let (parent, rng) = (self.clone(), rng.fork());
        move |scope| parent.below(scope, is_parallel).run(rng).boxed()
    }

    async fn run(self, mut rng: Rng) -> anyhow::Result<()> {
        for _ in 0..rng.usize(1..7) {
            self.check_alive();
            self.step(&mut rng).await;
        }
        self.check_alive();
        if rng.u8(..8) == 0 {
            park().await?;
        }
        self.world.maybe_fault(&mut rng)
    }

    /// Adds a finalizer that checks that everything added after it has ended.
    fn defer(&self, rng: &mut Rng) {
        let (runs, ended) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicBool::new(false)));
        self.world.runs_of_each_finalizer.lock().unwrap().push(runs.clone());
        // Held until the finalizer is on record, since the scope may be closing on another thread.
        let mut owned = self.owned.lock().unwrap();
        let (place, mut rng, position) = (self.clone(), rng.fork(), owned.len());
        let (was_in_time, in_time) = std::sync::mpsc::channel::<bool>();
        let has_ended = ended.clone();
        let added = self.scope().defer(async move |_| {
            runs.fetch_add(1, SeqCst);
            let later_ended = place.owned.lock().unwrap().iter().skip(position + 1).all(|f| f());
            let in_time = in_time.try_recv().unwrap();
            place.world.check(later_ended || place.is_parallel || !in_time, "last in, first out");
            dawdle(rng.u8(..3)).await;
            if in_time {
                place.check_alive();
            }
            place.world.check(!place.scopes[0].is_closed(), "the root waits for late finalizers");
            ended.store(true, SeqCst);
            place.world.maybe_fault(&mut rng)
        });
        was_in_time.send(added.is_ok()).unwrap();
        if added.is_ok() {
            owned.push(Box::new(move || has_ended.load(SeqCst)));
        }
    }

    async fn step(&self, rng: &mut Rng) {
        let (scope, world) = (self.scope(), &self.world);
        let patience = if rng.bool() { rng.u8(..6) } else { 200 };
        let choices = if self.scopes.len() < 5 { 13 } else { 5 };
        match rng.u8(..choices) {
            0 | 1 => self.defer(rng),
            2 => dawdle(rng.u8(..4)).await,
            3 => {
                let (place, mut rng) = (self.clone(), rng.fork());
                let runs = Arc::new(AtomicU32::new(0));
                let acquisition = async move {
                    dawdle(rng.u8(..4)).await;
                    place.check_alive();
                    place.world.maybe_fault(&mut rng)?;
                    place.world.runs_of_each_finalizer.lock().unwrap().push(runs.clone());
                    Ok(runs)
                };
                let acquired = scope.acquire(acquisition, async |runs, _| {
                    runs.fetch_add(1, SeqCst);
                    Ok(())
                });
                impatiently(patience, acquired.map(|result| world.hear(result))).await;
            }
            4 if rng.u8(..6) == 0 => world.hear(rng.choice(&self.scopes).unwrap().close().await),
            4 => {}
            5..=7 => {
                let fiber = scope.fork("fiber", self.body(rng));
                self.own(fiber.scope());
                dawdle(rng.u8(..3)).await;
                match rng.u8(..3) {
                    0 => impatiently(patience, fiber.join().map(|result| world.hear(result))).await,
                    1 => impatiently(patience, fiber.interrupt().map(drop)).await,
                    _ => {}
                }
            }
            8 | 9 => {
                let (options, is_parallel) = random_options(rng);
                let inline =
                    scope.scoped("inline", self.body_with(is_parallel, rng)).options(options);
                impatiently(patience, inline.map(|result| world.hear(result))).await;
            }
            10 => {
                let (options, is_parallel) = random_options(rng);
                let child = self.below(scope.child_with("child", options), is_parallel);
                self.own(child.scope());
                child.defer(rng);
                child.own(child.scope().fork("fiber", child.body(rng)).scope());
                child.defer(rng);
                dawdle(rng.u8(..4)).await;
                match rng.u8(..3) {
                    0 => impatiently(patience, child.scope().close().map(|r| world.hear(r))).await,
                    1 => child.scope().request_close(),
                    _ => {}
                }
            }
            11 => {
                let all = scope.all([self.body(rng), self.body(rng), self.body(rng)]);
                impatiently(patience, all.map(|result| world.hear(result))).await;
            }
            _ => {
                let race = scope.race_first(self.body(rng), self.body(rng));
                impatiently(patience, race.map(|result| world.hear(result))).await;
            }
        }
    }
}

/// Returns how many finalizers and faults the program had.
async fn run_seed(seed: u64) -> (usize, usize) {
    let (mut rng, world, root) =
        (Rng::with_seed(seed), Arc::<World>::default(), Scope::root("root"));
    let scopes = vec![root.clone()];
    let place = Place { world: world.clone(), scopes, is_parallel: false, owned: Arc::default() };
    for _ in 0..3 {
        root.fork("top", place.body(&mut rng));
    }
    dawdle(rng.u8(..60)).await;
    let closed = tokio::time::timeout(Duration::from_secs(120), root.close()).await;
    world.hear(closed.unwrap_or_else(|_| panic!("seed {seed} hangs:\n{}", root.snapshot())));

    assert_eq!(*world.violations.lock().unwrap(), [""; 0], "seed {seed}");
    assert_eq!(root.snapshot().iter().len(), 1, "seed {seed}: the tree is empty");
    let runs = world.runs_of_each_finalizer.lock().unwrap();
    assert!(runs.iter().all(|runs| runs.load(SeqCst) == 1), "seed {seed}: finalizers run once");
    let (raised, heard) = (world.raised.lock().unwrap(), world.heard.lock().unwrap());
    assert!(raised.is_subset(&heard), "seed {seed} lost {:?}", raised.difference(&heard));
    let stray = |message: &&String| message.contains("assert") || message.contains("unwrap");
    assert_eq!(heard.iter().find(stray), None, "seed {seed}");
    (runs.len(), raised.len())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn random_trees_keep_every_promise() {
    let seeds = std::env::var("SCOPETREE_SEEDS").map_or(400, |count| count.parse().unwrap());
    let (mut finalizers, mut faults) = (0, 0);
    for seed in 0..seeds {
        let counts = tokio::spawn(run_seed(seed)).await.unwrap();
        finalizers += counts.0;
        faults += counts.1;
    }
    println!("{seeds} programs had {finalizers} finalizers and {faults} faults");
    assert!(finalizers > 0 && faults > 0, "the programs did nothing");
}
