use scopetree::{Catch, scoped};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn f01_a_fiber_starts_later_and_not_at_all_if_interrupted_first() {
    let (t, root) = setup();
    let child = t.after(0, "child");
    let fiber = root.fork("child", |_| child);
    t.log("parent");
    fiber.join().await.unwrap();
    t.expect("parent → child");

    let fiber = t.fork(&root, "cleanup", 0);
    fiber.request_interrupt();
    t.result("fiber", fiber.join().await);
    t.expect("fiber=[Int]");
}

#[tokio::test(start_paused = true)]
async fn f02_every_interrupter_waits_for_the_cleanup() {
    let (t, root) = setup();
    let fiber = t.fork(&root, "x", 20);
    settle().await;
    t.log(format!("interrupt={}", show_exit(&fiber.interrupt().await)));
    t.result("fiber", fiber.join().await);
    t.expect("x.start → x.end@20 → interrupt=[Int]@20 → fiber=[Int]@20");

    let fiber = t.fork(&root, "x", 20);
    settle().await;
    fiber.request_interrupt();
    sleep(5).await;
    t.log(format!("second={}", show_exit(&fiber.interrupt().await)));
    t.result("fiber", fiber.join().await);
    t.expect("x.start → x.end@20 → second=[Int]@20 → fiber=[Int]@20");

    let fiber = root.fork("done", async |_| Ok(1));
    settle().await;
    assert!(fiber.is_finished());
    assert!(fiber.interrupt().await.is_success());
    t.result("fiber", fiber.join().await);
    t.expect("fiber=Ok(1)");
}

#[tokio::test(start_paused = true)]
async fn f03_a_fibers_children_stop_together_when_it_ends() {
    let t = Trace::new();
    let parent = async |t: Trace, scope, lifetime| {
        t.watch(&scope, "parent");
        t.fork(&scope, "x", 10);
        t.fork(&scope, "y", 10);
        settle().await;
        sleep(lifetime).await;
        Ok(1)
    };
    t.result("parent", scoped("parent", |scope| parent(t.clone(), scope, 0)).await);
    t.expect("y.start → x.start → y.end@10 → x.end@10 → parent<Ok>@10 → parent=Ok(1)@10");
    t.interrupt_at(5, move |t, scope| async move { parent(t, scope, 1000).await }).await;
    t.expect("y.start@5 → x.start@5 → y.end@15 → x.end@15 → parent<[Int]>@15 → fiber=[Int]@15");
}

#[tokio::test(start_paused = true)]
async fn f04_a_fiber_lives_as_long_as_the_scope_it_was_forked_into() {
    let (t, root) = setup();
    let longer = root.child("longer");
    let (outermost, scope, trace) = (root.clone(), longer.clone(), t.clone());
    let forker = root.fork("forker", async move |_| {
        trace.fork(&scope, "s", 0);
        outermost.fork("d", move |_| trace.after(20, "d.done"));
        Ok(())
    });
    t.result("forker", forker.join().await);
    sleep(10).await;
    t.result("close", longer.close().await);
    sleep(20).await;
    t.expect("forker=Ok() → s.start@10 → s.end@10 → close=Ok()@10 → d.done@20");
}

#[tokio::test(start_paused = true)]
async fn f05_joining_gives_the_cause_and_never_affects_the_target() {
    let (t, root) = setup();
    let failed = root.fork("failed", async |_| fail::<()>("e"));
    settle().await;
    t.log(format!("await={}", show_exit(&failed.interrupt().await)));
    t.result("join", failed.join().await);
    t.expect("await=[Fail(e)] → join=[Fail(e)]");

    let stopped = root.fork("stopped", |_| park());
    stopped.request_interrupt();
    t.result("join", stopped.join().await);
    t.log("joiner continues");
    t.expect("join=[Int] → joiner continues");

    let work = t.after(20, "target done");
    let target = root.fork("target", |_| work);
    t.interrupt_at(5, async |_, _| Ok(target.join().await?)).await;
    sleep(20).await;
    t.expect("fiber=[Int]@5 → target done@20");
}

