use futures::{FutureExt, StreamExt};
use scopetree::{Scope, scoped};
use tokio::time::timeout;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_dropped_body_is_cleaned_up_and_the_parent_waits() {
    let (t, root) = setup();
    t.watch(&root, "parent");
    timeout(ms(5), root.scoped("dropped", |s| t.linger(s, "x", 10))).await.unwrap_err();
    t.result("close", root.close().await);
    t.expect("x.start@5 → x.end@15 → parent<Ok>@15 → close=Ok()@15");
}

#[tokio::test(start_paused = true)]
async fn a_scope_dropped_in_mid_close_goes_on_and_keeps_the_bodys_failure() {
    let (t, root) = setup();
    let block = root.scoped("dropped", async |scope| {
        t.slow(&scope, "a", 10);
        t.slow(&scope.child("deep"), "b", 10);
        fail::<()>("e")
    });
    timeout(ms(5), block).await.unwrap_err();
    t.result("close", root.close().await);
    t.expect("b.start → b.end@10 → a.start@10 → a.end@20 → close=[Fail(e)]@20");
}

#[tokio::test(start_paused = true)]
async fn nested_bodies_unwind_last_in_first_out() {
    let t = Trace::new();
    t.interrupt_at(5, async |t, outer| {
        t.slow(&outer, "older", 10);
        let inner = scoped("inner", async |inner| {
            t.slow(&outer, "newer", 10);
            t.linger(inner, "inner", 10).await
        });
        Ok(inner.await?)
    })
    .await;
    t.expect(
        "newer.start@5 → newer.end@15 → inner.start@15 → inner.end@25 → older.start@25 → older.end@35 → fiber=[Int]@35",
    );
}

#[tokio::test(start_paused = true)]
async fn futures_that_are_never_polled_do_nothing() {
    let (t, root) = setup();
    drop(root.scoped("block", |_| t.after(0, "ran")));
    drop(root.uninterruptible(t.after(0, "ran")));
    drop(root.close());
    settle().await;
    assert!(!root.is_closing() && root.snapshot().children().next().is_none());
    t.expect("");
}

#[tokio::test(start_paused = true)]
async fn dropping_a_root_closes_it() {
    let (t, root) = setup();
    t.slow(&root, "f", 10);
    let closed = root.closed();
    drop(root);
    closed.await;
    t.expect("f.start → f.end@10");
}

#[tokio::test(start_paused = true)]
async fn a_thread_outside_the_runtime_can_fork_and_close() {
    let (t, root) = setup();
    t.watch(&root, "f");
    let scope = root.clone();
    let fiber = std::thread::spawn(move || scope.fork("fiber", async |_| Ok(1))).join().unwrap();
    t.result("fiber", fiber.join().await);
    let closed = root.closed();
    std::thread::spawn(move || drop(root)).join().unwrap();
    closed.await;
    t.expect("fiber=Ok(1) → f<Ok>");
}

#[test]
fn a_runtime_that_is_dropped_skips_finalizers_says_so_and_leaks_nothing() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let resource = std::sync::Arc::new(());
    let (root, fiber) = runtime.block_on(async {
        let (root, resource) = (Scope::root("root"), resource.clone());
        let fiber = root.fork("fiber", async |scope| {
            scope.child("child").defer(async move |_| {
                let _held = resource;
                park().await
            })?;
            Ok(scope.scoped("inline", |_| park()).await?)
        });
        settle().await;
        (root, fiber)
    });
    drop(runtime);
    assert_eq!(std::sync::Arc::strong_count(&resource), 1);
    let cause = fiber.join().now_or_never().unwrap().unwrap_err();
    assert_eq!(cause.summary(), "the runtime shut down before a finalizer could finish");
    let late = root.fork("late", async |_| Ok(())).join().now_or_never().unwrap();
    assert!(late.unwrap_err().is_interrupted());
    root.close().now_or_never().unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_stream_gives_its_items_then_its_failure_after_the_cleanup() {
    let (t, root) = setup();
    let trace = t.clone();
    let mut stream = root.stream("numbers", 0, async move |scope, out| {
        trace.slow(&scope, "cleanup", 10);
        std::mem::forget(out.clone());
        out.emit(1).await?;
        out.emit(2).await?;
        fail("e")
    });
    while let Some(item) = stream.next().await {
        t.result("item", item);
    }
    t.result("close", root.close().await);
    t.expect(
        "item=Ok(1) → cleanup.start → item=Ok(2) → cleanup.end@10 → item=[Fail(e)]@10 → close=Ok()@10",
    );
}

#[tokio::test(start_paused = true)]
async fn dropping_a_stream_stops_its_producer_and_keeps_an_unread_failure() {
    let (t, root) = setup();
    let trace = t.clone();
    let endless = root.stream("endless", 2, async move |scope, out| {
        trace.watch(&scope, "producer");
        loop {
            out.emit(()).await?;
            trace.log("emitted");
        }
    });
    let mut failed = root.stream("failed", 2, async |_, out| {
        out.emit(()).await?;
        fail("e")
    });
    sleep(5).await;
    failed.next().await.unwrap().unwrap();
    drop((endless, failed));
    sleep(5).await;
    t.result("close", root.close().await);
    t.expect("emitted → emitted → producer<[Int]>@5 → close=[Fail(e)]@10");
}
