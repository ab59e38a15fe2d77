use std::future::poll_fn;
use std::panic::Location;
use std::pin::{Pin, pin};
use std::task::{Poll, ready};

use futures::Stream;
use futures::future::Either;
use tokio::task::coop;

use super::DecidedBy;
use super::branches::Branches;
use super::pair::Pair;
use crate::{Cause, Scope};

impl Scope {
    /// Like [`all`](Self::all), for two bodies of different types.
    #[track_caller]
    pub fn both<A, AFut, T, B, BFut, U>(
        &self,
        left: A,
        right: B,
    ) -> impl Future<Output = Result<(T, U), Cause>> + use<A, AFut, T, B, BFut, U>
    where
        A: FnOnce(Scope) -> AFut,
        AFut: Future<Output = anyhow::Result<T>>,
        B: FnOnce(Scope) -> BFut,
        BFut: Future<Output = anyhow::Result<U>>,
    {
        self.group("both", Location::caller(), |group| async move {
            let left = group.branch("left", DecidedBy::Failure, left);
            let right = group.branch("right", DecidedBy::Failure, right);
            let mut pair = pin!(Pair::new(DecidedBy::Failure, left, right));
            let mut values = (None, None);
            let outcome = loop {
                match pair.as_mut().next().await {
                    Some(Either::Left(Ok(value))) => values.0 = Some(value),
                    Some(Either::Right(Ok(value))) => values.1 = Some(value),
                    Some(Either::Left(Err(cause)) | Either::Right(Err(cause))) => break Err(cause),
                    None => break Ok(()),
                }
            };
            let (left, right) = group.keep_if(outcome, values)?;
            left.zip(right).ok_or_else(|| group.node.interruption().into())
        })
    }

    /// Runs the bodies concurrently, each in a scope of its own, and gives their values in order.
    ///
    /// The first failure interrupts the others, and their cleanup has ended on return. The bodies share
    /// the calling task and may borrow; to use several threads, [`fork`](Self::fork) inside them.
    /// Dropping it is as safe as dropping a [`Scoped`](crate::Scoped).
    #[track_caller]
    pub fn all<I, F, Fut, T>(
        &self,
        bodies: I,
    ) -> impl Future<Output = Result<Vec<T>, Cause>> + use<I, F, Fut, T>
    where
        I: IntoIterator<Item = F>,
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        self.all_at(Location::caller(), bodies.into_iter().collect())
    }

    pub(crate) fn all_at<F, Fut, T>(
        &self,
        location: &'static Location<'static>,
        bodies: Vec<F>,
    ) -> impl Future<Output = Result<Vec<T>, Cause>> + use<F, Fut, T>
    where
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        self.group("all", location, |group| {
            in_order(group, bodies, usize::MAX, |scope, body: F| body(scope))
        })
    }

    /// Like [`all`](Self::all), but a failure stops nothing: each body's result is given, in order.
    #[track_caller]
    pub fn all_settled<I, F, Fut, T>(
        &self,
        bodies: I,
    ) -> impl Future<Output = Result<Vec<Result<T, Cause>>, Cause>> + use<I, F, Fut, T>
    where
        I: IntoIterator<Item = F>,
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        let bodies: Vec<F> = bodies.into_iter().collect();
        self.group("all", Location::caller(), |group| async move {
            let mut running = Branches::new(DecidedBy::Nothing);
            for body in bodies {
                running.push(group.branch("item", DecidedBy::Nothing, body));
            }
            let mut settled = Settled { group, results: Vec::new() };
            while let Some(result) = running.next().await {
                settled.results.push(result);
            }
            let mut results = std::mem::take(&mut settled.results);
            results.sort_unstable_by_key(|(number, _)| *number);
            Ok(results.into_iter().map(|(_, result)| result).collect())
        })
    }

    /// Runs `body` for each item, at most `limit` at a time, and gives the values in the items' order.
    ///
    /// Otherwise it is like [`all`](Self::all); after a failure no further item is started. A limit
    /// of zero is an error, and `usize::MAX` is no limit. It collects the items first; for a long or
    /// endless source, use [`for_each_stream`](Self::for_each_stream).
    ///
    /// `body` is called many times, so it cannot be an `async move` closure that owns something. Let
    /// it borrow, or clone in a plain closure that returns an `async move` block.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let app = scopetree::Scope::root("app");
    /// let lengths = app.for_each(["a", "bb", "ccc"], 2, async |_scope, word| Ok(word.len()));
    /// assert_eq!(lengths.await?, [1, 2, 3]);
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn for_each<I, Item, F, Fut, T>(
        &self,
        items: I,
        limit: usize,
        body: F,
    ) -> impl Future<Output = Result<Vec<T>, Cause>> + use<I, Item, F, Fut, T>
    where
        I: IntoIterator<Item = Item>,
        F: Fn(Scope, Item) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        // Collected now: an iterator with a closure in it, held across an await, often stops the
        // compiler from proving that the future is `Send`.
        let items: Vec<Item> = items.into_iter().collect();
        self.group("for_each", Location::caller(), move |group| in_order(group, items, limit, body))
    }

    /// Runs `body` for each item of a stream, at most `limit` at a time, in constant memory.
    ///
    /// An item is taken only when there is room for it. Otherwise it is like
    /// [`for_each`](Self::for_each), with no values to collect.
    ///
    /// ```
    /// use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let (app, sum) = (scopetree::Scope::root("app"), AtomicU64::new(0));
    /// let rows = futures::stream::iter(1..=100);
    /// app.for_each_stream(rows, 8, async |_scope, row| Ok(_ = sum.fetch_add(row, Relaxed))).await?;
    /// assert_eq!(sum.into_inner(), 5050);
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn for_each_stream<S, Item, F, Fut>(
        &self,
        items: S,
        limit: usize,
        body: F,
    ) -> impl Future<Output = Result<(), Cause>> + use<S, Item, F, Fut>
    where
        S: Stream<Item = Item>,
        F: Fn(Scope, Item) -> Fut,
        Fut: Future<Output = anyhow::Result<()>>,
    {
        self.group("for_each", Location::caller(), move |group| async move {
            Ok(run_each(&group, pin!(items), limit, &body, |_, ()| ()).await?)
        })
    }
}

