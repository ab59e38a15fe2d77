//! MCP for scopetree: serve a session's tools, or use a server's.
