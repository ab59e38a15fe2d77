use std::sync::{Arc, Mutex};

use scopetree::{NodeKind, Scope, ScopeOptions, scoped};
use tokio::sync::oneshot;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn an_older_child_takes_work_until_its_turn() {
    let (t, root) = setup();
    let (services, location) = (root.child("services"), root.child("location"));
    let work = t.after(10, "stored");
    location.defer(async move |_| Ok(services.fork("observer", |_| work).join().await?)).unwrap();
    t.result("close", root.close().await);
    t.expect("stored@10 → close=Ok()@10");
}

#[tokio::test(start_paused = true)]
async fn a_body_is_dropped_before_a_finalizer_needs_its_lock() {
    let t = Trace::new();
    t.interrupt_at(5, async |t, scope| {
        let lock = Arc::new(tokio::sync::Mutex::new(()));
        let _held = lock.clone().lock_owned().await;
        scope.defer(async move |_| {
            let _held = lock.lock().await;
            t.after(0, "locked").await
        })?;
        park().await
    })
    .await;
    t.expect("locked@5 → fiber=[Int]@5");
}

#[tokio::test(start_paused = true)]
async fn a_finalizer_can_fork_acquire_and_time_out() {
    let t = Trace::new();
    for options in [ScopeOptions::new(), ScopeOptions::new().parallel()] {
        let root = Scope::root_with("root", options);
        let (scope, trace) = (root.clone(), t.clone());
        root.defer(async move |_| {
            trace.result("timeout", scope.timeout(ms(5), |_| park()).await);
            trace.result("region", scope.uninterruptible(async { Ok(1) }).await);
            let flush = trace.after(5, "flushed");
            let nested = scoped("cleanup", async |scope| {
                assert!(scope.path().starts_with("root/"));
                Ok(scope.fork("flush", |_| flush).join().await?)
            });
            Ok(nested.await?)
        })
        .unwrap();
        t.result("close", root.close().await);
        t.expect(
            "timeout=[Fail(timed out after 5ms)]@5 → region=Ok(1)@5 → flushed@10 → close=Ok()@10",
        );
    }
}

#[tokio::test(start_paused = true)]
async fn closing_from_outside_interrupts_an_inline_body() {
    let (t, root) = setup();
    let inline = async { t.result("body", root.scoped("inline", |s| t.linger(s, "x", 10)).await) };
    tokio::join!(biased; inline, async {
        sleep(5).await;
        t.result("close", root.close().await);
    });
    t.result("late", root.scoped("late", |_| t.after(0, "ran")).await);
    t.expect("x.start@5 → x.end@15 → body=[Int]@15 → close=Ok()@15 → late=[Closed]@15");
}

#[tokio::test(start_paused = true)]
async fn a_deadline_names_what_still_runs_and_reorders_nothing() {
    let (t, root) = setup();
    t.watch(&root, "first");
    root.fork("waiting", |_| park());
    let (stuck, line) = (root.child("stuck"), line!() + 1);
    t.slow(&stuck, "slow", 50);
    stuck.defer(async |_| fail("e")).unwrap();

    let error = root.close_within(ms(10)).await.unwrap_err();
    let seen: Vec<_> =
        error.stragglers().iter().map(|s| (s.path(), s.kind(), s.is_blocking())).collect();
    assert_eq!(
        seen,
        [("root/stuck", NodeKind::Finalizer, true), ("root/waiting", NodeKind::Fiber, false)]
    );
    assert_eq!(error.stragglers()[0].location().line(), line);
    assert_eq!(error.cause().unwrap().summary(), "e");
    assert!(error.to_string().contains(&format!("root/stuck (finalizer at {}:{line})", file!())));
    assert!(root.snapshot().find("stuck").is_some());

    let error = root.close_within(ms(100)).await.unwrap_err();
    assert!(error.stragglers().is_empty());
    assert_eq!(error.cause().unwrap().summary(), "e");
    t.expect("slow.start → slow.end@50 → first<Ok>@50");
}

#[tokio::test(start_paused = true)]
async fn deadlines_of_zero_and_of_for_ever_work() {
    Scope::root("empty").close_within(ms(0)).await.unwrap();
    let (t, root) = setup();
    t.slow(&root, "f", 10);
    root.close_within(std::time::Duration::MAX).await.unwrap();
    t.expect("f.start → f.end@10");
}

#[tokio::test(start_paused = true)]
async fn is_inside_follows_the_tree_and_the_call_stack() {
    let (_, root) = setup();
    let (left, right) = (root.child("left"), root.child("right"));
    let all = [root.clone(), left.clone(), right.clone(), left.child("below")];
    let inside = move || all.each_ref().map(Scope::is_inside);
    assert_eq!(inside(), [false; 4]);
    let fiber = left.child("mid").fork("fiber", async move |_| {
        assert_eq!(inside(), [true, true, false, false]);
        Ok(right.scoped("visit", async |_| Ok(inside())).await?)
    });
    assert_eq!(fiber.join().await.unwrap(), [true, true, true, false]);
}

