use scopetree::Scope;

use crate::support::*;

async fn after(millis: u64, result: anyhow::Result<i32>) -> anyhow::Result<i32> {
    sleep(millis).await;
    result
}

async fn panics_in_cleanup(scope: Scope) -> anyhow::Result<i32> {
    scope.defer(async |_| die("d"))?;
    std::future::pending().await
}

#[tokio::test(start_paused = true)]
async fn c01_a_race_waits_for_the_losers_cleanup() {
    let (t, root) = setup();
    t.result("result", root.race(|_| after(10, Ok(1)), |s| t.linger(s, "loser", 20)).await);
    t.expect("loser.start@10 → loser.end@30 → result=Ok(1)@30");

    t.result("result", root.race(|_| after(10, Ok(1)), panics_in_cleanup).await);
    t.expect("result=[Die(d)]@10");

    t.interrupt_at(5, async |t, scope| {
        Ok(scope.race(|s| t.linger(s, "x", 10), |s| t.linger(s, "y", 10)).await?)
    })
    .await;
    t.expect("y.start@5 → x.start@5 → y.end@15 → x.end@15 → fiber=[Int]@15");
}

#[tokio::test(start_paused = true)]
async fn c02_a_race_gives_the_first_success_or_every_failure() {
    let (t, root) = setup();
    t.result("result", root.race(|_| after(5, fail("e")), |_| after(10, Ok(1))).await);
    t.expect("result=Ok(1)@10");
    t.result("result", root.race(|_| after(10, fail("left")), |_| after(5, fail("right"))).await);
    t.expect("result=[Fail(right),Fail(left)]@10");
    t.result("result", root.race_first(|_| after(5, fail("e")), |_| after(10, Ok(1))).await);
    t.expect("result=[Fail(e)]@5");
    t.result("result", root.race(|_| t.after(0, "left"), |_| t.after(0, "right")).await);
    t.result("close", root.close().await);
    t.expect("left → result=Ok() → close=Ok()");
}

#[tokio::test(start_paused = true)]
async fn c03_all_keeps_the_order_and_stops_the_rest_on_a_failure() {
    let (t, root) = setup();
    t.result("result", root.all([(20, 1), (10, 2)].map(|(ms, n)| move |_| after(ms, Ok(n)))).await);
    t.expect("result=Ok([1, 2])@20");

    t.result("result", root.both(|_| after(5, fail("e")), |s| t.linger(s, "sibling", 10)).await);
    t.expect("sibling.start@5 → sibling.end@15 → result=[Fail(e)]@15");

    t.result("result", root.both(|_| after(5, fail("e")), panics_in_cleanup).await);
    t.expect("result=[Fail(e),Die(d)]@5");

    let bodies = [(5, fail("e")), (10, Ok(1))].map(|(ms, result)| move |_| after(ms, result));
    for result in root.all_settled(bodies).await.unwrap() {
        t.result("item", result);
    }
    t.result("close", root.close().await);
    t.expect("item=[Fail(e)]@10 → item=Ok(1)@10 → close=Ok()@10");
}

#[tokio::test(start_paused = true)]
async fn c04_for_each_respects_its_limit() {
    let (t, root) = setup();
    let t = &t;
    let run = |limit, failing| {
        root.for_each(1..=4, limit, move |scope, n| async move {
            t.log(format!("start{n}"));
            if failing == 1 && n == 2 {
                t.watch(&scope, "2");
            }
            after(10 * n as u64, if n == failing { fail("e") } else { Ok(n) }).await
        })
    };
    t.result("result", run(1, 0).await);
    t.expect("start1 → start2@10 → start3@30 → start4@60 → result=Ok([1, 2, 3, 4])@100");
    t.result("result", run(2, 0).await);
    t.expect("start1 → start2 → start3@10 → start4@20 → result=Ok([1, 2, 3, 4])@60");
    t.result("result", run(2, 1).await);
    t.expect("start1 → start2 → 2<[Int]>@10 → result=[Fail(e)]@10");
    t.result("result", run(0, 0).await);
    t.expect("result=[Fail(the concurrency limit of for_each must be at least 1)]");
}

#[tokio::test(start_paused = true)]
async fn c05_a_timeout_returns_after_the_cleanup() {
    let (t, root) = setup();
    t.result("result", root.timeout(ms(10), |s| t.linger(s, "x", 20)).await);
    t.expect("x.start@10 → x.end@30 → result=[Fail(timed out after 10ms)]@30");

    let protected = async |scope: Scope| Ok(scope.uninterruptible(t.work("u", 30)).await?);
    t.result("result", root.timeout(ms(10), protected).await);
    t.expect("u.start → u.end@30 → result=[Fail(timed out after 10ms)]@30");

    t.result("result", root.timeout(ms(10), |_| after(5, fail("e"))).await);
    t.expect("result=[Fail(e)]@5");

    let (trace, scope) = (t.clone(), root.clone());
    let inside = async move { Ok(scope.timeout(ms(10), |s| trace.linger(s, "x", 0)).await?) };
    t.result("result", root.uninterruptible(inside).await);
    t.expect("x.start@10 → x.end@10 → result=[Fail(timed out after 10ms)]@10");

    let result = root.timeout(ms(10), |s| t.linger(s, "x", 20)).await;
    let fallback = |_: &scopetree::TimedOut| {
        t.log("fallback");
        0
    };
    t.result("result", scopetree::Catch::catch(result, fallback));
    t.expect("x.start@10 → x.end@30 → fallback@30 → result=Ok(0)@30");
}
