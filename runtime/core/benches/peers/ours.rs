//! The work, done with scopetree.

use scopetree::Scope;

use crate::heap;
use crate::work::{self, AT_A_TIME, BATCH, CONNECTIONS, ITEMS, LIMIT, REQUESTS, nanos};

/// Times `body` as a fiber, whose tree is opened and closed on the clock.
async fn timed<F, Fut>(body: F) -> f64
where
    F: FnOnce(Scope) -> Fut + Send + 'static,
    Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    nanos(async {
        let root = Scope::root("bench");
        root.fork("main", body).join().await.unwrap();
        root.close().await.unwrap();
    })
    .await
}

async fn serve(request: Scope) -> anyhow::Result<usize> {
    let resource =
        *request.acquire(work::acquire(), |resource, _| work::release(*resource)).await?;
    let replies = request.timeout(LIMIT, async |scope| {
        let forks = [(); work::FORKS_PER_REQUEST]
            .map(|()| scope.fork("part", move |_| work::after_a_wait(resource)));
        let mut replies = 0;
        for fork in forks {
            replies += fork.join().await?;
        }
        Ok(replies)
    });
    Ok(replies.await?)
}

pub(crate) async fn request() -> f64 {
    let connection = async |scope: Scope| {
        let mut replies = 0;
        for _ in 0..REQUESTS / CONNECTIONS {
            replies += scope.scoped("request", serve).await?;
        }
        Ok(replies)
    };
    timed(async move |scope| {
        let mut replies = 0;
        for connection in [(); CONNECTIONS].map(|()| scope.fork("connection", connection)) {
            replies += connection.join().await?;
        }
        work::assert_all_served(replies);
        Ok(())
    })
    .await
}

pub(crate) async fn for_each() -> f64 {
    timed(async |scope| {
        let values =
            scope.for_each(0..ITEMS, AT_A_TIME, |_, item| work::after_a_wait(item)).await?;
        work::assert_all_summed(values.into_iter().sum());
        Ok(())
    })
    .await
}

pub(crate) async fn race() -> f64 {
    timed(async |scope| {
        let mut sum = 0;
        for item in 0..ITEMS {
            sum += scope.race(move |_| work::after_a_wait(item), |_| work::never()).await?;
        }
        work::assert_all_summed(sum);
        Ok(())
    })
    .await
}

pub(crate) async fn timeout() -> f64 {
    timed(async |scope| {
        let mut sum = 0;
        for item in 0..ITEMS {
            sum += scope.timeout(LIMIT, move |_| work::at_once(item)).await?;
        }
        work::assert_all_summed(sum);
        Ok(())
    })
    .await
}

async fn in_batches<Fut>(body: impl Fn(Scope, usize) -> Fut + Copy + Send + Sync + 'static) -> f64
where
    Fut: Future<Output = anyhow::Result<usize>> + Send + 'static,
{
    timed(async move |scope| {
        let mut sum = 0;
        for first in (0..ITEMS).step_by(BATCH) {
            let fork = |item| scope.fork("item", move |scope| body(scope, item));
            for fiber in (first..first + BATCH).map(fork).collect::<Vec<_>>() {
                sum += fiber.join().await?;
            }
        }
        work::assert_all_summed(sum);
        Ok(())
    })
    .await
}

pub(crate) async fn fork_join() -> f64 {
    in_batches(|_, item| work::at_once(item)).await
}

pub(crate) async fn token() -> f64 {
    in_batches(|scope, item| async move {
        anyhow::ensure!(!scope.token().is_cancelled());
        work::at_once(item).await
    })
    .await
}

async fn park_all(scope: &Scope) {
    for _ in 0..ITEMS {
        scope.fork("parked", |_| work::park());
    }
    work::until_parked(ITEMS).await;
}

pub(crate) async fn cancel() -> f64 {
    let root = Scope::root("bench");
    park_all(&root).await;
    nanos(async move {
        root.close().await.unwrap();
        work::assert_none_parked();
    })
    .await
}

pub(crate) async fn memory() -> f64 {
    let root = Scope::root("bench");
    let bytes = heap::growth_during(park_all(&root)).await;
    root.close().await.unwrap();
    bytes as f64
}
