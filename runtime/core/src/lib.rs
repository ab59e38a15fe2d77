//! Structured concurrency for tokio: scopes, fibers and async finalizers.
