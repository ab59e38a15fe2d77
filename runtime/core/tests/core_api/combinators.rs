//! The combinators that Effect's recorded behaviours do not cover.

use std::cell::Cell;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryFutureExt, stream};
use scopetree::{Schedule, Scope, scoped};
use tokio::time::{Instant, timeout};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn timeout_option_tells_its_own_timeout_from_everything_else() {
    let (t, root) = setup();
    let inner = async |s: Scope| Ok(s.timeout(ms(5), |_| park()).await?);
    let unclean = async |s: Scope| s.defer(async |_| fail("f")).map_or(park(), |()| park()).await;
    t.result("value", root.timeout_option(Duration::MAX, async |_| Ok(1)).await);
    t.result("own", root.timeout_option(ms(2), inner).await);
    t.result("inner", root.timeout_option(ms(10), inner).await);
    t.result("unclean", root.timeout_option(ms(1), unclean).await);
    t.expect(
        "value=Ok(Some(1)) → own=Ok(None)@2 → inner=[Fail(timed out after 5ms)]@7 → unclean=[Fail(timed out after 1ms),Fail(f)]@8",
    );
    t.interrupt_at(5, async |t, s| Ok(s.timeout_option(ms(10), |s| t.linger(s, "x", 1)).await?))
        .await;
    t.expect("x.start@5 → x.end@6 → fiber=[Int]@6");
}

#[tokio::test(start_paused = true)]
async fn the_deadline_is_the_earliest_that_can_stop_the_code() {
    let ((t, root), at) = (setup(), Instant::now() + ms(10));
    let current = async || Ok(Scope::current().unwrap().deadline());
    let work = root.timeout_at(at, async |outer| {
        let forked = outer
            .fork("fiber", async |s| Ok(s.timeout(ms(50), async |s| Ok(s.deadline())).await?));
        assert_eq!(forked.join().await?, Some(at));
        assert_eq!(outer.timeout(ms(3), |_| current()).await?, Some(at - ms(7)));
        assert_eq!(outer.uninterruptible(current()).await?, None);
        outer.defer(move |_| {
            current().map_ok_or_else(Err, |seen| seen.map_or(Ok(()), |_| fail("seen")))
        })?;
        park().await
    });
    t.result("result", work.await);
    t.result("past", root.timeout_at(at - ms(1), |_| park()).await);
    t.expect("result=[Fail(timed out after 10ms)]@10 → past=[Fail(timed out after 0ns)]@10");
    assert_eq!(root.deadline(), None);
}

#[tokio::test(start_paused = true)]
async fn for_each_stream_takes_an_item_only_when_there_is_room() {
    let (t, root) = setup();
    let items = || stream::iter(1..).inspect(|n| t.log(format!("take{n}")));
    let body =
        async |_, n: u64| sleep(10 * n).map(|()| if n == 3 { fail("e") } else { Ok(()) }).await;
    t.result("result", root.for_each_stream(items(), 2, body).await);
    t.expect("take1 → take2 → take3@10 → take4@20 → result=[Fail(e)]@40");

    let slow_source = stream::iter([1, 2]).then(|n| sleep(50).map(move |()| n));
    t.result("result", root.for_each_stream(slow_source, 8, body).await);
    t.expect("result=Ok()@120");

    let lingering = root.for_each_stream(items(), 2, |s, _| t.linger(s, "x", 5).map_ok(drop));
    timeout(ms(1), lingering).await.unwrap_err();
    t.result("close", root.close().await);
    t.expect("take1 → take2 → x.start@1 → x.start@1 → x.end@6 → x.end@6 → close=Ok()@6");
}

