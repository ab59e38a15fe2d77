//! What a long-running service needs: starting, restarting, draining and stopping gracefully.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use futures::FutureExt;
use scopetree::{CancellationToken, Ready, Schedule, Scope, ScopeOptions, scoped};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn join_all_waits_for_work_that_ends_by_itself_and_takes_its_failures() {
    let (t, root) = setup();
    root.close_on(CancellationToken::new());
    root.child("service").fork("endless", |_| park());
    let (scope, later) = (root.clone(), t.after(10, "later"));
    root.fork("first", async move |_| {
        sleep(5).await;
        scope.fork("later", |_| later);
        fail::<()>("e")
    });
    timeout(ms(7), root.join_all()).await.unwrap_err();
    t.result("joined", root.join_all().await);
    let scope = root.clone();
    t.result("inside", root.fork("own", async move |_| Ok(scope.join_all().await?)).join().await);
    t.result("close", root.close().await);
    t.expect("later@15 → joined=[Fail(e)]@15 → inside=Ok()@15 → close=Ok()@15");

    t.interrupt_at(5, async |t, scope| {
        t.fork(&scope, "x", 0);
        Ok(scope.join_all().await?)
    })
    .await;
    t.expect("x.start@5 → x.end@5 → fiber=[Int]@5");
}

#[tokio::test(start_paused = true)]
async fn a_drain_refuses_new_work_and_lets_the_old_finish() {
    let (t, root) = setup();
    t.watch(&root, "f");
    let (scope, trace) = (root.clone(), t.clone());
    root.fork("old", async move |_| {
        sleep(5).await;
        scope.timeout(ms(100), |_| trace.after(5, "call")).await?;
        Ok(scope.fork("new", |_| park()).join().await?)
    });
    let told = t.after(0, "told");
    root.fork_graceful("server", ms(1000), async |_, stop| stop.cancelled().then(|()| told).await);
    let outsider = async { t.result("outsider", root.scoped("new", |_| park()).await) };
    tokio::join!(biased; root.drain_within(ms(100)), outsider).0.unwrap();
    t.expect("told → outsider=[Closed] → call@10 → f<Ok>@10");
}

#[tokio::test(start_paused = true)]
async fn a_drain_names_what_it_cuts_off_and_closes_also_if_dropped() {
    let (t, root) = setup();
    t.fork(&root, "slow", 5);
    root.fork("failing", async |_| fail::<()>("e"));
    let error = root.drain_within(ms(10)).await.unwrap_err();
    assert_eq!(error.stragglers().iter().map(|s| s.path()).collect::<Vec<_>>(), ["root/slow"]);
    assert_eq!(error.cause().unwrap().summary(), "e");
    t.expect("slow.start@10 → slow.end@15");

    let root = Scope::root("root");
    t.fork(&root, "slow", 0);
    timeout(ms(5), root.drain_within(ms(100))).await.unwrap_err();
    root.closed().await;
    t.expect("slow.start@5 → slow.end@5");
}

#[tokio::test(start_paused = true)]
async fn work_that_something_else_cuts_off_is_not_reported_as_finished() {
    let (t, root) = setup();
    root.fork_graceful("deaf", ms(5), |_, _| park());
    assert_eq!(root.drain_within(ms(100)).await.unwrap_err().stragglers()[0].path(), "root/deaf");

    let root = Scope::root("root");
    root.fork("slow", |_| park());
    let (joined, long, short) =
        tokio::join!(root.join_all(), root.drain_within(ms(100)), root.drain_within(ms(5)));
    assert!(long.is_err() && short.is_err());
    t.result("joined", joined);
    t.expect("joined=[Int]@10");
}

#[tokio::test(start_paused = true)]
async fn a_graceful_fiber_can_await_calls_on_its_closing_owner() {
    let (t, root) = setup();
    let (owner, flush) = (root.clone(), t.after(5, "flushed"));
    root.fork_graceful("writer", ms(100), async move |_, stop| {
        stop.cancelled().await;
        Ok(owner.timeout(ms(50), |_| flush).await?)
    });
    t.result("close", root.close().await);
    t.expect("flushed@5 → close=Ok()@5");
}

#[tokio::test(start_paused = true)]
async fn a_graceful_fiber_is_told_first_and_dropped_only_after_its_grace() {
    let t = Trace::new();
    for (needs, ending, expected) in [
        (5, Ok(1), "ended@5 → own<Ok>@5 → older<Ok>@5 → close=Ok()@5 → fiber=Ok(1)@5"),
        (
            5,
            fail("e"),
            "ended@5 → own<[Fail(e)]>@5 → older<[Fail(e)]>@5 → close=[Fail(e)]@5 → fiber=[Fail(e)]@5",
        ),
        (50, Ok(1), "own<[Int]>@10 → older<Ok>@10 → close=Ok()@10 → fiber=[Int]@10"),
    ] {
        let (root, trace) = (Scope::root("root"), t.clone());
        t.watch(&root, "older");
        let fiber = root.fork_graceful("server", ms(10), async move |scope, stop| {
            trace.watch(&scope, "own");
            stop.cancelled().await;
            scope.fork("farewell", move |_| trace.after(needs, "ended")).join().await?;
            ending
        });
        t.result("close", root.close().await);
        t.result("fiber", fiber.join().await);
        t.expect(expected);
    }
}

