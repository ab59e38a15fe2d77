//! The work itself, which is the same for both contenders.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

pub(crate) const CONNECTIONS: usize = 32;
pub(crate) const REQUESTS: usize = CONNECTIONS * 500;
pub(crate) const FORKS_PER_REQUEST: usize = 3;
/// How many items, races, timeouts or fibers the other rows have.
pub(crate) const ITEMS: usize = 100_000;
pub(crate) const AT_A_TIME: usize = 64;
pub(crate) const BATCH: usize = 100;
/// Never runs out.
pub(crate) const LIMIT: Duration = Duration::from_secs(600);

static PARKED: AtomicUsize = AtomicUsize::new(0);
static RELEASED: AtomicUsize = AtomicUsize::new(0);

struct Parked;

impl Drop for Parked {
    fn drop(&mut self) {
        PARKED.fetch_sub(1, Relaxed);
    }
}

/// Never ends, and is counted from its first poll until it is dropped.
pub(crate) async fn park() -> anyhow::Result<()> {
    PARKED.fetch_add(1, Relaxed);
    let _parked = Parked;
    std::future::pending().await
}

pub(crate) async fn until_parked(count: usize) {
    while PARKED.load(Relaxed) < count {
        tokio::task::yield_now().await;
    }
}

pub(crate) fn assert_none_parked() {
    assert_eq!(PARKED.load(Relaxed), 0, "a fiber outlived the close");
}

pub(crate) async fn acquire() -> anyhow::Result<usize> {
    Ok(1)
}

pub(crate) async fn release(resource: usize) -> anyhow::Result<()> {
    RELEASED.fetch_add(resource, Relaxed);
    Ok(())
}

pub(crate) fn assert_all_served(replies: usize) {
    assert_eq!((replies, RELEASED.swap(0, Relaxed)), (REQUESTS * FORKS_PER_REQUEST, REQUESTS));
}

pub(crate) fn assert_all_summed(sum: usize) {
    assert_eq!(sum, (0..ITEMS).sum::<usize>());
}

pub(crate) async fn at_once(value: usize) -> anyhow::Result<usize> {
    Ok(std::hint::black_box(value))
}

/// The shortest wait there is: it wakes itself and goes to the back of the queue.
pub(crate) async fn after_a_wait(value: usize) -> anyhow::Result<usize> {
    let mut has_waited = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(Ok(value));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

pub(crate) async fn never() -> anyhow::Result<usize> {
    std::future::pending().await
}

/// `work` must own all that it uses, so that the time includes freeing it.
pub(crate) async fn nanos(work: impl Future<Output = ()>) -> f64 {
    let started = Instant::now();
    work.await;
    // glibc puts off merging small freed blocks until a large one is asked for.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(1 << 16)));
    started.elapsed().as_nanos() as f64
}
