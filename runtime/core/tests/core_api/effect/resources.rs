use scopetree::{Cause, Scope};

use crate::support::*;

async fn acquire(t: Trace, scope: Scope) -> Result<(), Cause> {
    let acquired = scope.acquire(t.work("acquire", 20), async move |_, exit| {
        t.log(format!("release<{}>", show_exit(&exit)));
        Ok(())
    });
    acquired.await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn r01_an_interrupted_acquisition_finishes_and_is_released() {
    let (t, root) = setup();
    t.interrupt_at(5, async |t, scope| Ok(acquire(t, scope).await?)).await;
    t.expect("acquire.start → acquire.end@20 → release<[Int]>@20 → fiber=[Int]@20");

    t.interrupt_at(5, async |t, scope| {
        t.work("acquire", 20).await?;
        Ok(t.try_watch(&scope, "release")?)
    })
    .await;
    t.expect("acquire.start → fiber=[Int]@5");

    let release = t.after(0, "release");
    t.result("result", root.acquire(async { fail::<()>("e") }, |_, _| release).await);
    t.result("close", root.close().await);
    t.expect("result=[Fail(e)] → close=Ok()");
}

#[tokio::test(start_paused = true)]
async fn r02_a_close_waits_for_an_acquisition_and_its_caller_gets_no_released_resource() {
    let (t, root) = setup();
    let outsider = tokio::spawn(acquire(t.clone(), root.clone()));
    sleep(5).await;
    t.result("close", root.close().await);
    t.result("fiber", outsider.await.unwrap());
    t.expect("acquire.start → acquire.end@20 → release<Ok>@20 → close=Ok()@20 → fiber=[Closed]@20");
}

#[tokio::test(start_paused = true)]
async fn r03_a_bracket_releases_before_it_returns_and_keeps_both_failures() {
    let (t, root) = setup();
    t.interrupt_at(5, async |t, scope| {
        let bracket = scope.bracket(
            t.after(0, "acquire"),
            |_, _| park(),
            async move |_, exit| {
                assert!(exit.is_interrupted());
                t.work("release", 10).await
            },
        );
        Ok(bracket.await?)
    })
    .await;
    t.expect("acquire → release.start@5 → release.end@15 → fiber=[Int]@15");

    let run = |used| root.bracket(async { Ok(()) }, async |_, _| used, async |_, _| fail("r"));
    t.result("result", run(Ok(())).await);
    t.expect("result=[Fail(r)]");
    t.result("result", run(fail("u")).await);
    t.expect("result=[Fail(u),Fail(r)]");
}