#[tokio::test(start_paused = true)]
async fn graceful_fibers_are_told_together_and_outlive_their_handles() {
    let (t, root) = setup();
    let server = |name| root.fork_graceful(name, ms(10), |_, _| park());
    t.log(format!("interrupt={}", show_exit(&server("one").interrupt().await)));
    drop([server("two"), server("three")]);
    sleep(90).await;
    t.result("close", root.close().await);
    t.expect("interrupt=[Int]@10 → close=Ok()@110");
}

#[tokio::test]
async fn a_close_tells_blocking_work_to_stop_and_waits_for_it() {
    for is_dropped in [false, true] {
        let (root, has_ended) = (Scope::root("root"), Arc::new(AtomicBool::new(false)));
        let ((started, on_start), (ended, seen)) =
            (oneshot::channel(), (has_ended.clone(), has_ended));
        root.defer(async move |_| if seen.load(SeqCst) { Ok(()) } else { fail("too early") })
            .unwrap();
        let mut work = Box::pin(root.blocking("thread", move |stop| {
            started.send(Scope::current().unwrap().path()).unwrap();
            futures::executor::block_on(stop.cancelled());
            ended.store(true, SeqCst);
            fail::<()>("e")
        }));
        assert!(futures::poll!(&mut work).is_pending());
        assert_eq!(on_start.await.unwrap(), "root/thread");
        let _kept = (!is_dropped).then_some(work);
        if is_dropped {
            assert_eq!(show(&root.join_all().await.unwrap_err()), "[Fail(e)]");
        }
        assert_eq!(root.close().await.err().as_ref().map(show).is_some(), !is_dropped);
    }
}

