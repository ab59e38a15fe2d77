//! The control socket, through which `tree` and `jobs` reach a running host.
//!
//! Each host listens on `STATE/control/HOST.sock`, or on Windows on a named pipe. A connection
//! carries one request and one reply, each a line of JSON.

mod client;
#[cfg(windows)]
mod pipe_security;
mod protocol;
mod server;
#[cfg_attr(windows, path = "pipe.rs")]
mod socket;

pub(crate) use self::client::{Client, Sighting};
pub(crate) use self::protocol::Stopped;
pub(crate) use self::server::serve;

fn directory(state: &std::path::Path) -> std::path::PathBuf {
    state.join("control")
}
