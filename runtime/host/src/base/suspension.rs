use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Whether a host closes in order that another may go on with its work. Clones share the answer.
#[derive(Debug, Clone, Default)]
pub(crate) struct Suspension(Arc<AtomicBool>);

impl Suspension {
    pub(crate) fn begin(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}
