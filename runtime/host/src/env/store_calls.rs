//! Every call of the store goes through here, which retries it, bounds the wait for it (rule 2)
//! and contains its panic (rule 6).

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use scopetree::{Cause, Schedule, Scope};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{Env, Front, Lane};
use crate::base::{Error, SessionId, contain_async, describe, within};
use crate::store::{Claim, Write};

/// A call that has not returned after this many store deadlines is dropped and made again. Each
/// further one gets twice as long, up to eight times, so that a slow store still gets through.
const DEADLINES_FOR_A_CALL: u32 = 3;
/// What was written for a refused request is taken back for this many store deadlines.
const DEADLINES_FOR_AN_UNDO: u32 = 60;

/// Failures of the store that are at most a store deadline apart.
#[derive(Debug, Clone)]
pub(crate) struct Outage {
    began: Instant,
    last_seen: Instant,
    error: Error,
}

impl Env {
    /// Since when the store has been failing, if it still is.
    pub(crate) fn outage_began(&self) -> Option<Instant> {
        let outage = self.outage.lock();
        outage.as_ref().filter(|it| it.last_seen.elapsed() <= self.store_wait()).map(|it| it.began)
    }

    /// How long a caller waits for the store. Even with no time for retries, one call needs some.
    pub(crate) fn store_wait(&self) -> Duration {
        self.deadlines.store.max(Duration::from_millis(100))
    }

    /// Why a caller that has waited since `began` has no answer.
    pub(crate) fn store_overdue(&self, began: Instant) -> Error {
        let last = self.outage.lock().clone().filter(|outage| outage.last_seen >= began);
        let silence = || anyhow::anyhow!("it did not answer within {:?}", self.store_wait());
        last.map_or_else(|| Error::store(silence()), |outage| outage.error)
    }

