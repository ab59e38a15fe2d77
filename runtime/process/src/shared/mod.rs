//! Code that is compiled into both the library and the supervisor, so on Unix it uses only `std`.

// Some of it has a caller only on Linux.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

#[cfg(unix)]
pub(crate) mod abi;
pub(crate) mod capture;
#[cfg_attr(unix, path = "files/unix.rs")]
#[cfg_attr(windows, path = "files/windows.rs")]
pub(crate) mod files;
#[cfg(unix)]
pub(crate) mod launch;
pub(crate) mod layout;
#[cfg(target_os = "linux")]
pub(crate) mod oom;
pub(crate) mod record;
pub(crate) mod report;
#[cfg(unix)]
pub(crate) mod spec;
pub(crate) mod stopping;
#[cfg(unix)]
pub(crate) mod table;
