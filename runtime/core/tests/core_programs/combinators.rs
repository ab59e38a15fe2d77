//! The steps that call a combinator, and what each must come to.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use futures::FutureExt;
use futures::future::BoxFuture;
use scopetree::{Cause, ReasonKind, Schedule, Scope};
use tokio::task::coop::consume_budget;

use crate::program::{Place, Run};

/// One call of a combinator, and how its bodies ended.
#[derive(Clone)]
struct Call {
    place: Place,
    rng: Arc<Mutex<Rng>>,
    has_started: Arc<AtomicBool>,
    /// The call of each body that returned, and whether it succeeded.
    endings: Arc<Mutex<Vec<(usize, bool)>>>,
}

impl Call {
    fn body(&self) -> impl FnOnce(Scope) -> Run + Clone + Send + Sync + use<> {
        let call = self.clone();
        move |scope| {
            call.has_started.store(true, SeqCst);
            let (place, rng) = (call.place.below(scope), call.rng.lock().unwrap().fork());
            let id = place.call();
            let ended = move |result: &anyhow::Result<()>| {
                call.endings.lock().unwrap().push((id, result.is_ok()));
            };
            place.run(rng).inspect(ended).boxed()
        }
    }

    fn has_ended_with(&self, success: bool) -> bool {
        self.endings.lock().unwrap().iter().any(|ending| ending.1 == success)
    }

    fn check_race(&self, result: &Result<(), Cause>) {
        let (world, endings) = (&self.place.world, self.endings.lock().unwrap());
        let first_success = endings.iter().find(|ending| ending.1);
        let has_winner = first_success.is_some_and(|(id, _)| !world.has_fault_under(*id, false));
        let has_only_errors = |cause: &Cause| {
            cause.reasons().iter().all(|reason| reason.kind() == ReasonKind::Failure)
        };
        let is_lost = has_winner
            && result.as_ref().is_err_and(has_only_errors)
            && !world.has_fault_under(self.place.call(), true);
        world.check(!is_lost, "rule 2: a race keeps its winner");
    }
}

impl Place {
    pub(crate) async fn combine(&self, rng: &mut Rng) -> anyhow::Result<()> {
        let own = self.scopes.len() - 1;
        let target = if rng.u8(..4) == 0 { rng.usize(..=own) } else { own };
        let (scope, choice) = (&self.scopes[target], rng.u8(..11));
        let is_tolerant = choice < 4;
        let mut place = self.in_new_call();
        let id = place.call();
        place.trail.tolerant.extend(is_tolerant.then_some(id));
        if target >= self.protected_from {
            place.scopes.truncate(target + 1);
        }
        place.trail.has_detour |= target != own;
        let (has_started, endings) = Default::default();
        let call = Call { place, rng: Arc::new(Mutex::new(rng.fork())), has_started, endings };
        let short = Duration::from_millis(rng.u64(..10));
        let work = call.start(scope, choice, short).map(|result| {
            let is_refused = !call.has_started.load(SeqCst);
            let is_protected = target < self.protected_from;
            self.world.check(!(is_refused && is_protected), "rule 3: protected at any depth");
            if let Err(cause) = &result {
                self.world.hear(&self.trail, cause, is_tolerant.then_some(id));
            }
            result
        });
        self.impatiently(rng, work).await
    }
}

impl Call {
    fn start<'a>(
        &'a self,
        scope: &Scope,
        choice: u8,
        short: Duration,
    ) -> BoxFuture<'a, Result<(), Cause>> {
        let (body, world) = (self.body(), &self.place.world);
        let bodies = [body.clone(), body.clone(), body.clone()];
        match choice {
            0 => scope.race(body.clone(), body).inspect(|r| self.check_race(r)).boxed(),
            1 => scope.race_all(bodies).inspect(|r| self.check_race(r)).boxed(),
            2 => {
                let attempt = move |scope| {
                    world.check(!self.has_ended_with(true), "rule 8: a success is not retried");
                    body(scope)
                };
                scope.retry(Schedule::spaced(short).times(2), attempt).boxed()
            }
            3 => {
                let hear = |result: Result<(), Cause>| {
                    result.inspect_err(|e| world.hear(&self.place.trail, e, None)).ok();
                };
                let hear_all = move |all: Vec<_>| all.into_iter().for_each(hear);
                scope.all_settled(bodies).map(move |all| all.map(hear_all)).boxed()
            }
            4 => scope.race_first(body.clone(), body).boxed(),
            5 => scope.both(body.clone(), body).map(|both| both.map(drop)).boxed(),
            6 => {
                let item = move |scope, _| {
                    world.check(!self.has_ended_with(false), "no item starts after a failure");
                    body.clone()(scope)
                };
                scope.for_each(0..5, 2, item).map(|all| all.map(drop)).boxed()
            }
            7 => {
                let busy = move |_| async move {
                    self.has_started.store(true, SeqCst);
                    for _ in 0..20_000 {
                        consume_budget().await;
                    }
                    world.check(false, "rule 5: branches are polled fairly");
                    Ok(())
                };
                scope.race(busy, |_| consume_budget().map(Ok)).boxed()
            }
            8 => scope.scoped("block", body).boxed(),
            _ => scope.timeout(short, body).boxed(),
        }
    }
}
