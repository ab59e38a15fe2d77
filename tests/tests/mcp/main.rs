//! `scopetree mcp`, and MCP servers as plugins, through the binary and with real processes.
#![cfg(target_os = "linux")]

mod brief;
mod calls;
mod embedded;
mod endings;
mod hooks;
mod http;
mod mock;
mod notices;
mod plugins;
mod protocol;
mod resources;
mod restarts;
mod servers;
mod support;
