use std::sync::Mutex;

use scopetree::{Schedule, Scope};
use tokio::time::Instant;

use crate::support::*;

/// Retries a step that takes `millis` and fails with `e1`, `e2` and so on.
async fn attempts(schedule: Schedule, millis: u64) -> String {
    let (root, began, starts) = (Scope::root("root"), Instant::now(), &Mutex::new(Vec::new()));
    let result = root.retry(schedule, async |_| {
        starts.lock().unwrap().push(began.elapsed().as_millis().to_string());
        sleep(millis).await;
        Err::<(), _>(anyhow::anyhow!("e{}", starts.lock().unwrap().len()))
    });
    let cause = show(&result.await.unwrap_err());
    format!("{} → {cause}@{}", starts.lock().unwrap().join(","), began.elapsed().as_millis())
}

#[tokio::test(start_paused = true)]
async fn t01_retry_stops_at_its_bound_its_condition_a_panic_or_an_interruption() {
    let (t, root) = setup();
    assert_eq!(attempts(Schedule::immediate().times(3), 0).await, "0,0,0,0 → [Fail(e4)]@0");
    let until_e2 = Schedule::immediate().while_error(|cause| cause.summary() != "e2");
    assert_eq!(attempts(until_e2, 0).await, "0,0 → [Fail(e2)]@0");

    let step = async |_| t.after(0, "try").await.and_then(|()| die::<()>("e1"));
    t.result("result", root.retry(Schedule::immediate(), step).await);
    t.expect("try → result=[Die(e1)]");

    t.interrupt_at(15, async |t, scope| {
        let step = async |_| t.after(0, "try").await.and_then(|()| fail::<()>("e"));
        Ok(scope.retry(Schedule::spaced(ms(10)), step).await?)
    })
    .await;
    t.expect("try → try@10 → fiber=[Int]@15");
}

#[tokio::test(start_paused = true)]
async fn t02_schedules_grow_and_combine() {
    let (doubling, steady) = (|| Schedule::exponential(ms(10)), || Schedule::spaced(ms(25)));
    for (schedule, expected) in [
        (doubling().times(4), "0,10,30,70,150 → [Fail(e5)]@150"),
        (Schedule::fibonacci(ms(10)).times(4), "0,10,20,40,70 → [Fail(e5)]@70"),
        (doubling().or(steady()).times(4), "0,10,30,55,80 → [Fail(e5)]@80"),
        (doubling().max_delay(ms(25)).times(4), "0,10,30,55,80 → [Fail(e5)]@80"),
        (doubling().and(steady()).times(4), "0,25,50,90,170 → [Fail(e5)]@170"),
        (Schedule::spaced(ms(10)).within(ms(25)), "0,10,20,30 → [Fail(e4)]@30"),
    ] {
        assert_eq!(attempts(schedule, 0).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn t03_a_fixed_period_allows_for_the_step_and_jitter_stays_within_a_fifth() {
    let (spaced, fixed) = (Schedule::spaced(ms(10)).times(3), Schedule::fixed(ms(10)).times(3));
    assert_eq!(attempts(spaced, 4).await, "0,14,28,42 → [Fail(e4)]@46");
    assert_eq!(attempts(fixed.clone(), 4).await, "0,14,24,34 → [Fail(e4)]@38");
    assert_eq!(attempts(fixed, 15).await, "0,25,40,55 → [Fail(e4)]@70");

    fastrand::seed(7);
    let mut delays = Vec::new();
    for _ in 0..2000 {
        let began = Instant::now();
        attempts(Schedule::spaced(ms(1000)).jittered().times(1), 0).await;
        delays.push((began.elapsed().as_millis() + 5) / 10 * 10);
    }
    assert_eq!((delays.iter().min(), delays.iter().max()), (Some(&800), Some(&1200)));
}

#[tokio::test(start_paused = true)]
async fn extreme_schedules_saturate() {
    let hour = ms(3_600_000);
    for schedule in [
        Schedule::exponential(ms(1)),
        Schedule::exponential_by(ms(1), f64::INFINITY),
        Schedule::exponential_by(ms(1), f64::NAN),
        Schedule::fibonacci(ms(1)),
        Schedule::fixed(std::time::Duration::MAX),
        Schedule::fixed(ms(0)),
        Schedule::spaced(std::time::Duration::MAX).jittered(),
    ] {
        assert!(attempts(schedule.max_delay(hour).times(300), 0).await.contains("e301"));
    }
}

#[tokio::test(start_paused = true)]
async fn repeat_closes_each_attempt_and_gives_the_last_value_or_the_first_failure() {
    let (t, root) = setup();
    let count = &std::cell::Cell::new(0);
    let step = async |scope: Scope| {
        t.watch(&scope, "f");
        count.set(count.get() + 1);
        if count.get() < 5 { Ok(count.get()) } else { fail("e") }
    };
    t.result("result", root.repeat(Schedule::spaced(ms(10)).times(2), step).await);
    t.expect("f<Ok> → f<Ok>@10 → f<Ok>@20 → result=Ok(3)@20");
    t.result("result", root.repeat(Schedule::from_fn(|_| Some(ms(10))), step).await);
    t.expect("f<Ok> → f<[Fail(e)]>@10 → result=[Fail(e)]@10");
}
