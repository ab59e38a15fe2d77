//! Bodies and finalizers that take random steps.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use fastrand::Rng;
use futures::FutureExt;
use futures::future::BoxFuture;
use scopetree::{Cause, Exit, Scope, ScopeOptions};

use crate::world::{Trail, World};

const MAX_DEPTH: usize = 6;

pub(crate) type Run = BoxFuture<'static, anyhow::Result<()>>;

pub(crate) async fn pause(millis: u64) {
    match millis {
        0 => tokio::task::yield_now().await,
        _ => tokio::time::sleep(Duration::from_millis(millis)).await,
    }
}

/// A piece of running code, with what the test knows about it.
#[derive(Clone)]
pub(crate) struct Place {
    pub(crate) world: Arc<World>,
    pub(crate) trail: Trail,
    /// The scopes that the code can name: the root first, and its own last.
    pub(crate) scopes: Vec<Scope>,
    /// How many of them wait for this code, because a finalizer or a region runs it.
    pub(crate) protected_from: usize,
    is_finalizer: bool,
    is_parallel: bool,
    /// The fibers and child scopes of its own scope, oldest first.
    owned: Arc<Mutex<Vec<Scope>>>,
    /// Its scope's result is sure to be a failure.
    is_doomed: Arc<AtomicBool>,
}

impl Place {
    pub(crate) fn root(world: &Arc<World>, root: &Scope) -> Self {
        Self {
            world: world.clone(),
            trail: Trail::default(),
            scopes: vec![root.clone()],
            protected_from: 0,
            is_finalizer: false,
            is_parallel: false,
            owned: Arc::default(),
            is_doomed: Arc::default(),
        }
    }

    pub(crate) fn scope(&self) -> &Scope {
        self.scopes.last().unwrap()
    }

    pub(crate) fn below(&self, scope: Scope) -> Self {
        let mut place = self.in_new_call();
        place.scopes.push(scope);
        let (owned, is_doomed) = Default::default();
        Self { is_finalizer: false, is_parallel: false, owned, is_doomed, ..place }
    }

    pub(crate) fn in_new_call(&self) -> Self {
        let mut place = self.clone();
        place.trail.calls.push(self.world.new_call());
        place
    }

    pub(crate) fn call(&self) -> usize {
        *self.trail.calls.last().unwrap()
    }

    fn protected(&self) -> Self {
        Self { protected_from: self.scopes.len(), ..self.in_new_call() }
    }

    /// What a region adds to its scope is that scope's, and is not protected.
    fn unprotected(&self) -> Self {
        let is_region = self.protected_from == self.scopes.len();
        let mut place = self.clone();
        place.trail.has_detour |= is_region;
        Self { protected_from: if is_region { 0 } else { self.protected_from }, ..place }
    }

    pub(crate) fn hear<T>(&self, result: &Result<T, Cause>) {
        result.as_ref().err().inspect(|cause| self.world.hear(&self.trail, cause, None));
    }

    fn check_alive(&self) {
        let is_alive = !self.scope().is_closed() && !self.scopes[0].is_closed();
        self.world.check(is_alive, "invariant 1: nothing runs after a close");
    }

    pub(crate) fn body(&self, rng: &mut Rng) -> impl FnOnce(Scope) -> Run + Send + use<> {
        let (parent, rng) = (self.clone(), rng.fork());
        move |scope| parent.below(scope).run(rng)
    }

    pub(crate) fn run(self, mut rng: Rng) -> Run {
        Box::pin(async move {
            for _ in 0..rng.usize(1..5) {
                self.check_alive();
                if self.world.may_step() {
                    self.step(&mut rng).await?;
                }
            }
            self.check_alive();
            if self.protected_from == 0 && rng.u8(..10) == 0 {
                std::future::pending::<()>().await;
            }
            match rng.u8(..20) {
                0 => std::panic::resume_unwind(Box::new(self.world.raise(&self.trail, true))),
                1..6 => Err(self.error()),
                _ => Ok(()),
            }
        })
    }

    fn error(&self) -> anyhow::Error {
        anyhow::Error::msg(self.world.raise(&self.trail, self.is_finalizer))
    }

    /// Handles a result, or passes its failure on as a new one.
    pub(crate) fn handle<T>(&self, rng: &mut Rng, result: Result<T, Cause>) -> anyhow::Result<()> {
        self.hear(&result);
        if result.is_err() && rng.bool() { Err(self.error()) } else { Ok(()) }
    }

    /// Awaits `work`, but sometimes drops it at an arbitrary point.
    pub(crate) async fn impatiently<T>(
        &self,
        rng: &mut Rng,
        work: impl Future<Output = Result<T, Cause>>,
    ) -> anyhow::Result<()> {
        let patience = if rng.u8(..4) == 0 { rng.u64(..8) } else { 500 };
        tokio::select! { biased;
            result = work => self.handle(rng, result),
            () = pause(patience) => Ok(()),
        }
    }

    async fn step(&self, rng: &mut Rng) -> anyhow::Result<()> {
        let may_nest = self.trail.calls.len() < 2 * MAX_DEPTH;
        match rng.u8(..if may_nest { 20 } else { 4 }) {
            0..3 => pause(rng.u64(..6)).await,
            3 => self.use_closed_scope(rng).await?,
            4..7 if self.protected_from < self.scopes.len() => self.defer(rng),
            7 => self.acquire(rng).await?,
            8 | 9 => self.fork(rng).await?,
            10 => self.child(rng).await?,
            11 if rng.u8(..8) == 0 => self.crowd(rng).await,
            11 if rng.bool() => {
                rng.choice(&self.scopes[1..]).into_iter().for_each(Scope::request_close)
            }
            12 => {
                let region = self.scope().uninterruptible(self.protected().run(rng.fork()));
                self.impatiently(rng, region).await?;
            }
            _ => Box::pin(self.combine(rng)).await?,
        }
        Ok(())
    }