#[tokio::test]
async fn blocking_work_fails_to_its_caller_and_runs_in_a_finalizer() {
    let root = Scope::root_with("root", ScopeOptions::new().fail_fast());
    assert_eq!(show(&root.blocking("thread", |_| die::<()>("d")).await.unwrap_err()), "[Die(d)]");
    assert!(!root.is_closing());
    let scope = root.clone();
    let flush =
        |stop: CancellationToken| if stop.is_cancelled() { fail("stopped") } else { Ok(()) };
    root.defer(async move |_| Ok(scope.blocking("flush", flush).await?)).unwrap();
    root.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_failure_before_ready_is_the_starters_alone() {
    let (t, root) = (Trace::new(), Scope::root_with("root", ScopeOptions::new().fail_fast()));
    let trace = t.clone();
    let early = root.start("early", async move |scope, _: Ready<()>| {
        trace.slow(&scope, "cleanup", 5);
        fail::<()>("e")
    });
    t.result("start", early.await.map(drop));
    t.result("start", root.start("never", async |_, _: Ready<()>| Ok(())).await.map(drop));
    t.expect(
        "cleanup.start → cleanup.end@5 → start=[Fail(e)]@5 → start=[Fail(the fiber ended without saying that it was ready)]@5",
    );

    let trace = t.clone();
    let slow =
        root.start("slow", async move |s, _ready: Ready<()>| trace.linger(s, "slow", 0).await);
    timeout(ms(5), slow).await.unwrap_err();
    root.join_all().await.unwrap();
    t.expect("slow.start@5 → slow.end@5");

    let late = root.start("late", async |_, ready| {
        ready.send(7);
        fail::<()>("e")
    });
    t.result("start", late.await.map(|(value, _fiber)| value));
    root.closed().await;
    t.result("close", root.close().await);
    t.expect("start=Ok(7) → close=[Fail(e)]");
}

/// Each run lasts as long as the next of `runs` says, and then fails, panics or succeeds.
fn supervised(
    t: &Trace,
    root: &Scope,
    schedule: Schedule,
    runs: &[(u64, &'static str)],
) -> scopetree::Fiber<()> {
    let (t, runs) = (t.clone(), Arc::new(Mutex::new(runs.to_vec())));
    root.supervise("worker", schedule, move |scope| async move {
        t.log("run");
        let (millis, ending) = runs.lock().unwrap().remove(0);
        sleep(millis).await;
        match ending {
            "fail" => fail("e"),
            "die" => die("d"),
            "unclean" => scope.defer(async |_| fail("f")).map_or(Ok(()), |()| fail("e")),
            _ => Ok(()),
        }
    })
}

#[tokio::test(start_paused = true)]
async fn a_supervised_body_is_restarted_with_a_backoff_that_resets() {
    let (t, root) = setup();
    let backoff = Schedule::exponential(ms(10)).times(2);
    let runs = [(0, "fail"), (0, "die"), (60_000, "fail"), (0, "fail"), (0, "done")];
    t.result("worker", supervised(&t, &root, backoff.clone(), &runs).join().await);
    t.expect("run → run@10 → run@30 → run@60040 → run@60060 → worker=Ok()@60060");

    t.result("worker", supervised(&t, &root, backoff.clone(), &[(0, "die"); 3]).join().await);
    t.expect("run → run@10 → run@30 → worker=[Die(d)]@30");

    t.result(
        "worker",
        supervised(&t, &root, backoff.clone(), &[(0, "unclean"), (0, "done")]).join().await,
    );
    t.expect("run → run@10 → worker=[Fail(f)]@10");

    drop(supervised(&t, &root, backoff, &[(0, "die"); 3]));
    sleep(15).await;
    t.result("close", root.close().await);
    t.expect("run → run@10 → close=Ok()@15");
}

#[tokio::test(start_paused = true)]
async fn a_failure_at_any_depth_closes_a_deep_fail_fast_scope() {
    let t = &Trace::new();
    let app = scoped("app", async |scope| {
        let handled = scope.timeout(ms(100), async |inner| {
            inner.fork("deep", async |_| fail::<()>("handled"));
            park().await
        });
        t.result("timeout", handled.await);
        let logged = scope.child_with("connections", ScopeOptions::new().log_failures());
        logged.fork("client", async |_| die::<()>("logged"));
        t.fork(&scope, "sibling", 0);
        scope.child("service").fork("outer", async |outer| {
            outer.defer(|_| sleep(20).map(Ok))?;
            outer.fork("inner", |_| sleep(5).map(|()| fail::<()>("e")));
            park().await
        });
        scope.fork("watcher", {
            let (t, closing) = (t.clone(), scope.closing());
            async move |s| {
                s.defer(|_| closing.then(move |()| t.after(0, "stopped")))?;
                park().await
            }
        });
        park().await
    });
    t.result("app", app.options(ScopeOptions::new().fail_fast_deep()).await);
    t.expect("timeout=[Fail(handled)] → stopped@5 → sibling.start@25 → sibling.end@25 → app=[Fail(e)]@25");
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_logs_failures_keeps_only_those_of_its_own_finalizers() {
    let t = Trace::new();
    for options in [ScopeOptions::new(), ScopeOptions::new().parallel()] {
        let root = Scope::root_with("root", options.fail_fast().log_failures());
        root.defer(async |exit| if exit.is_success() { fail("own") } else { Ok(()) }).unwrap();
        root.fork("unjoined", async |_| fail::<()>("e"));
        root.fork("at the close", async |s| {
            s.defer(async |_| die("d")).map_or(park(), |()| park()).await
        });
        t.result("joined", root.fork("joined", async |_| fail::<()>("e")).join().await);
        t.result("close", root.close().await);
        t.expect("joined=[Fail(e)] → close=[Fail(own)]");
    }
}

#[tokio::test(start_paused = true)]
async fn values_are_inherited_and_dropped_after_the_last_finalizer() {
    let (t, root) = setup();
    let shared = Arc::new(());
    let trace = t.clone();
    root.defer(async move |_| {
        trace.log(format!("finalizer sees {:?}", Scope::current().unwrap().get::<u32>()));
        Ok(())
    })
    .unwrap();
    root.provide(0u32);
    root.provide(1u32);
    root.provide(shared.clone());
    let seen = root.fork("outer", async |outer| {
        outer.provide(2u32);
        outer.provide(PanicsOnDrop);
        let inner =
            outer.fork("inner", async |s| Ok((s.get::<u32>(), s.get::<Arc<()>>().is_some())));
        assert_eq!(inner.join().await?, (Some(Arc::new(2)), true));
        Ok(())
    });
    t.result("fiber", seen.join().await);
    assert!(Scope::current().is_none() && root.get::<u8>().is_none());
    t.result("close", root.close().await);
    t.expect("fiber=[Die(drop)] → finalizer sees Some(1) → close=Ok()");
    root.provide(shared.clone());
    assert_eq!(Arc::strong_count(&shared), 1);
}

#[tokio::test(start_paused = true)]
async fn a_guard_closes_its_scope_unless_it_is_disarmed() {
    let (t, root) = setup();
    let kept = root.child("kept").close_on_drop().disarm();
    let guard = root.child("guarded").close_on_drop();
    guard.defer(|_| sleep(5).map(|()| fail("e"))).unwrap();
    drop(guard);
    assert!(!kept.is_closing());
    t.result("close", root.close().await);
    t.expect("close=[Fail(e)]@5");
}