    /// One call, which is not repeated.
    pub(crate) fn call_store<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = anyhow::Result<T>>,
    ) -> impl Future<Output = Result<T, Error>> {
        within(limit, contain_async("it", call)).map(move |answer| {
            let silence = || anyhow::bail!("it did not answer within {limit:?}");
            answer.unwrap_or_else(silence).map_err(|error| self.note_failure(error))
        })
    }

    fn note_failure(&self, error: anyhow::Error) -> Error {
        let (message, error) = (describe(&error), Error::store(error));
        let (ongoing, last_seen) = (self.outage_began(), Instant::now());
        let began = ongoing.unwrap_or(last_seen);
        *self.outage.lock() = Some(Outage { began, last_seen, error: error.clone() });
        if ongoing.is_none() {
            tracing::warn!("the store failed: {message}");
        }
        error
    }

    /// For a read: gives up at the store deadline.
    pub(crate) async fn retry_briefly<T, F>(&self, call: impl Fn() -> F + Sync) -> Result<T, Error>
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        let began = Instant::now();
        let answer = within(self.store_wait(), self.retry(self.deadlines.store, call)).await;
        answer.unwrap_or_else(|| Err(self.store_overdue(began)))
    }

    /// For results, which must not be lost: gives up only when the host's services close. So a
    /// caller who must not wait for ever [hands it off](Self::wait_or_hand_off).
    pub(crate) async fn commit_until_stored(&self, writes: &[Write]) -> Result<(), Error> {
        self.retry(Duration::MAX, || self.store.commit(writes)).await
    }

    /// For a write that is worth the store deadline, and no more.
    pub(crate) async fn try_to_commit(&self, writes: &[Write]) -> Result<(), Error> {
        self.retry(self.deadlines.store, || self.store.commit(writes)).await
    }

    /// Waits for `work` for at most `limit`. After that, or if this future is dropped, the work
    /// goes on under the host's services: a deadline ends the wait, not the write.
    pub(crate) fn wait_or_hand_off<T: Send + 'static>(
        &self,
        limit: Duration,
        work: impl Future<Output = T> + Send + 'static,
    ) -> impl Future<Output = Option<T>> {
        self.wait_or_hand_off_boxed(limit, work.boxed())
    }

    pub(crate) async fn wait_or_hand_off_boxed<T: Send + 'static>(
        &self,
        limit: Duration,
        work: BoxFuture<'static, T>,
    ) -> Option<T> {
        struct Unfinished<'a, T: Send + 'static>(&'a Scope, Option<BoxFuture<'static, T>>);
        impl<T: Send + 'static> Drop for Unfinished<'_, T> {
            fn drop(&mut self) {
                if let Some(rest) = self.1.take() {
                    self.0.fork("pending write", move |_| rest.map(|_| Ok(())));
                }
            }
        }
        let mut unfinished = Unfinished(&self.writers, None);
        let done = within(limit, unfinished.1.insert(work)).await?;
        unfinished.1 = None;
        Some(done)
    }

    /// Waits for a place at the front of `lane`, until the store deadline.
    pub(crate) async fn front_of(&self, lane: &Lane) -> Result<Front, Error> {
        let began = Instant::now();
        within(self.store_wait(), lane.shared_front())
            .await
            .ok_or_else(|| self.store_overdue(began))
    }

    /// For new work, which can still be refused: gives up at the store deadline.
    ///
    /// A refused commit may have been applied, or may yet be, so `undo` follows it.
    pub(crate) async fn commit_or_refuse(
        self: &Arc<Self>,
        front: Front,
        writes: Vec<Write>,
        undo: Vec<Write>,
    ) -> Result<(), Error> {
        let env = self.clone();
        self.write_or_refuse(front, async move { env.try_to_commit(&writes).await }, undo).await
    }

    /// Claims a session for this host, or is refused like [`commit_or_refuse`](Self::commit_or_refuse).
    pub(crate) async fn claim(self: &Arc<Self>, session: &SessionId) -> Result<Claim, Error> {
        let front = self.front_of(&self.lanes.of(session)).await?;
        let (env, id) = (self.clone(), session.clone());
        let claim =
            async move { env.retry(env.deadlines.store, || env.store.claim(&id, &env.id)).await };
        self.write_or_refuse(front, claim, vec![self.release(session)]).await
    }

    /// The write that gives up this host's claim.
    pub(crate) fn release(&self, session: &SessionId) -> Write {
        let now_ms = self.clock.now_ms();
        Write::ReleaseSession { session: session.clone(), host: self.id.clone(), now_ms }
    }

    async fn write_or_refuse<T: Send + 'static>(
        self: &Arc<Self>,
        front: Front,
        write: impl Future<Output = Result<T, Error>> + Send + 'static,
        undo: Vec<Write>,
    ) -> Result<T, Error> {
        let (env, began) = (self.clone(), Instant::now());
        let (reply, mut replied) = oneshot::channel();
        let work = async move {
            let result = write.await;
            let failed = result.is_err();
            if (reply.send(result).is_err() || failed) && !undo.is_empty() {
                let patience = env.store_wait().saturating_mul(DEADLINES_FOR_AN_UNDO);
                let _ = env.retry(patience, || env.store.commit(&undo)).await;
            }
            drop(front);
        };
        tokio::select! {
            biased;
            _ = self.wait_or_hand_off(self.store_wait(), work) => {}
            Ok(result) = &mut replied => return result,
        }
        replied.close();
        replied.try_recv().unwrap_or_else(|_| Err(self.store_overdue(began)))
    }

    /// Starts no new call after `patience`, or once the host's services close.
    async fn retry<T, F>(&self, patience: Duration, call: impl Fn() -> F + Sync) -> Result<T, Error>
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        // Nearly every call succeeds at once, and needs no scope.
        let (began, limit) = (Instant::now(), self.limit_of_a_call(0));
        match self.call_store(limit, async { call().await }).await {
            Err(first) if began.elapsed() < patience => {
                let left = patience.saturating_sub(began.elapsed());
                let doublings = u32::from(began.elapsed() >= limit);
                let again = Box::pin(self.call_again(left, doublings, &call)).await;
                again.map_err(|cause| cause.find().cloned().unwrap_or(first))
            }
            answer => answer,
        }
    }

    async fn call_again<T, F>(
        &self,
        patience: Duration,
        doublings: u32,
        call: &(impl Fn() -> F + Sync),
    ) -> Result<T, Cause>
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        let doublings = &AtomicU32::new(doublings);
        let attempt = move |_| async move {
            let (limit, began) =
                (self.limit_of_a_call(doublings.load(Ordering::Relaxed)), Instant::now());
            let answer = self.call_store(limit, async { call().await }).await;
            if answer.is_err() && began.elapsed() >= limit {
                doublings.fetch_add(1, Ordering::Relaxed);
            }
            Ok(answer?)
        };
        let services = self.services.clone();
        let backoff = Schedule::exponential(Duration::from_millis(10))
            .max_delay(Duration::from_secs(1))
            .within(patience)
            .while_error(move |_| !services.is_closing());
        self.writers.retry(backoff, attempt).await
    }

    fn limit_of_a_call(&self, doublings: u32) -> Duration {
        self.store_wait().saturating_mul(DEADLINES_FOR_A_CALL << doublings.min(3))
    }
}
