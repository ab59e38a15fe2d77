//! A SQLite store for scopetree.
