use scopetree::{Scope, ScopeOptions, scoped};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_joined_failure_is_the_joiners_alone() {
    let (t, root) = setup();
    let fiber = root.fork("fiber", async |_| fail::<()>("e"));
    settle().await;
    t.result("join", fiber.join().await);
    t.result("close", root.close().await);
    t.expect("join=[Fail(e)] → close=Ok()");
}

#[tokio::test(start_paused = true)]
async fn a_failure_reaches_the_closer_although_its_handle_is_kept_or_its_join_dropped() {
    let (t, root) = setup();
    let _kept = root.fork("kept", async |_| fail::<()>("kept"));
    let join = root.fork("dropped", async |_| fail::<()>("dropped")).join();
    let interrupted = root.fork("interrupted", async |_| fail::<()>("ignored"));
    settle().await;
    drop(join);
    interrupted.interrupt().await;
    t.result("close", root.close().await);
    t.expect("close=[Fail(kept),Fail(dropped),Fail(ignored)]");
}

#[tokio::test(start_paused = true)]
async fn a_childs_failure_goes_to_its_closer_or_else_to_the_parent() {
    let (t, root) = setup();
    let [awaited, requested] = ["awaited", "requested"].map(|name| {
        let child = root.child(name);
        child.defer(async move |_| fail(name)).unwrap();
        child
    });
    t.result("child", awaited.close().await);
    t.result("again", awaited.close().await);
    requested.request_close();
    requested.closed().await;
    t.result("root", root.close().await);
    t.expect("child=[Fail(awaited)] → again=[Fail(awaited)] → root=[Fail(requested)]");
}

#[tokio::test(start_paused = true)]
async fn a_scope_keeps_the_first_failures_and_counts_the_rest() {
    let (_, root) = setup();
    let mut fibers: Vec<_> = (0..1000).map(|_| root.fork("f", async |_| fail::<()>("e"))).collect();
    fibers.last().unwrap().scope().closed().await;
    for joined in [fibers.pop().unwrap(), fibers.remove(0)] {
        joined.join().await.unwrap_err();
    }
    let cause = root.close().await.unwrap_err();
    assert_eq!((cause.reasons().len(), cause.omitted()), (64, 934));
    assert_eq!(cause.summary(), "e; 934 more not shown");
    assert!(cause.only::<Oops>().is_none(), "what was not kept might be anything");
}

#[tokio::test(start_paused = true)]
async fn a_panic_that_is_only_counted_is_still_a_panic_until_it_is_joined() {
    for is_joined in [false, true] {
        let (_, root) = setup();
        for _ in 0..100 {
            root.fork("f", async |_| fail::<()>("e")).scope().closed().await;
        }
        let late = root.fork("late", async |_| -> anyhow::Result<()> { panic!("boom") });
        late.scope().closed().await;
        if is_joined {
            late.join().await.unwrap_err();
        }
        assert_eq!(root.close().await.unwrap_err().is_panic(), !is_joined);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fail_fast_scope_closes_on_the_first_failure() {
    let t = &Trace::new();
    let nursery = scoped("nursery", async |scope| {
        t.watch(&scope, "f");
        t.fork(&scope, "sibling", 10);
        let failing = scope.fork("failing", async |_| {
            sleep(5).await;
            fail::<()>("e")
        });
        failing.join().await?;
        t.after(0, "unreached").await
    });
    t.result("result", nursery.options(ScopeOptions::new().fail_fast()).await);
    t.expect("sibling.start@5 → sibling.end@15 → f<[Fail(e)]>@15 → result=[Fail(e)]@15");
}

#[tokio::test(start_paused = true)]
async fn a_fail_fast_scope_ignores_interruptions_and_failures_that_its_callers_receive() {
    let root = Scope::root_with("root", ScopeOptions::new().fail_fast());
    root.timeout(ms(1), |_| park()).await.unwrap_err();
    root.uninterruptible(async { fail::<()>("handled") }).await.unwrap_err();
    root.fork("stopped", |_| park()).interrupt().await;
    assert!(!root.is_closing());

    let nested = root.child_with("nested", ScopeOptions::new().fail_fast());
    nested.fork("failing", async |_| fail::<()>("e"));
    root.closed().await;
    assert_eq!(show(&root.close().await.unwrap_err()), "[Fail(e)]");
}

#[tokio::test(start_paused = true)]
async fn a_race_is_not_won_past_a_panic_or_without_branches() {
    let (t, root) = setup();
    t.result("result", root.race(async |_| die("d"), |_| t.after(5, "winner")).await);
    t.result("result", root.race_all((0..0).map(|_| |_| park())).await);
    t.expect("result=[Die(d)] → result=[Fail(a race needs at least one branch)]");
}
