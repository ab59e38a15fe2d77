use std::sync::Arc;

use futures::TryStreamExt;
use scopetree::{CancellationToken, Layer, Schedule, Scope, scoped};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_token_fires_when_its_own_scope_starts_closing() {
    let (t, root) = setup();
    let older = root.child("older");
    t.slow(&root, "f", 10);
    let (root_token, older_token) = (root.token(), older.token());
    root.token().cancel();
    assert!(!root_token.is_cancelled() && !root.is_closing());

    root.request_close();
    assert!(root_token.is_cancelled() && root.token().is_cancelled());
    older_token.cancelled().await;
    older.closing().await;
    t.log("older");
    t.expect("f.start → f.end@10 → older@10");
}

#[tokio::test(start_paused = true)]
async fn a_token_can_close_a_scope() {
    let (t, root) = setup();
    let token = CancellationToken::new();
    root.close_on(token.clone());
    t.watch(&root, "f");
    sleep(5).await;
    token.cancel();
    root.closed().await;
    t.result("close", root.close().await);
    t.expect("f<Ok>@5 → close=Ok()@5");
}

/// Mostly a test of the compiler: borrowed data and closures often stop a future from being `Send`.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_future_works_inside_tokio_spawn() {
    async fn length(_scope: &Scope, word: &str) -> anyhow::Result<usize> {
        tokio::task::yield_now().await;
        Ok(word.len())
    }

    let task = tokio::spawn(async {
        let words = &vec!["a".to_owned(), "bb".to_owned()];
        let (word, long) = (words[1].as_str(), ms(600_000));
        let block = scoped("block", async |scope| {
            let mut sum = scope.timeout(long, async |s| length(&s, word).await).await?;
            sum += scope.retry(Schedule::immediate(), async |s| length(&s, word).await).await?;
            sum += scope
                .repeat(Schedule::immediate().times(1), async |s| length(&s, word).await)
                .await?;
            sum += scope.race(async |s| length(&s, word).await, async |_| Ok(word.len())).await?;
            let texts = words.iter().map(|word| word.as_str());
            sum += scope.for_each(texts, 2, async |s, word| length(&s, word).await).await?[1];
            sum += scope.for_each(words, 2, |s, w| async move { length(&s, w).await }).await?[1];
            sum += scope.all(words.iter().map(|w| async move |s| length(&s, w).await)).await?[1];
            sum += *scope.acquire(async { Ok(2) }, async |_, _| Ok(())).await?;
            let used = async |s, _| length(&s, word).await;
            sum += scope.bracket(async { Ok(()) }, used, async |_, _| Ok(())).await?;
            sum += *Layer::value(Arc::new(2usize)).build(&scope).await?.require::<usize>()?;
            let stream = scope.stream("two", 1, async |_, out| Ok(out.emit(2).await?));
            sum += stream.try_collect::<Vec<_>>().await?[0];
            sum += scope
                .race_all(words[1..].iter().map(|w| async move |s| length(&s, w).await))
                .await?;
            let settled =
                scope.all_settled(words.iter().map(|w| async move |s| length(&s, w).await));
            sum += settled.await?.remove(1)?;
            sum += scope.both(async |s| length(&s, word).await, async |_| Ok(())).await?.0;
            scope.child("child").close_within(long).await?;
            Ok(sum)
        });
        block.await
    });
    assert_eq!(task.await.unwrap().unwrap(), 28);
}

/// Signals this process only, and only once the handler is in place.
#[cfg(all(unix, feature = "signal"))]
#[tokio::test]
async fn a_signal_closes_the_scope_and_is_named() {
    use rustix::process::{Signal, getpid, kill_process};

    let root = Scope::root("root");
    let watcher = root.close_on_signal().unwrap();
    kill_process(getpid(), Signal::TERM).unwrap();
    root.closed().await;
    assert_eq!(watcher.join().await.unwrap().exit_code(), 143);
}
