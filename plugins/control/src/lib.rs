//! The control socket, through which `scopetree tree` and `scopetree jobs` reach a running host.
//!
//! A program that embeds a host calls [`serve`], and then shows in `scopetree tree --state DIR`.
//! [`Client`] is the other side.
//!
//! ```
//! use scopetree_host::Host;
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> anyhow::Result<()> {
//! # let dir = tempfile::tempdir()?;
//! # let state = dir.path();
//! let host = Host::builder().state_dir(state).build().await?;
//! scopetree_control::serve(host.scope(), host.clone(), state)?;
//!
//! let client = scopetree_control::Client::new(state)?;
//! let seen = client.hosts(std::time::Duration::from_secs(30)).await?;
//! assert_eq!(seen[0].snapshot.as_ref().unwrap().host, *host.id());
//! host.close().await?;
//! assert!(client.hosts(std::time::Duration::from_secs(30)).await?.is_empty());
//! # Ok(()) }
//! ```
//!
//! # The protocol
//!
//! Each host listens on `STATE/control/HOST.sock`. The directory has mode 0700, and both ends check
//! that the other process belongs to the same user. On Unix systems other than Linux, the path must
//! fit in 103 bytes. On Windows it is the named pipe `scopetree-HOST`, which only the same user can
//! open, and the file `STATE/control/HOST.pipe` lists it. The next client or host deletes a dead
//! host's socket.
//!
//! A connection carries one line of JSON each way. The reply is `{"version":1,"ok":...}` or
//! `{"version":1,"error":"..."}`.
//!
//! | Request | `ok` |
//! |---|---|
//! | `{"version":1,"request":"snapshot"}` | A [`HostSnapshot`](scopetree_host::HostSnapshot) |
//! | `{"version":1,"request":"stop","job":"ID","grace_ms":3000}` | [`Stopped`] |
//!
//! A request may take 4 KiB and 10 seconds. Of more than 32 open connections, the oldest is closed.

mod client;
#[cfg(windows)]
mod pipe_security;
mod protocol;
mod server;
#[cfg_attr(windows, path = "pipe.rs")]
mod socket;

pub use self::client::{Client, RunningHost};
pub use self::protocol::Stopped;
pub use self::server::serve;

fn directory(state: &std::path::Path) -> std::path::PathBuf {
    state.join("control")
}