/// The results of `all_settled` so far.
struct Settled<T> {
    group: Scope,
    results: Vec<(usize, Result<T, Cause>)>,
}

impl<T> Drop for Settled<T> {
    /// If the combinator is interrupted, the panics and failed finalizers must not vanish.
    fn drop(&mut self) {
        let failures = self.results.iter().filter_map(|(_, result)| result.as_ref().err());
        failures.filter_map(Cause::intolerable).for_each(|cause| self.group.node.record(&cause));
    }
}

async fn in_order<Item, F, Fut, T>(
    group: Scope,
    items: Vec<Item>,
    limit: usize,
    body: F,
) -> anyhow::Result<Vec<T>>
where
    F: Fn(Scope, Item) -> Fut,
    Fut: Future<Output = anyhow::Result<T>>,
{
    let mut values: Vec<_> = std::iter::repeat_with(|| None).take(items.len()).collect();
    let mut items = futures::stream::iter(items);
    let keep = |number: usize, value| values[number] = Some(value);
    let outcome = run_each(&group, Pin::new(&mut items), limit, &body, keep).await;
    let (values, _) = group.keep_if(outcome, (values, items))?;
    Ok(values.into_iter().map(|value| value.expect("every item has succeeded")).collect())
}

/// Runs the items, and gives each value to `keep` with the number of its item.
async fn run_each<S, Item, F, Fut, T>(
    group: &Scope,
    mut items: Pin<&mut S>,
    limit: usize,
    body: &F,
    mut keep: impl FnMut(usize, T),
) -> Result<(), Cause>
where
    S: Stream<Item = Item>,
    F: Fn(Scope, Item) -> Fut,
    Fut: Future<Output = anyhow::Result<T>>,
{
    if limit == 0 {
        let error = anyhow::anyhow!("the concurrency limit of for_each must be at least 1");
        return Err(group.node.failure(error, group.node.location));
    }
    let mut running = Branches::new(DecidedBy::Failure);
    let (mut has_more, mut is_source_resting) = (true, false);
    let outcome = poll_fn(|cx| {
        // Rule 5: a source that spent the last budget leaves this one to the branches.
        let may_take = !std::mem::take(&mut is_source_resting);
        if !may_take {
            cx.waker().wake_by_ref();
        }
        loop {
            let had_budget = coop::has_budget_remaining();
            while may_take && has_more && running.len() < limit && !running.is_decided() {
                // Items that never wait must not keep the thread.
                let Poll::Ready(unit) = coop::poll_proceed(cx) else { break };
                let Poll::Ready(item) = items.as_mut().poll_next(cx) else { break };
                unit.made_progress();
                has_more = item.is_some();
                if let Some(item) = item {
                    running.push(group.branch("item", DecidedBy::Failure, move |s| body(s, item)));
                }
            }
            is_source_resting |= had_budget && !coop::has_budget_remaining();
            match ready!(running.poll_next(cx)) {
                Some((number, result)) => keep(number, result?),
                None if has_more => return Poll::Pending,
                None => return Poll::Ready(Ok(())),
            }
        }
    });
    let outcome = outcome.await;
    group.node.dispose(running);
    outcome
}
