use std::time::Duration;

use super::Env;
use crate::base::Error;
use crate::store::Write;

impl Env {
    /// For new work, which can still be refused: gives up at the store deadline.
    pub(crate) async fn commit_or_refuse(&self, writes: &[Write]) -> Result<(), Error> {
        self.retry_briefly(|| self.store.commit(writes)).await
    }

    /// For results, which must not be lost: gives up only when the host's services close.
    pub(crate) async fn commit_until_stored(&self, writes: &[Write]) -> Result<(), Error> {
        retry(|| self.store.commit(writes), || self.services.is_closing()).await
    }

    pub(crate) async fn retry_briefly<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        let began = tokio::time::Instant::now();
        retry(attempt, || began.elapsed() >= self.deadlines.store || self.services.is_closing())
            .await
    }
}

async fn retry<T, F>(attempt: impl Fn() -> F, give_up: impl Fn() -> bool) -> Result<T, Error>
where
    F: Future<Output = anyhow::Result<T>>,
{
    const FIRST_PAUSE: Duration = Duration::from_millis(10);
    let mut pause = FIRST_PAUSE;
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) if give_up() => return Err(Error::store(error)),
            Err(error) if pause == FIRST_PAUSE => {
                tracing::warn!("the store failed; retrying: {error:#}")
            }
            Err(_) => {}
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}
