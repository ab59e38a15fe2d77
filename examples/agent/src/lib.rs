//! The reference agent built on scopetree.
