//! Combinators that run several bodies on the calling task.
//!
//! Each runs its branches inside one parallel scope. To stop the losers it simply returns: that
//! drops them, and the scope's close waits for their cleanup and keeps their failures.

use std::panic::Location;
use std::pin::pin;

use futures::future::{self, Either};
use futures::stream::{FuturesUnordered, StreamExt};

use crate::tree::{Kind, Origin};
use crate::{Cause, Scope, ScopeOptions, Scoped};

/// The scope around the branches of one combinator.
struct Group {
    scope: Scope,
    /// Failures that a later success would make irrelevant.
    setbacks: Vec<Cause>,
}

impl Group {
    #[expect(
        clippy::redundant_closure,
        reason = "around a bare async closure that borrows, the compiler cannot prove `Send`"
    )]
    fn branch<F, Fut, T>(
        &self,
        name: &'static str,
        body: F,
    ) -> Scoped<impl FnOnce(Scope) -> Fut + use<F, Fut, T>, Fut, T>
    where
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        let origin = Origin::at(name, Kind::Inline, self.scope.node.location);
        self.scope.scoped_from(origin, |scope| body(scope))
    }

    /// Takes one result of a race. Returns the race's own result if that settles it.
    fn judge<T>(&mut self, result: Result<T, Cause>) -> Option<anyhow::Result<T>> {
        match result {
            Ok(value) => {
                for cause in self.setbacks.drain(..) {
                    tracing::debug!(target: "scopetree", "a race was won despite: {cause}");
                }
                Some(Ok(value))
            }
            Err(cause) => {
                let is_fatal = cause.is_panic();
                self.setbacks.push(cause);
                is_fatal.then(|| Err(self.defeat()))
            }
        }
    }

    fn defeat(&mut self) -> anyhow::Error {
        let all = self.setbacks.drain(..).reduce(|all, next| all.and(&next));
        all.map_or_else(|| anyhow::anyhow!("a race needs at least one branch"), Into::into)
    }
}

impl Drop for Group {
    /// If the combinator is interrupted, the failures that it was holding must not vanish.
    fn drop(&mut self) {
        self.setbacks.iter().for_each(|cause| self.scope.node.record(cause));
    }
}

