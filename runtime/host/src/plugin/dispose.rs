//! Dropping a plugin's values. The last handle often goes on the fiber that rebuilds, and a panic
//! there would leave the location without plugins for good.

use std::panic::{AssertUnwindSafe, catch_unwind};

pub(super) fn dispose<T>(value: T) {
    if catch_unwind(AssertUnwindSafe(|| drop(value))).is_err() {
        tracing::error!("a plugin, or something that it registered, panicked when it was dropped");
    }
}
