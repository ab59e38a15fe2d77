//! Examples of the rules in `docs/core.md`, in its order. `core_programs` checks them at random,
//! and `core_tracing` has those that are about logs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use anyhow::Context;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use scopetree::{
    Catch, Cause, Layer, Refusal, Schedule, Scope, ScopeOptions, Services, TimedOut, scoped,
};
use tokio::runtime::{Builder, Runtime};
use tokio::task::coop::consume_budget;

use crate::support::*;

fn closed_scope() -> Scope {
    Scope::root("closed").clone()
}

/// Ends at `millis` with `result`, and then needs `cleanup`.
async fn ends(
    scope: Scope,
    millis: u64,
    result: anyhow::Result<i32>,
    cleanup: u64,
) -> anyhow::Result<i32> {
    scope.defer(move |_| sleep(cleanup).map(Ok))?;
    sleep(millis).await;
    result
}

#[tokio::test(start_paused = true)]
async fn a_loop_of_refusals_lets_the_close_end() {
    let (_, root) = setup();
    let outer = root.clone();
    root.fork("loop", async move |_| -> anyhow::Result<()> {
        loop {
            outer.timeout(ms(1), |_| park()).await.ok();
        }
    });
    sleep(5).await;
    root.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn every_refusal_yields_first() {
    let (s, (_, open)) = (closed_scope(), setup());
    let shared = Layer::value(Arc::new(1)).share(&s, &Services::new());
    let (sender, emitter) = tokio::sync::oneshot::channel();
    let stream =
        open.stream("ended", 1, async |_, out| Ok(sender.send(out).map_err(|_| Oops("gone"))?));
    stream.collect::<Vec<Result<(), _>>>().await;
    let emitter = emitter.await.unwrap();
    fn is_refused<'a, T>(
        call: impl Future<Output = Result<T, Cause>> + Send + 'a,
    ) -> BoxFuture<'a, bool> {
        call.map(|result| result.is_err_and(|cause| cause.is_closed())).boxed()
    }
    let calls = [
        is_refused(s.scoped("block", |_| park())),
        is_refused(s.fork("fiber", |_| park()).join()),
        s.fork("fiber", |_| park()).interrupt().map(|exit| !exit.is_success()).boxed(),
        is_refused(s.acquire(park(), |_, _| park())),
        is_refused(s.acquire_interruptible(park(), |_, _| park())),
        is_refused(s.uninterruptible(park())),
        is_refused(s.blocking("thread", |_| Ok(()))),
        is_refused(s.start("server", |_, _: scopetree::Ready<()>| park())),
        is_refused(s.retry(Schedule::immediate(), |_| park())),
        is_refused(Layer::value(Arc::new(1)).build(&s)),
        is_refused(shared.lease(&s)),
        is_refused(shared.lease(&open)),
        is_refused(emitter.emit(())),
    ];
    for (index, mut call) in calls.into_iter().enumerate() {
        assert!((&mut call).now_or_never().is_none(), "call {index} did not yield");
        assert!(call.await, "call {index} was not refused");
    }
}

#[tokio::test(start_paused = true)]
async fn a_race_keeps_its_winner_wherever_the_cleanup_is() {
    let (t, root) = setup();
    t.result("race", root.race(|s| ends(s, 5, fail("e"), 20), |s| ends(s, 10, Ok(1), 0)).await);
    t.expect("race=Ok(1)@25");
    t.result("race", root.race(|s| ends(s, 5, Ok(1), 20), |s| ends(s, 10, Ok(2), 0)).await);
    t.expect("race=Ok(1)@25");
    t.result(
        "first",
        root.race_first(|s| ends(s, 5, Ok(1), 20), |s| ends(s, 10, fail("e"), 0)).await,
    );
    t.expect("first=Ok(1)@25");
    let bodies = [(5, fail("e"), 20), (10, Ok(1), 0)].map(|(a, r, c)| move |s| ends(s, a, r, c));
    t.result("all", root.race_all(bodies).await);
    t.result("close", root.close().await);
    t.expect("all=Ok(1)@25 → close=Ok()@25");
}