impl Scope {
    fn group<F, Fut, T>(
        &self,
        name: &'static str,
        location: &'static Location<'static>,
        body: F,
    ) -> impl Future<Output = Result<T, Cause>> + use<F, Fut, T>
    where
        F: FnOnce(Group) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        let origin = Origin::at(name, Kind::Inline, location).with(ScopeOptions::new().parallel());
        self.scoped_from(origin, |scope| body(Group { scope, setbacks: Vec::new() }))
    }

    /// Runs two bodies concurrently, each in a scope of its own, and gives the first success.
    ///
    /// The loser is interrupted, and its cleanup has ended on return. An error in one branch leaves
    /// the race to the other, and if both fail the cause holds both. A panic, or a failure in the
    /// loser's cleanup, fails the race. Dropping it is as safe as dropping a [`Scoped`].
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let app = scopetree::Scope::root("app");
    /// let page = app.race(async |_| anyhow::bail!("cache miss"), async |_| Ok("from the origin"));
    /// assert_eq!(page.await?, "from the origin");
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn race<A, AFut, B, BFut, T>(
        &self,
        left: A,
        right: B,
    ) -> impl Future<Output = Result<T, Cause>> + use<A, AFut, B, BFut, T>
    where
        A: FnOnce(Scope) -> AFut,
        AFut: Future<Output = anyhow::Result<T>>,
        B: FnOnce(Scope) -> BFut,
        BFut: Future<Output = anyhow::Result<T>>,
    {
        self.group("race", Location::caller(), |mut group| async move {
            let (left, right) =
                (pin!(group.branch("left", left)), pin!(group.branch("right", right)));
            let (first, other) = match future::select(left, right).await {
                Either::Left((first, other)) => (first, Either::Right(other)),
                Either::Right((first, other)) => (first, Either::Left(other)),
            };
            if let Some(result) = group.judge(first) {
                return result;
            }
            let second = other.await;
            group.judge(second).unwrap_or_else(|| Err(group.defeat()))
        })
    }

    /// Like [`race`](Self::race), but the first branch to end decides, even if it fails.
    #[track_caller]
    pub fn race_first<A, AFut, B, BFut, T>(
        &self,
        left: A,
        right: B,
    ) -> impl Future<Output = Result<T, Cause>> + use<A, AFut, B, BFut, T>
    where
        A: FnOnce(Scope) -> AFut,
        AFut: Future<Output = anyhow::Result<T>>,
        B: FnOnce(Scope) -> BFut,
        BFut: Future<Output = anyhow::Result<T>>,
    {
        self.group("race", Location::caller(), |group| async move {
            let (left, right) =
                (pin!(group.branch("left", left)), pin!(group.branch("right", right)));
            let (Either::Left((first, _)) | Either::Right((first, _))) =
                future::select(left, right).await;
            Ok(first?)
        })
    }

    /// Like [`race`](Self::race), for any number of bodies of one type. With none, it fails.
    #[track_caller]
    pub fn race_all<I, F, Fut, T>(
        &self,
        bodies: I,
    ) -> impl Future<Output = Result<T, Cause>> + use<I, F, Fut, T>
    where
        I: IntoIterator<Item = F>,
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        let bodies: Vec<F> = bodies.into_iter().collect();
        self.group("race", Location::caller(), |mut group| async move {
            let mut running: FuturesUnordered<_> =
                bodies.into_iter().map(|body| group.branch("branch", body)).collect();
            while let Some(result) = running.next().await {
                if let Some(result) = group.judge(result) {
                    return result;
                }
            }
            Err(group.defeat())
        })
    }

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
            Ok(future::try_join(group.branch("left", left), group.branch("right", right)).await?)
        })
    }

    /// Runs the bodies concurrently, each in a scope of its own, and gives their values in order.
    ///
    /// The first failure interrupts the others, and their cleanup has ended on return. The bodies share
    /// the calling task and may borrow; to use several threads, [`fork`](Self::fork) inside them.
    /// Dropping it is as safe as dropping a [`Scoped`].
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
        self.group("all", location, |group| async move {
            in_order(&group, bodies, usize::MAX, &|scope, body: F| body(scope)).await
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
        self.group("all", Location::caller(), |mut group| async move {
            let mut running = FuturesUnordered::new();
            for (index, body) in bodies.into_iter().enumerate() {
                running.push(numbered(index, group.branch("item", body)));
            }
            let mut results = Vec::with_capacity(running.len());
            while let Some((index, result)) = running.next().await {
                group.setbacks.extend(result.as_ref().err().cloned());
                results.push((index, result));
            }
            group.setbacks.clear();
            Ok(sorted(results))
        })
    }

    /// Runs `body` for each item, at most `limit` at a time, and gives the values in the items' order.
    ///
    /// Otherwise it is like [`all`](Self::all); after a failure no further item is started. A limit
    /// of zero is an error, and `usize::MAX` is no limit.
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
        self.group("for_each", Location::caller(), move |group| async move {
            anyhow::ensure!(limit > 0, "the concurrency limit of for_each must be at least 1");
            in_order(&group, items, limit, body).await
        })
    }
}

async fn in_order<Item, F, Fut, T>(
    group: &Group,
    items: Vec<Item>,
    limit: usize,
    body: F,
) -> anyhow::Result<Vec<T>>
where
    F: Fn(Scope, Item) -> Fut,
    Fut: Future<Output = anyhow::Result<T>>,
{
    let mut values = Vec::with_capacity(items.len());
    let mut waiting = items.into_iter().enumerate();
    let mut running = FuturesUnordered::new();
    loop {
        while running.len() < limit
            && let Some((index, item)) = waiting.next()
        {
            let body = &body;
            running.push(numbered(index, group.branch("item", move |scope| body(scope, item))));
        }
        match running.next().await {
            Some((index, result)) => values.push((index, result?)),
            None => return Ok(sorted(values)),
        }
    }
}

fn numbered<Fut: Future>(index: usize, future: Fut) -> future::Join<future::Ready<usize>, Fut> {
    future::join(future::ready(index), future)
}

fn sorted<T>(mut numbered: Vec<(usize, T)>) -> Vec<T> {
    numbered.sort_unstable_by_key(|(index, _)| *index);
    numbered.into_iter().map(|(_, value)| value).collect()
}