    fn finalizer(&self, rng: &mut Rng) -> impl FnOnce(Exit) -> Run + Send + use<> {
        let (id, mut rng) = (self.world.new_finalizer(), rng.fork());
        let mut place = Self { is_finalizer: true, ..self.protected() };
        // What a finalizer starts is cleanup too, which nothing further out tolerates.
        place.trail.tolerant.clear();
        move |exit| {
            let is_misled = exit.is_success() && place.is_doomed.load(SeqCst);
            place.world.check(!is_misled, "rule 8: a finalizer is told of a certain failure");
            let world = place.world.clone();
            let work = std::panic::AssertUnwindSafe(place.run(rng.fork())).catch_unwind();
            Box::pin(work.map(move |result| {
                world.end_finalizer(id);
                result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            }))
        }
    }

    pub(crate) fn defer(&self, rng: &mut Rng) {
        if self.scope().is_closing() {
            return;
        }
        let (place, finalizer) = (self.clone(), self.finalizer(rng));
        let position = self.owned.lock().unwrap().len();
        let in_order = move |exit| {
            let newer_ended = place.owned.lock().unwrap()[position..].iter().all(Scope::is_closed);
            place.world.check(newer_ended || place.is_parallel, "invariant 2: last in, first out");
            finalizer(exit)
        };
        self.scope().defer(in_order).unwrap();
    }

    async fn acquire(&self, rng: &mut Rng) -> anyhow::Result<()> {
        let (place, mut own_rng) = (self.protected(), rng.fork());
        let acquisition = async move {
            pause(own_rng.u64(..5)).await;
            place.check_alive();
            if own_rng.u8(..5) == 0 {
                return Err(Self { is_finalizer: false, ..place }.error());
            }
            Ok(Mutex::new(Some(place.finalizer(&mut own_rng))))
        };
        let acquired = self.scope().acquire(acquisition, |release, exit| {
            let release = release.lock().unwrap().take().unwrap();
            release(exit)
        });
        self.impatiently(rng, acquired).await
    }

    /// Passes a refusal on, from code that is not being closed itself.
    async fn use_closed_scope(&self, rng: &mut Rng) -> anyhow::Result<()> {
        let closed = Scope::root("closed");
        closed.request_close();
        let mut refused = match rng.u8(..3) {
            0 => closed.fork("late", async |_| Ok(())).join().boxed(),
            1 => closed.uninterruptible(async { Ok(()) }).boxed(),
            _ => closed.scoped("late", async |_| Ok(())).boxed(),
        };
        let early = (&mut refused).now_or_never();
        self.world.check(early.is_none(), "rule 1: a refusal yields");
        let refusal = match early {
            Some(refusal) => refusal,
            None => refused.await,
        };
        let is_open = self.protected_from == 0 && !self.scopes.iter().any(Scope::is_closing);
        if (self.is_finalizer || (is_open && !self.trail.has_detour)) && rng.bool() {
            return refusal.context(self.world.raise(&self.trail, self.is_finalizer));
        }
        Ok(())
    }

    async fn fork(&self, rng: &mut Rng) -> anyhow::Result<()> {
        if self.scope().is_closing() {
            return Ok(());
        }
        let fiber = self.scope().fork("fiber", self.unprotected().body(rng));
        self.owned.lock().unwrap().push(fiber.scope().clone());
        pause(rng.u64(..8)).await;
        match rng.u8(..3) {
            0 => return self.impatiently(rng, fiber.join()).await,
            1 => return self.impatiently(rng, fiber.interrupt().map(Ok)).await,
            _ => {}
        }
        if fiber.is_finished() && !self.scope().is_closing() {
            let has_failed = fiber.interrupt().await.cause().is_some_and(Cause::is_panic);
            self.is_doomed.fetch_or(has_failed && !self.is_parallel, SeqCst);
        }
        Ok(())
    }

    async fn child(&self, rng: &mut Rng) -> anyhow::Result<()> {
        if self.scope().is_closing() {
            return Ok(());
        }
        let (plain, choice) = (ScopeOptions::new(), rng.usize(..3));
        let options = [plain.parallel(), plain.fail_fast(), plain][choice];
        let scope = self.scope().child_with("child", options);
        self.owned.lock().unwrap().push(scope.clone());
        let child = Self { is_parallel: choice == 0, ..self.unprotected().below(scope.clone()) };
        child.defer(rng);
        child.fork(rng).await?;
        child.defer(rng);
        match rng.u8(..3) {
            0 => return self.impatiently(rng, scope.close()).await,
            1 => scope.request_close(),
            _ => {}
        }
        Ok(())
    }

    /// So many short fibers that the scope compacts its slots, and has more failures than it keeps.
    async fn crowd(&self, rng: &mut Rng) {
        for _ in 0..if self.scope().is_closing() { 0 } else { 150 } {
            let (parent, life, fails) = (self.clone(), rng.u64(..4), rng.bool());
            let life = if rng.u8(..30) == 0 { 40 } else { life };
            let fiber = self.scope().fork("crowd", async move |scope| {
                pause(life).await;
                if fails { Err(parent.below(scope).error()) } else { Ok(()) }
            });
            self.owned.lock().unwrap().push(fiber.scope().clone());
        }
        pause(rng.u64(..8)).await;
    }
}
