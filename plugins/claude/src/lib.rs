//! The Claude Code CLI as a scopetree backend.
