use std::panic::Location;
use std::pin::pin;

use super::DecidedBy;
use super::branches::Branches;
use super::pair::Pair;
use crate::{Cause, Scope};

/// The errors of the branches that have lost so far.
#[derive(Default)]
struct Losses(Option<Cause>);

impl Losses {
    /// Takes one branch's result. Gives the race's own if that settles it.
    fn judge<T>(&mut self, result: Result<T, Cause>) -> Option<anyhow::Result<T>> {
        let cause = match result {
            Ok(value) => return Some(Ok(value)),
            Err(cause) => cause,
        };
        tracing::debug!(target: "scopetree", "a branch of a race failed: {cause}");
        let all = self.0.take().map_or_else(|| cause.clone(), |earlier| earlier.and(&cause));
        self.0 = Some(all);
        (!cause.is_tolerable()).then(|| Err(self.defeat()))
    }

    fn defeat(&mut self) -> anyhow::Error {
        self.0
            .take()
            .map_or_else(|| anyhow::anyhow!("a race needs at least one branch"), Into::into)
    }
}

impl Scope {
    /// Runs two bodies concurrently, each in a scope of its own, and gives the first success.
    ///
    /// The loser is interrupted as soon as the winner's body ends, and the cleanup of both has ended
    /// on return. An error in one branch leaves the race to the other, and if both fail the cause
    /// holds both. A panic or a failed finalizer in either fails the race. Dropping it is as safe as
    /// dropping a [`Scoped`](crate::Scoped).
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
        self.race_pair(DecidedBy::Success, left, right)
    }

    /// Like [`race`](Self::race), but the first body to end decides, even if it fails.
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
        self.race_pair(DecidedBy::Either, left, right)
    }

    #[track_caller]
    fn race_pair<A, AFut, B, BFut, T>(
        &self,
        decided_by: DecidedBy,
        left: A,
        right: B,
    ) -> impl Future<Output = Result<T, Cause>> + use<A, AFut, B, BFut, T>
    where
        A: FnOnce(Scope) -> AFut,
        AFut: Future<Output = anyhow::Result<T>>,
        B: FnOnce(Scope) -> BFut,
        BFut: Future<Output = anyhow::Result<T>>,
    {
        self.group("race", Location::caller(), move |group| async move {
            let left = group.branch("left", decided_by, left);
            let mut pair =
                pin!(Pair::new(decided_by, left, group.branch("right", decided_by, right)));
            let mut losses = Losses::default();
            while let Some(side) = pair.as_mut().next().await {
                if let Some(result) = losses.judge(side.into_inner()) {
                    return result;
                }
                if decided_by == DecidedBy::Either {
                    break;
                }
            }
            Err(losses.defeat())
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
        self.group("race", Location::caller(), |group| async move {
            let mut running = Branches::new(DecidedBy::Success);
            for body in bodies {
                running.push(group.branch("branch", DecidedBy::Success, body));
            }
            let mut losses = Losses::default();
            while let Some((_, result)) = running.next().await {
                if let Some(result) = losses.judge(result) {
                    return result;
                }
            }
            Err(losses.defeat())
        })
    }
}
