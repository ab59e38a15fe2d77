use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use futures::FutureExt;
use scopetree::{AtCapacity, FiberMap, FiberSet, Replaceable, Scope, SharedMap, SharedMapOptions};

use crate::support::*;

/// Logs `+name`, and `-name` when the scope closes.
fn resource(t: &Trace, scope: &Scope, name: String) -> anyhow::Result<String> {
    t.log(format!("+{name}"));
    let (t, released) = (t.clone(), format!("-{name}"));
    scope.defer(move |_| {
        t.log(released);
        std::future::ready(Ok(()))
    })?;
    Ok(name)
}

#[tokio::test(start_paused = true)]
async fn k01_a_sets_members_stop_together_and_end_one_by_one() {
    let (t, root) = setup();
    let mut set = FiberSet::new(&root, "set");
    for name in ["x", "y"] {
        let t = t.clone();
        set.fork(name, async move |scope| t.linger(scope, name, 10).await);
    }
    settle().await;
    t.result("close", root.close().await);
    set.fork("late", async |_| Ok(1));
    while let Some(result) = set.join_next().await {
        t.result("member", result);
    }
    t.expect(
        "y.start → x.start → y.end@10 → x.end@10 → close=Ok()@10 → member=[Int]@10 → member=[Int]@10 → member=[Closed]@10",
    );

    let (root, trace) = (Scope::root("root"), t.clone());
    let mut set = FiberSet::new(&root, "set");
    set.fork("returns", |_| sleep(2).map(|()| Ok(1)));
    set.fork("fails", |_| sleep(5).map(|()| fail("e")));
    set.fork("x", async move |scope| trace.linger(scope, "x", 0).await);
    t.result("join", set.join_next().await.unwrap());
    t.result("join", set.join_next().await.unwrap());
    assert_eq!(set.len(), 1);
    drop(set);
    root.join_all().await.unwrap();
    t.result("close", root.close().await);
    t.expect("join=Ok(1)@2 → join=[Fail(e)]@5 → x.start@5 → x.end@5 → close=Ok()@5");
}

#[tokio::test(start_paused = true)]
async fn a_dropped_set_leaves_its_failures_with_its_owner() {
    let (t, root) = setup();
    let mut set = FiberSet::new(&root, "set");
    set.fork("fails", async |_| fail::<()>("e"));
    assert!(set.join_next().now_or_never().is_none());
    settle().await;
    drop(set);
    t.result("close", root.close().await);
    t.expect("close=[Fail(e)]");
}

#[tokio::test(start_paused = true)]
async fn k02_a_keys_new_fiber_starts_after_the_old_ones_cleanup() {
    let (t, root) = setup();
    let map = FiberMap::new(&root, "map");
    let hold = async || {
        let t = t.clone();
        map.fork("k", async move |scope| t.linger(scope, "old", 10).await);
        settle().await;
    };
    hold().await;
    let overtaken = map.fork("k", {
        let body = t.after(0, "overtaken");
        |_| body
    });
    t.result(
        "new",
        map.fork("k", {
            let body = t.after(0, "new.body");
            |_| body
        })
        .join()
        .await,
    );
    t.result("overtaken", overtaken.join().await);
    t.expect("old.start → old.end@10 → new.body@10 → new=Ok()@10 → overtaken=[Int]@10");
    assert!(map.keys().is_empty());

    hold().await;
    assert!(map.fork_if_absent("k", |_| park()).is_none() && map.contains(&"k"));
    map.remove(&"k").await;
    t.log("removed");
    t.expect("old.start → old.end@10 → removed@10");
    assert!(map.fork_if_absent("k", async |_| fail::<()>("e")).is_some());
    settle().await;
    assert!(!map.contains(&"k"));
    t.result("close", root.close().await);
    t.result("late", map.fork("k", |_| park()).join().await);
    t.expect("close=[Fail(e)] → late=[Closed]");
}

fn map_of(
    t: &Trace,
    owner: &Scope,
    options: SharedMapOptions,
    lookup: u64,
) -> SharedMap<&'static str, String> {
    let t = t.clone();
    SharedMap::with_options(owner, "map", options, move |scope, key: &'static str| async move {
        sleep(lookup).await;
        let value = resource(&t, &scope, key.to_owned())?;
        if key == "bad" { fail("e") } else { Ok(value) }
    })
}

async fn borrow(t: &Trace, map: &SharedMap<&'static str, String>, key: &'static str, millis: u64) {
    let block = scopetree::scoped("borrower", async |scope| {
        map.lease(&scope, key).await?;
        sleep(millis).await;
        t.log(format!("done{millis}"));
        Ok(())
    });
    block.await.inspect_err(|cause| t.log(format!("get={}", show(cause)))).ok();
}

