use scopetree::{Cause, Scope, ScopeOptions, scoped};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn s01_finalizers_run_one_at_a_time_in_reverse() {
    let (t, root) = setup();
    for name in ["a", "b", "c"] {
        t.slow(&root, name, 10);
    }
    t.result("close", root.close().await);
    t.expect("c.start → c.end@10 → b.start@10 → b.end@20 → a.start@20 → a.end@30 → close=Ok()@30");
}

#[tokio::test(start_paused = true)]
async fn s02_finalizers_see_how_the_body_ended() {
    let t = &Trace::new();
    let run = |ending: fn() -> anyhow::Result<i32>| {
        scoped("block", async move |scope| {
            t.watch(&scope, "f");
            ending()
        })
    };
    t.result("result", run(|| Ok(7)).await);
    t.expect("f<Ok> → result=Ok(7)");
    t.result("result", run(|| fail("e")).await);
    t.expect("f<[Fail(e)]> → result=[Fail(e)]");
    t.result("result", run(|| die("d")).await);
    t.expect("f<[Die(d)]> → result=[Die(d)]");
    t.interrupt_at(5, async |t, _| {
        let block = scoped("block", async |scope| {
            t.watch(&scope, "f");
            park().await
        });
        Ok(block.await?)
    })
    .await;
    t.expect("f<[Int]>@5 → fiber=[Int]@5");
}

#[tokio::test(start_paused = true)]
async fn s03_all_finalizers_run_although_some_panic() {
    let t = &Trace::new();
    let run = |ending: anyhow::Result<i32>| {
        scoped("block", async move |scope| {
            t.watch(&scope, "a");
            for name in ["b", "c"] {
                let log = t.after(0, name);
                scope.defer(async move |_| log.await.and_then(|()| die(name)))?;
            }
            ending
        })
    };
    t.result("result", run(Ok(1)).await);
    t.expect("c → b → a<Ok> → result=[Die(c),Die(b)]");
    t.result("result", run(fail("e")).await);
    t.expect("c → b → a<[Fail(e)]> → result=[Fail(e),Die(c),Die(b)]");
}

#[tokio::test(start_paused = true)]
async fn s04_a_parallel_close_runs_finalizers_together() {
    let (t, root) = (Trace::new(), Scope::root_with("root", ScopeOptions::new().parallel()));
    t.slow(&root, "a", 30);
    let work = t.work("b", 10);
    root.defer(async |_| work.await.and_then(|()| die("b"))).unwrap();
    t.result("close", root.close().await);
    t.expect("b.start → a.start → b.end@10 → a.end@30 → close=[Die(b)]@30");
}

#[tokio::test(start_paused = true)]
async fn s05_a_late_finalizer_runs_and_a_late_acquisition_is_refused() {
    let (t, root) = setup();
    let closed = root.child("closed");
    closed.close_with(Cause::new(Oops("e"))).await.unwrap();
    t.result("add", t.try_watch(&closed, "late"));
    t.result("acquire", closed.acquire(t.after(0, "+r"), async |_, _| Ok(())).await);
    root.close().await.unwrap();
    t.expect("add=[Closed] → late<[Fail(e)]> → acquire=[Closed]");

    let root = Scope::root("root");
    t.watch(&root, "a");
    let (scope, trace) = (root.clone(), t.clone());
    root.defer(async move |_| {
        trace.log("b.start");
        trace.result("add", trace.try_watch(&scope, "late"));
        trace.after(0, "b.end").await
    })
    .unwrap();
    t.result("close", root.close().await);
    t.expect("b.start → add=[Closed] → b.end → late<Ok> → a<Ok> → close=Ok()");
}

#[tokio::test(start_paused = true)]
async fn s06_a_closed_scope_refuses_fibers_and_its_children_are_born_closed() {
    let (t, root) = setup();
    root.close_with(Cause::new(Oops("e"))).await.unwrap();
    let body = t.after(0, "body");
    t.result("fiber", root.fork("late", |_| body).join().await);
    t.expect("fiber=[Closed]");

    let child = root.child("late");
    assert!(child.is_closed());
    t.result("add", t.try_watch(&child, "c"));
    settle().await;
    t.expect("add=[Closed] → c<[Fail(e)]>");
}

#[tokio::test(start_paused = true)]
async fn s07_a_child_closes_in_its_place_with_its_parents_exit() {
    let t = Trace::new();
    let build = || {
        let parent = Scope::root("parent");
        t.watch(&parent, "p1");
        let child = parent.child("child");
        t.watch(&parent, "p2");
        t.watch(&child, "c");
        (parent, child)
    };
    let (parent, _) = build();
    t.result("close", parent.close_with(Cause::new(Oops("e"))).await);
    t.expect("p2<[Fail(e)]> → c<[Fail(e)]> → p1<[Fail(e)]> → close=Ok()");

    let (parent, child) = build();
    t.result("child", child.close().await);
    t.result("close", parent.close_with(Cause::new(Oops("e"))).await);
    t.expect("c<Ok> → child=Ok() → p2<[Fail(e)]> → p1<[Fail(e)]> → close=Ok()");
}

