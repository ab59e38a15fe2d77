//! An allocator that can tell how many heap bytes a piece of work leaves behind.

#![expect(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

static IS_COUNTING: AtomicBool = AtomicBool::new(false);
static GROWTH: AtomicIsize = AtomicIsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Counts only on request, so that timed work does not pay for it.
#[inline]
fn count(bytes: isize) {
    if IS_COUNTING.load(Relaxed) {
        GROWTH.fetch_add(bytes, Relaxed);
    }
}

// SAFETY: every call is passed on to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.realloc(block, layout, size) }
    }
}

/// Bytes allocated less bytes freed, on all threads, while `work` runs.
pub(crate) async fn growth_during(work: impl Future<Output = ()>) -> isize {
    GROWTH.store(0, Relaxed);
    IS_COUNTING.store(true, Relaxed);
    work.await;
    IS_COUNTING.store(false, Relaxed);
    GROWTH.load(Relaxed)
}