#[tokio::test(start_paused = true)]
async fn a_nursery_waits_for_children_that_borrow_and_for_theirs() {
    let (t, root) = setup();
    let (t, mut written) = (&t, [0, 0]);
    let [first, second] = &mut written;
    let mut kept = None;
    let result = root.nursery("nursery", async |nursery| {
        let inner = kept.insert(nursery.clone()).clone();
        nursery.spawn("child", async move |_| {
            *first = sleep(5).map(|()| 1).await;
            Ok(inner.spawn("grandchild", async move |_| {
                *second = sleep(5).map(|()| 2).await;
                Ok(())
            })?)
        })?;
        Ok("body")
    });
    t.result("result", result.await);
    t.result("late", kept.take().unwrap().spawn("late", |_| park()));
    t.expect("result=Ok(\"body\")@10 → late=[Closed]@10");
    drop(kept);
    assert_eq!(written, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_nursery_stops_everything_at_a_failure_an_interruption_or_a_drop() {
    async fn run(t: &Trace, scope: &Scope, fails_at: u64) -> anyhow::Result<()> {
        let nursery = scope.nursery("nursery", async |nursery| {
            nursery.spawn("x", |s| t.linger(s, "x", 5).map_ok(drop))?;
            nursery.spawn("failing", async move |s| {
                s.defer(|_| sleep(20).map(Ok))?;
                sleep(fails_at).map(|()| fail("e")).await
            })?;
            park().await
        });
        Ok(nursery.await?)
    }
    let (t, root) = setup();
    t.result("result", root.scoped("block", async |s| run(&t, &s, 1).await).await);
    t.expect("x.start@1 → x.end@6 → result=[Fail(e)]@21");
    t.interrupt_at(1, async |t, s| run(&t, &s, 100).await).await;
    t.expect("x.start@1 → x.end@6 → fiber=[Int]@21");
    timeout(ms(1), run(&t, &root, 100)).await.unwrap_err();
    t.result("close", root.close().await);
    t.expect("x.start@1 → x.end@6 → close=Ok()@21");
}

#[tokio::test(start_paused = true)]
async fn an_interruptible_acquisition_is_released_only_if_it_succeeded() {
    async fn acquire(t: &Trace, scope: &Scope, result: anyhow::Result<()>) -> anyhow::Result<()> {
        let (acquisition, release) = (t.work("acquire", 10).map(|_| result), t.after(0, "release"));
        scope.acquire_interruptible(acquisition, |_, _| release).await?;
        Ok(())
    }
    let (t, root) = setup();
    t.interrupt_at(5, async |t, s| acquire(&t, &s, Ok(())).await).await;
    t.expect("acquire.start → fiber=[Int]@5");
    t.result("failed", scoped("block", async |s| acquire(&t, &s, fail("e")).await).await);
    t.expect("acquire.start → acquire.end@10 → failed=[Fail(e)]@10");
    acquire(&t, &root, Ok(())).await.unwrap();
    let (cut_off, closed) = tokio::join!(biased; acquire(&t, &root, Ok(())), root.close());
    assert!(cut_off.is_err() && closed.is_ok());
    t.expect("acquire.start → acquire.end@10 → acquire.start@10 → release@10");
}

#[tokio::test(start_paused = true)]
async fn a_lent_resource_is_released_whole_however_the_body_ends() {
    let (t, root) = setup();
    let run = |ending| {
        let t = t.clone();
        let body = async move |_, count: &mut Cell<u32>| {
            count.set(1);
            sleep(10).await;
            match ending {
                "dies" => die("d"),
                _ => Ok(()),
            }
        };
        let release = async move |count: Cell<u32>, exit| {
            t.log(format!("release {}<{}>", count.into_inner(), show_exit(&exit)));
            Ok(())
        };
        root.bracket_mut(async { Ok(Cell::new(0)) }, body, release)
    };
    t.result("result", run("dies").await);
    t.expect("release 1<[Die(d)]>@10 → result=[Die(d)]@10");
    timeout(ms(5), run("is dropped")).await.unwrap_err();
    root.join_all().await.unwrap();
    t.expect("release 1<[Int]>@5");
}

#[tokio::test(start_paused = true)]
async fn a_schedule_can_follow_the_error_tell_of_retries_and_follow_another() {
    let (root, seen) = (Scope::root("root"), Arc::new(Mutex::new(Vec::new())));
    let hook = |name: &'static str| {
        let seen = seen.clone();
        move |cause: &scopetree::Cause, delay: Duration| {
            seen.lock().unwrap().push(format!("{name} {} {}", cause.summary(), delay.as_millis()));
        }
    };
    let first = Schedule::spaced(ms(1)).on_retry(hook("first")).times(2);
    let next = Schedule::exponential(ms(10)).times(3).on_retry(hook("next"));
    let asked = |cause: &scopetree::Cause| (cause.summary() == "e4").then_some(ms(500));
    let schedule = first.then(next).delay_from_error(asked).max_delay(ms(100));
    for _ in 0..2 {
        let (count, began) = (&Cell::new(0), Instant::now());
        let step =
            async |_| Err::<(), _>(anyhow::anyhow!("e{}", count.replace(count.get() + 1) + 1));
        assert_eq!(root.retry(schedule.clone(), step).await.unwrap_err().summary(), "e6");
        let expected = ["first e1 1", "first e2 1", "next e3 10", "next e4 100", "next e5 40"];
        assert_eq!(std::mem::take(&mut *seen.lock().unwrap()), expected);
        assert_eq!(began.elapsed(), ms(152));
    }
}

/// Mostly a test of the compiler: borrowed data and closures often stop a future from being `Send`.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_service_calls_compile_inside_a_fork() {
    async fn length(_scope: &Scope, word: &str) -> anyhow::Result<usize> {
        tokio::task::yield_now().await;
        Ok(word.len())
    }

    let (root, long) = (Scope::root("root"), ms(600_000));
    let fiber = root.fork("outer", async move |scope| {
        let words = &vec!["a".to_owned(), "bb".to_owned()];
        let (word, owned) = (words[1].as_str(), words[1].clone());
        let mut sum = scope.timeout_option(long, async |s| length(&s, word).await).await?.unwrap();
        let texts = stream::iter(words).map(|word| word.as_str());
        scope.for_each_stream(texts, 2, async |s, word| length(&s, word).await.map(drop)).await?;
        let total = &mut sum;
        let nursery = scope.nursery("nursery", async |nursery| {
            Ok(nursery.spawn("child", async move |s| {
                *total += length(&s, word).await?;
                Ok(())
            })?)
        });
        nursery.await?;
        let lent = async |s, text: &mut String| length(&s, text).await;
        sum += scope.bracket_mut(async { Ok("bb".to_owned()) }, lent, async |_, _| Ok(())).await?;
        sum += *scope.acquire_interruptible(length(&scope, word), async |_, _| Ok(())).await?;
        let run = async move |s| length(&s, &owned).await;
        sum += scope.supervise("worker", Schedule::immediate(), run.clone()).join().await?;
        let mut set = scopetree::FiberSet::new(&scope, "set");
        set.fork("member", run.clone());
        sum += set.join_next().await.unwrap()?;
        sum += scopetree::FiberMap::new(&scope, "map").fork(1, run.clone()).join().await?;
        sum += scope.fork_graceful("server", long, async move |s, _| run(s).await).join().await?;
        sum += scope
            .start("start", async |_, ready| {
                ready.send(2);
                Ok(())
            })
            .await?
            .0;
        sum += scope.blocking("thread", |_| Ok(2)).await?;
        let value = scopetree::Replaceable::new(&scope, "value", async |_| Ok(0)).await?;
        value.replace(async |s| length(&s, word).await).await?;
        scope.join_all().await?;
        Ok(sum + value.get()?)
    });
    assert_eq!(fiber.join().await.unwrap(), 22);
}