#[tokio::test(start_paused = true)]
async fn k03_a_resource_is_shared_while_it_is_leased() {
    let (t, root) = setup();
    let (t, plain) = (&t, SharedMapOptions::new());
    let map = map_of(t, &root, plain, 10);
    tokio::join!(borrow(t, &map, "k", 5), borrow(t, &map, "k", 15));
    t.expect("+k@10 → done5@15 → done15@25 → -k@25");

    let map = map_of(t, &root, plain.idle_for(ms(20)), 0);
    borrow(t, &map, "k", 0).await;
    sleep(10).await;
    borrow(t, &map, "k", 0).await;
    sleep(100).await;
    t.expect("+k → done0 → done0@10 → -k@30");

    borrow(t, &map, "bad", 0).await;
    borrow(t, &map, "bad", 0).await;
    t.expect("+bad → -bad → get=[Fail(e)] → +bad → -bad → get=[Fail(e)]");

    let (map, holder) = (map_of(t, &root, plain.capacity(1), 0), root.child("holder"));
    map.lease(&holder, "a").await.unwrap();
    assert!(map.lease(&holder, "b").await.unwrap_err().only::<AtCapacity>().is_some());
    holder.close().await.unwrap();
    borrow(t, &map, "b", 0).await;
    t.expect("+a → -a → +b → done0 → -b");

    root.close().await.unwrap();
    borrow(t, &map, "k", 0).await;
    t.expect("get=[Closed]");
}

#[tokio::test(start_paused = true)]
async fn k04_an_invalidated_resource_lasts_as_long_as_its_leases() {
    let (t, root) = setup();
    let (trace, count) = (t.clone(), Arc::new(AtomicU32::new(1)));
    let map = SharedMap::new(&root, "map", async move |scope, _| {
        resource(&trace, &scope, format!("gen{}", count.fetch_add(1, SeqCst)))
    });
    tokio::join!(borrow(&t, &map, "k", 20), async {
        sleep(5).await;
        map.invalidate(&"k");
        borrow(&t, &map, "k", 5).await;
    });
    t.expect("+gen1 → +gen2@5 → done5@10 → -gen2@10 → done20@20 → -gen1@20");
}

#[tokio::test(start_paused = true)]
async fn an_acquisition_stops_with_its_last_lease_and_an_idle_one_with_its_map() {
    let (t, root) = setup();
    let map = map_of(&t, &root, SharedMapOptions::new(), 10);
    tokio::time::timeout(ms(5), borrow(&t, &map, "k", 0)).await.unwrap_err();
    sleep(100).await;
    assert_eq!(root.snapshot().iter().len(), 2);
    t.expect("");

    borrow(&t, &map_of(&t, &root, SharedMapOptions::new().idle_for(ms(1000)), 0), "k", 0).await;
    t.result("close", root.close().await);
    t.expect("+k → done0 → -k → close=Ok()");
}

#[tokio::test(start_paused = true)]
async fn k05_a_replaceable_resource_never_gives_a_released_version() {
    let t = &Trace::new();
    for (case, expected) in [
        ("works", "+v1 → +v2 → -v1 → set=Ok() → get=Ok(\"v2\") → -v2 → get=[Closed]"),
        ("fails", "+v1 → +v2 → -v2 → set=[Fail(e)] → get=Ok(\"v1\") → -v1 → get=[Closed]"),
        ("release dies", "+v1 → +v2 → -v1 → set=[Die(d)] → get=Ok(\"v2\") → -v2 → get=[Closed]"),
        ("dropped", "+v1 → +v2 → -v2 → get=Ok(\"v1\") → -v1 → get=[Closed]"),
    ] {
        let root = Scope::root("root");
        let first = async |scope: Scope| {
            scope.defer(async move |_| if case == "release dies" { die("d") } else { Ok(()) })?;
            resource(t, &scope, "v1".into())
        };
        let value = Replaceable::new(&root, "value", first).await.unwrap();
        let set = value.replace(async |scope| {
            let second = resource(t, &scope, "v2".into())?;
            match case {
                "fails" => fail("e"),
                "dropped" => std::future::pending().await,
                _ => Ok(second),
            }
        });
        tokio::select! { result = set => t.result("set", result), () = settle() => settle().await }
        t.result("get", value.get());
        root.close().await.unwrap();
        t.result("get", value.get());
        t.expect(expected);
    }
}
