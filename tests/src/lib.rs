//! Tests that cross crates or drive the binary.
