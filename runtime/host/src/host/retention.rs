//! Dropping the history, and the files, that the retention no longer keeps.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::abandoned_logs;
use crate::base::{Error, within};
use crate::env::{Env, JobFiles};
use crate::store::Retention;

/// A large store takes long to prune, so only the caller's wait ends at the store deadline.
const PATIENCE: Duration = Duration::from_secs(300);

pub(super) async fn prune(env: &Arc<Env>, retention: &Retention) -> Result<(), Error> {
    let (host, retention, began) = (env.clone(), retention.clone(), Instant::now());
    // Once the records are gone, nothing would find the files again.
    let pruned = env.observers.uninterruptible(async move {
        let host_has_closed = async {
            host.services.closing().await;
            tokio::time::sleep(host.store_wait()).await;
        };
        Ok(tokio::select! {
            biased;
            pruned = host.call_store(PATIENCE, drop_expired(&host, &retention)) => pruned,
            () = host_has_closed => Err(host.store_overdue(began)),
        })
    });
    within(env.store_wait(), pruned).await.ok_or_else(|| env.store_overdue(began))??
}

async fn drop_expired(env: &Arc<Env>, retention: &Retention) -> anyhow::Result<()> {
    let abandoned = abandoned_logs::measure(env).await;
    let mut removals = Vec::new();
    for job in env.store.prune(retention, env.clock.now_ms()).await? {
        let awaits_recovery = abandoned.as_ref().is_ok_and(|jobs| jobs.contains(&job))
            && env.store.job(&job).await.is_ok_and(|record| record.is_some());
        let remove = if awaits_recovery { JobFiles::empty_logs } else { JobFiles::remove };
        removals.push((remove, job));
    }
    if !removals.is_empty() {
        let host = env.clone();
        let remove_all = move || removals.iter().for_each(|(remove, job)| remove(&host.files, job));
        env.blocking.run(remove_all).await;
    }
    abandoned.and(env.prune_images().await)
}
