//! The work itself, which is the same for every contender.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Instant;

pub(crate) const FIBERS: usize = 100_000;
pub(crate) const CYCLES: usize = 100_000;
pub(crate) const YIELDS: usize = 1_000_000;
pub(crate) const TREE_DEPTH: u32 = 5;
pub(crate) const FAN_OUT: usize = 10;
pub(crate) const TREE_NODES: usize = (FAN_OUT.pow(TREE_DEPTH + 1) - 1) / (FAN_OUT - 1);

static PARKED: AtomicUsize = AtomicUsize::new(0);
static FINALIZED: AtomicUsize = AtomicUsize::new(0);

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

pub(crate) async fn finalize() -> anyhow::Result<()> {
    FINALIZED.fetch_add(1, Relaxed);
    Ok(())
}

pub(crate) fn assert_all_finalized() {
    assert_eq!(FINALIZED.swap(0, Relaxed), CYCLES);
}

pub(crate) fn assert_all_joined(sum: usize) {
    assert_eq!(sum, (0..FIBERS).sum());
}

pub(crate) async fn yield_often() -> anyhow::Result<usize> {
    let mut yields = 0;
    while yields < YIELDS {
        // Wakes itself. `tokio::task::yield_now` would add a visit to the runtime's drivers.
        let mut has_yielded = false;
        std::future::poll_fn(|cx| {
            if std::mem::replace(&mut has_yielded, true) {
                return Poll::Ready(());
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
        yields += 1;
    }
    Ok(yields)
}

pub(crate) async fn nanos(work: impl Future<Output = ()>) -> f64 {
    let started = Instant::now();
    work.await;
    started.elapsed().as_nanos() as f64
}
