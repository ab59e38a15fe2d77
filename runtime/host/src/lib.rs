//! Plugins, background jobs, sessions and the held query, on scopetree.