#[tokio::test(start_paused = true)]
async fn f06_an_uninterruptible_region_runs_to_its_end() {
    let t = Trace::new();
    t.interrupt_at(5, async |t, scope| {
        scope.uninterruptible(t.work("u", 20)).await?;
        t.after(0, "next step").await
    })
    .await;
    t.expect("u.start → u.end@20 → fiber=[Int]@20");

    t.interrupt_at(5, async |t, scope| {
        Ok(scope.uninterruptible(async move { t.work("u", 20).await.map(|()| 1) }).await?)
    })
    .await;
    t.expect("u.start → u.end@20 → fiber=[Int]@20");

    t.interrupt_at(5, async |_, scope| {
        let region = scope.uninterruptible(async {
            sleep(20).await;
            fail::<()>("e")
        });
        Ok(region.await?)
    })
    .await;
    t.expect("fiber=[Int,Fail(e)]@20");

    t.interrupt_at(5, async |t, scope| {
        let same = scope.clone();
        let outer = scope.uninterruptible(async move {
            same.uninterruptible(t.work("inner", 20)).await?;
            t.after(10, "outer.end").await
        });
        Ok(outer.await?)
    })
    .await;
    t.expect("inner.start → inner.end@20 → outer.end@30 → fiber=[Int]@30");
}

#[tokio::test(start_paused = true)]
async fn f07_protection_ends_with_the_region_and_forks_do_not_inherit_it() {
    let t = Trace::new();
    let masked_then_restored = async |t: Trace, scope: scopetree::Scope| {
        scope.uninterruptible(t.work("masked", 10)).await?;
        t.work("restored", 10).await
    };
    t.interrupt_at(5, masked_then_restored).await;
    t.expect("masked.start → masked.end@10 → fiber=[Int]@10");

    t.interrupt_at(5, async move |t, scope| {
        Ok(scope.uninterruptible(masked_then_restored(t, scope.clone())).await?)
    })
    .await;
    t.expect("masked.start → masked.end@10 → restored.start@10 → restored.end@20 → fiber=[Int]@20");

    let (trace, root) = (t.clone(), scopetree::Scope::root("root"));
    let scope = root.clone();
    let region = root.uninterruptible(async move {
        let child = trace.fork(&scope, "child", 0);
        sleep(5).await;
        child.interrupt().await;
        trace.result("fiber", child.join().await);
        Ok(())
    });
    region.await.unwrap();
    t.expect("child.start@5 → child.end@5 → fiber=[Int]@5");
}

#[tokio::test(start_paused = true)]
async fn f08_a_typed_handler_swallows_no_panic_and_no_interruption() {
    let t = Trace::new();
    let recover = |_: &Oops| 0;
    t.result("result", scoped("s", async |_| fail("e")).await.catch(recover));
    t.result("result", scoped("s", async |_| die("d")).await.catch(recover));
    t.expect("result=Ok(0) → result=[Die(d)]");

    t.interrupt_at(5, async |t, scope| {
        let _every_cause = scope.scoped("inner", |_| park()).await;
        t.after(0, "handler").await
    })
    .await;
    t.expect("fiber=[Int]@5");

    let with_cleanup = |cleanup: fn() -> anyhow::Result<()>| {
        scoped("s", async move |scope| {
            scope.defer(async move |_| cleanup())?;
            fail::<i32>("e")
        })
    };
    t.result("result", with_cleanup(|| fail("f")).await);
    t.expect("result=[Fail(e),Fail(f)]");
    t.result("result", with_cleanup(|| die("d")).await);
    t.expect("result=[Fail(e),Die(d)]");
    t.result("result", with_cleanup(|| die("d")).await.catch(recover));
    t.expect("result=[Fail(e),Die(d)]");
}