#[tokio::test(start_paused = true)]
async fn s08_a_second_closer_waits_and_the_first_exit_stands() {
    let (t, root) = setup();
    t.slow(&root, "f", 20);
    tokio::join!(biased; async { t.result("close1", root.close().await) }, async {
        sleep(5).await;
        t.result("close2", root.close_with(Cause::new(Oops("e"))).await);
        t.try_watch(&root, "late").unwrap_err();
    });
    settle().await;
    t.expect("f.start → f.end@20 → close1=Ok()@20 → close2=Ok()@20 → late<Ok>@20");
}

#[tokio::test(start_paused = true)]
async fn s09_a_parent_waits_for_a_child_that_is_already_closing() {
    let (t, root) = setup();
    t.watch(&root, "p");
    let child = root.child("child");
    t.slow(&child, "c", 20);
    child.request_close();
    sleep(5).await;
    t.result("close", root.close().await);
    t.expect("c.start → c.end@20 → p<Ok>@20 → close=Ok()@20");
}

#[tokio::test(start_paused = true)]
async fn s10_interrupting_the_closer_does_not_cut_the_close_short() {
    let t = Trace::new();
    t.interrupt_at(5, async |t, scope| {
        let child = scope.child("child");
        t.slow(&child, "a", 10);
        t.slow(&child, "b", 10);
        Ok(child.close().await?)
    })
    .await;
    t.expect("b.start → b.end@10 → a.start@10 → a.end@20 → fiber=[Int]@20");
}

#[tokio::test(start_paused = true)]
async fn s11_neighbouring_fibers_stop_together() {
    let t = Trace::new();
    let run = async |options| {
        let root = Scope::root_with("root", options);
        t.fork(&root, "x", 10);
        t.watch(&root, "m");
        t.fork(&root, "y", 10);
        t.fork(&root, "z", 10);
        settle().await;
        t.result("close", root.close().await);
    };
    run(ScopeOptions::new()).await;
    t.expect(
        "z.start → y.start → z.end@10 → y.end@10 → m<Ok>@10 → x.start@10 → x.end@20 → close=Ok()@20",
    );
    run(ScopeOptions::new().parallel()).await;
    t.expect(
        "z.start → y.start → m<Ok> → x.start → z.end@10 → y.end@10 → x.end@10 → close=Ok()@10",
    );
}

#[tokio::test(start_paused = true)]
async fn s12_a_close_from_inside_only_requests_and_never_deadlocks() {
    let (t, root) = setup();
    t.watch(&root, "f");
    let (scope, trace) = (root.clone(), t.clone());
    let member = root.fork("member", async move |_| {
        trace.result("close", scope.close().await);
        trace.after(10, "still running").await
    });
    t.result("fiber", member.join().await);
    root.closed().await;
    t.expect("close=Ok() → f<Ok> → fiber=[Int]");

    let root = Scope::root("root");
    t.watch(&root, "a");
    let (scope, trace) = (root.clone(), t.clone());
    root.defer(async move |_| {
        trace.result("inner", scope.close().await);
        Ok(())
    })
    .unwrap();
    t.result("close", root.close().await);
    t.expect("inner=Ok() → a<Ok> → close=Ok()");

    let root = Scope::root("root");
    let (scope, trace) = (root.clone(), t.clone());
    root.fork("member", async move |member| {
        member.fork("child", async move |_| {
            trace.result("closing", scope.close().await);
            park().await
        });
        park().await
    });
    root.closed().await;
    t.expect("closing=Ok()");
}

#[tokio::test(start_paused = true)]
async fn s13_failures_that_nobody_joins_reach_the_closer() {
    let (t, root) = setup();
    root.fork("failing", async |_| {
        sleep(5).await;
        fail::<()>("e")
    });
    t.fork(&root, "sibling", 0);
    sleep(10).await;
    t.result("close", root.close().await);
    t.expect("sibling.start@10 → sibling.end@10 → close=[Fail(e)]@10");

    let root = Scope::root("root");
    let fiber = root.fork("fiber", async |scope| {
        scope.defer(async |_| die("d"))?;
        park().await
    });
    settle().await;
    t.result("close", root.close().await);
    t.result("fiber", fiber.join().await);
    t.expect("close=[Die(d)] → fiber=[Int,Die(d)]");
}
