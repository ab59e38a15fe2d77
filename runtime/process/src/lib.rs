//! A process tree as a scoped resource, with bounded output.