#[tokio::test(start_paused = true)]
async fn a_tolerated_error_is_a_note_and_changes_no_catch_and_no_close() {
    let (_, root) = setup();
    for cleanup in [0, 50] {
        let failing = move |s| ends(s, 0, fail("bad password"), cleanup);
        let waiting = |s| ends(s, 1000, Ok(1), 0);
        let either = |fails| move |s| if fails { failing(s).boxed() } else { waiting(s).boxed() };
        let run = async |s: Scope, way| match way {
            0 => s.race(failing, waiting).await,
            1 => s.retry(Schedule::spaced(ms(3)), failing).await,
            2 => s.all_settled([true, false].map(either)).await.map(|_| 1),
            _ => s.fork("deep", async move |s| Ok(s.race(failing, waiting).await?)).join().await,
        };
        for way in 0..4 {
            let result = root.timeout(ms(10), async |s| Ok(run(s, way).await?)).await;
            let cause = result.clone().unwrap_err();
            assert_eq!(cause.summary(), "timed out after 10ms (last error: bad password)");
            assert!(cause.to_string().contains("earlier: bad password (in root/timeout/"));
            assert!(cause.find::<Oops>().is_none());
            assert_eq!(result.catch(|_: &TimedOut| 0).unwrap(), 0);
        }
        for way in 0..3 {
            tokio::time::timeout(ms(10), run(root.clone(), way)).await.unwrap_err();
        }
    }
    root.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn nothing_tolerates_a_panic_or_a_failed_finalizer() {
    let (t, root) = setup();
    let unclean = async |scope: Scope| {
        scope.defer(async |_| fail("f"))?;
        fail::<i32>("e")
    };
    t.result("race", root.race(unclean, |s| ends(s, 5, Ok(1), 0)).await);
    t.result("retry", root.retry(Schedule::immediate().times(3), unclean).await);
    t.expect("race=[Fail(e),Fail(f)] → retry=[Fail(e),Fail(f)]");

    let branch = |dies| move |_| async move { if dies { die("d") } else { park().await } };
    t.interrupt_at(5, async move |_, s| Ok(s.all_settled([true, false].map(branch)).await?)).await;
    t.expect("fiber=[Int,Die(d)]@5");
}

#[tokio::test(start_paused = true)]
async fn what_a_finalizer_or_a_region_runs_is_protected_at_any_depth() {
    async fn flush(t: Trace, s: Scope) -> anyhow::Result<()> {
        let elsewhere = Scope::root("elsewhere");
        let retried =
            async |_| Ok(s.retry(Schedule::immediate(), |_| t.after(5, "flushed")).await?);
        s.timeout(ms(100), retried).await?;
        elsewhere.timeout(ms(100), retried).await?;
        let forked = scoped("nested", async |nested| {
            let (t, s) = (t.clone(), s.clone());
            let fiber = async move |_| Ok(s.uninterruptible(t.after(5, "flushed")).await?);
            Ok(nested.fork("fiber", fiber).join().await?)
        });
        Ok(forked.await?)
    }
    let t = Trace::new();
    for place in 0..4 {
        let parallel = ScopeOptions::new().parallel();
        let root =
            Scope::root_with("root", if place == 1 { parallel } else { ScopeOptions::new() });
        let work = flush(t.clone(), root.clone());
        match place {
            0 | 1 => root.defer(|_| work).unwrap(),
            2 => root.child("child").defer(|_| work).unwrap(),
            _ => drop(root.fork("fiber", async |s| Ok(s.uninterruptible(work).await?))),
        }
        settle().await;
        t.result("close", root.close().await);
        t.expect("flushed@5 → flushed@10 → flushed@15 → close=Ok()@15");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_a_failure_of_a_finalizer() {
    let t = Trace::new();
    for is_joined in [true, false] {
        let root = Scope::root("root");
        let scope = root.clone();
        root.defer(async move |_| {
            let fiber = scope.fork("flush", async |_| Ok(()));
            if is_joined {
                fiber.join().await?;
            }
            Ok(())
        })
        .unwrap();
        t.result("close", root.close().await);
        t.expect("close=[Closed]");
    }
}

#[tokio::test(start_paused = true)]
async fn another_scopes_close_is_a_failure_of_a_body_that_is_not_being_closed() {
    let t = Trace::new();
    for (closes_at, expected) in [(0, "close=[Closed]"), (5, "close=[Int]@5")] {
        let (root, other) =
            (Scope::root_with("root", ScopeOptions::new().fail_fast()), Scope::root("other"));
        let used = other.clone();
        root.fork("user", async move |_| Ok(used.scoped("call", |_| park()).await?));
        sleep(closes_at).await;
        drop(other);
        root.closed().await;
        t.result("close", root.close().await);
        t.expect(expected);
    }

    let (_, root) = setup();
    root.fork("deliberate", async |scope| {
        let helper = scope.fork("helper", |_| park());
        helper.request_interrupt();
        Ok(helper.join().await?)
    });
    settle().await;
    root.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_outside_error_can_be_a_refusal() {
    #[derive(Debug, thiserror::Error)]
    #[error("the pool is shutting down")]
    struct ShuttingDown(#[source] Refusal);

    let (t, root) = setup();
    let refused = async |_| Err::<(), _>(ShuttingDown(Refusal)).context("query");
    let cause = root.retry(Schedule::immediate(), refused).await.unwrap_err();
    assert!(cause.is_closed() && cause.only::<ShuttingDown>().is_some());
    assert_eq!(cause.summary(), "query: the pool is shutting down");

    let closing = root.closing();
    root.fork("during the close", async move |s| closing.then(|()| refused(s)).await);
    t.slow(&root, "f", 5);
    t.result("close", root.close().await);
    t.expect("f.start → f.end@5 → close=Ok()@5");

    let (_, root) = setup();
    root.fork("for no reason", refused).scope().closed().await;
    assert!(root.close().await.unwrap_err().is_closed());
}

/// Ends only if it has been given far more than its share.
async fn busy<T>() -> anyhow::Result<T> {
    for _ in 0..100_000 {
        consume_budget().await;
    }
    fail("the others starved")
}

/// On the real clock, since the paused one stands still beside a busy task.
#[tokio::test]
async fn a_timer_beats_a_hot_channel() {
    let (_, root) = setup();
    let drain = async |_| {
        let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
        while sender.send(()).is_ok() && receiver.recv().await.is_some() {}
        Ok(0)
    };
    assert_eq!(root.race(drain, |_| sleep(10).map(|()| Ok(1))).await.unwrap(), 1);
    assert!(root.timeout(ms(1), drain).await.unwrap_err().is_timeout());
    let endless = futures::stream::repeat(());
    let work = async |s: Scope| Ok(s.for_each_stream(endless, 4, async |_, ()| Ok(())).await?);
    assert!(root.timeout(ms(1), work).await.unwrap_err().is_timeout());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn busy_branches_starve_no_other_at_any_depth() {
    let (_, root) = setup();
    let modest = async || futures::stream::iter(0..300).for_each(|_| consume_budget()).await;
    let quick = async |_| modest().map(|()| fail::<()>("had its turn")).await;
    let body = |is_busy| move |s| if is_busy { busy().boxed() } else { quick(s).boxed() };
    let nested = async |s: Scope| Ok(s.race_first(|_| busy(), quick).await?);
    let results = [
        root.race_first(|_| busy(), nested).await,
        root.both(|_| busy::<()>(), quick).await.map(drop),
        root.all([true, true, true, false].map(body)).await.map(drop),
    ];
    assert_eq!(results.map(|result| result.unwrap_err().summary()), ["had its turn"; 3]);
}

#[tokio::test(start_paused = true)]
async fn joined_failures_give_up_their_places() {
    let (t, root) = setup();
    let joined: Vec<_> = (0..200).map(|_| root.fork("joined", async |_| fail::<()>("e"))).collect();
    root.fork("unjoined", async |_| fail::<()>("last")).scope().closed().await;
    futures::future::join_all(joined.into_iter().map(|fiber| fiber.join())).await;
    t.result("close", root.close().await);
    t.expect("close=[Fail(last)]");
}

#[tokio::test(start_paused = true)]
async fn a_failure_does_not_wait_for_its_cleanup() {
    let t = Trace::new();
    let root = Scope::root_with("root", ScopeOptions::new().fail_fast());
    root.fork("stuck", |s| ends(s, 5, fail("e"), 1000));
    root.closing().await;
    t.log("closing");
    let error = root.close_within(ms(10)).await.unwrap_err();
    assert_eq!(error.cause().unwrap().summary(), "e");
    t.expect("closing@5");

    let (t, root) = setup();
    let started = &AtomicU32::new(0);
    let item = |s, n| {
        started.fetch_add(1, SeqCst);
        if n == 0 { ends(s, 0, fail("e"), 100) } else { ends(s, 1, Ok(n), 0) }
    };
    t.result("for_each", root.for_each(0..1000, 2, item).await);
    t.expect("for_each=[Fail(e)]@100");
    assert_eq!(started.load(SeqCst), 1);
    t.result("both", root.both(|s| ends(s, 5, fail("e"), 20), |s| t.linger(s, "x", 0)).await);
    t.expect("x.start@5 → x.end@5 → both=[Fail(e)]@25");
}

fn live_runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).enable_time().build().unwrap()
}

/// Adds a finalizer that needs a timer, and so a runtime.
fn count_finalizer(scope: &Scope) -> Arc<AtomicU32> {
    let runs = Arc::new(AtomicU32::new(0));
    let count = runs.clone();
    scope
        .defer(async move |_| Ok(_ = sleep(1).map(|()| count.fetch_add(1, SeqCst)).await))
        .unwrap();
    runs
}

#[test]
fn finalizers_run_whoever_asks_for_the_close() {
    let passing = || Builder::new_current_thread().build().unwrap();
    let askers: [&dyn Fn(&Scope); 4] = [
        &|scope| scope.request_close(),
        &|scope| futures::executor::block_on(scope.close()).unwrap(),
        &|scope| passing().block_on(async { scope.request_close() }),
        &|scope| passing().block_on(scope.close()).unwrap(),
    ];
    for ask in askers {
        let root = Scope::root("made before the runtime");
        let (child, runtime) = (root.child("child"), live_runtime());
        let runs = runtime.block_on(async { count_finalizer(&child) });
        ask(&root);
        runtime.block_on(root.close()).unwrap();
        assert_eq!(runs.load(SeqCst), 1);
    }
}

#[test]
fn finalizers_run_on_another_runtime_if_their_own_is_gone_or_unknown() {
    let root = Scope::root("never in a runtime");
    let runs = count_finalizer(&root);
    root.request_close();
    futures::executor::block_on(root.close()).unwrap();
    assert_eq!(runs.load(SeqCst), 1);

    let root = live_runtime().block_on(async { Scope::root("outlives its runtime") });
    let runs = count_finalizer(&root);
    live_runtime().block_on(root.close()).unwrap();
    assert_eq!(runs.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn a_finalizer_is_told_of_a_failure_that_is_certain() {
    let t = &Trace::new();
    for place in 0..4 {
        let block = scoped("block", async |scope| {
            let older = scope.child("older");
            t.watch(&scope, "f");
            let owner = if place == 1 { &older } else { &scope };
            let cleanup = if place == 2 { 10 } else { 0 };
            owner.fork("unjoined", async move |s| match place {
                3 => {
                    s.fork("deeper", async |_| fail::<()>("e"))
                        .scope()
                        .closed()
                        .then(|()| park())
                        .await
                }
                _ => ends(s, 0, fail("e"), cleanup).await.map(drop),
            });
            settle().await;
            Ok(())
        });
        t.result("block", block.await);
        t.expect(if place == 2 {
            "f<[Fail(e)]>@10 → block=[Fail(e)]@10"
        } else {
            "f<[Fail(e)]> → block=[Fail(e)]"
        });
    }

    let handled = scoped("block", async |scope| {
        t.watch(&scope, "f");
        Ok(scope.fork("joined", async |_| fail::<()>("e")).join().await.is_err())
    });
    t.result("block", handled.await);
    t.expect("f<Ok> → block=Ok(true)");
}

#[tokio::test(start_paused = true)]
async fn a_body_that_succeeded_is_never_retried() {
    let (t, root) = setup();
    for has_fiber in [false, true] {
        let body = async |scope: Scope| {
            match has_fiber {
                true => scope.fork("unjoined", async |_| fail::<()>("e")).scope().closed().await,
                false => scope.defer(async |_| fail("e"))?,
            }
            t.after(0, "body").await
        };
        t.result("retry", root.retry(Schedule::immediate().times(3), body).await);
        t.expect("body → retry=[Fail(e)]");
    }
}

/// A region begins on its caller's thread, and yet is not inside the caller's scope.
#[tokio::test(start_paused = true)]
async fn a_region_that_closes_its_caller_waits_for_the_cleanup() {
    for is_acquisition in [false, true] {
        let (app, (report, reported)) = (Scope::root("app"), tokio::sync::oneshot::channel());
        let caller = app.scoped("caller", async |caller| {
            let close = async move {
                caller.close().await?;
                Ok(report.send(caller.is_closed()))
            };
            match is_acquisition {
                true => drop(app.acquire(close, async |_, _| Ok(())).await?),
                false => drop(app.uninterruptible(close).await?),
            }
            Ok(())
        });
        assert!(caller.await.unwrap_err().is_interrupted());
        assert_eq!(reported.await, Ok(true));
    }
}