#[tokio::test(start_paused = true)]
async fn synchronous_calls_run_no_user_code_under_the_callers_lock() {
    let (_, root) = setup();
    let count = Arc::new(Mutex::new(0));
    let bump = || {
        let count = count.clone();
        move || {
            *count.try_lock().unwrap() += 1;
            std::future::ready(Ok(()))
        }
    };
    let (child, [a, b, c]) = (root.child("child"), [bump(), bump(), bump()]);
    let fiber = {
        let _held = count.lock().unwrap();
        child.defer(move |_| a()).unwrap();
        child.request_close();
        let gone = root.child("gone");
        gone.request_close();
        gone.defer(move |_| b()).unwrap_err();
        root.fork("fiber", move |_| c())
    };
    fiber.join().await.unwrap();
    root.close().await.unwrap();
    assert_eq!(*count.lock().unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_long_run_of_fibers_is_stopped_before_any_is_waited_for() {
    let (_, root) = setup();
    let barrier = Arc::new(tokio::sync::Barrier::new(1000));
    for _ in 0..1000 {
        let barrier = barrier.clone();
        root.fork("member", async |scope| {
            scope.defer(async move |_| {
                barrier.wait().await;
                Ok(())
            })?;
            park().await
        });
        root.uninterruptible(async { Ok(()) }).await.unwrap();
    }
    root.close_within(ms(1)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_close_that_is_polled_once_and_kept_holds_nobody_up() {
    let (t, root) = setup();
    t.slow(&root, "a", 10);
    t.fork(&root, "b", 10);
    settle().await;
    let mut kept = root.close();
    assert!(futures::poll!(&mut kept).is_pending());
    t.result("other", root.close().await);
    t.result("kept", kept.await);
    t.expect("b.start → b.end@10 → a.start@10 → a.end@20 → other=Ok()@20 → kept=Ok()@20");
}

#[tokio::test(start_paused = true)]
async fn a_timeout_that_is_moved_out_of_its_fiber_does_not_outlive_it() {
    let (t, root) = setup();
    let (sender, moved) = oneshot::channel();
    let fiber = root.fork("owner", async |scope| {
        let mut timeout = Box::pin(scope.timeout(ms(1000), |_| park()));
        assert!(futures::poll!(&mut timeout).is_pending());
        sender.send(timeout).ok();
        Ok(())
    });
    let timeout = moved.await.unwrap();
    settle().await;
    assert!(!fiber.is_finished());
    t.result("timeout", timeout.await);
    t.result("fiber", fiber.join().await);
    t.expect("timeout=[Int] → fiber=Ok()");
}

#[tokio::test(start_paused = true)]
async fn an_acquisition_that_is_polled_once_and_kept_finishes() {
    let (t, root) = setup();
    let release = t.after(0, "release");
    let mut kept = Box::pin(root.acquire(t.work("acquire", 10), |_, _| release));
    assert!(futures::poll!(&mut kept).is_pending());
    t.result("close", root.close().await);
    t.expect("acquire.start → acquire.end@10 → release@10 → close=Ok()@10");
}

#[tokio::test(start_paused = true)]
async fn a_waiting_side_of_a_race_can_be_closed_or_given_work_from_outside() {
    let (t, root) = setup();
    let ((send_left, left), (send_right, right)) = (oneshot::channel(), oneshot::channel());
    let side = |sender: oneshot::Sender<Scope>| {
        move |scope| sender.send(scope).map_or(park(), |()| park())
    };
    let race = async { t.result("race", root.race_first(side(send_left), side(send_right)).await) };
    let outsider = root.fork("outsider", {
        let t = t.clone();
        async move |_| {
            t.slow(&left.await?, "left", 5);
            right.await?.request_close();
            Ok(())
        }
    });
    race.await;
    outsider.join().await.unwrap();
    t.expect("left.start → left.end@5 → race=[Int]@5");
}

#[tokio::test(start_paused = true)]
async fn a_combinator_has_its_place_from_its_first_poll() {
    let t = Trace::new();
    t.interrupt_at(5, async |t, outer| {
        let inner = outer.timeout(ms(1000), async |inner| {
            assert!(outer.snapshot().find("timeout").is_some());
            t.watch(&outer, "newer");
            t.linger(inner, "inner", 0).await
        });
        Ok(inner.await?)
    })
    .await;
    t.expect("newer<[Int]>@5 → inner.start@5 → inner.end@5 → fiber=[Int]@5");

    let leaked =
        scoped("block", async |s| Ok(s.timeout(ms(1), async |s| Ok((s.token(), s))).await?));
    let (token, scope) = leaked.await.unwrap();
    assert!(token.is_cancelled() && scope.is_closed());
}
