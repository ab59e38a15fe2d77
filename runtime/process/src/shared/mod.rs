//! Code that is compiled into both the library and the supervisor, so it uses only `std`.

// Most of it has no caller where there is no supervisor.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

#[cfg(unix)]
pub(crate) mod capture;
#[cfg(unix)]
pub(crate) mod disk;
#[cfg(unix)]
pub(crate) mod launch;
pub(crate) mod layout;
#[cfg(target_os = "linux")]
pub(crate) mod oom;
#[cfg(target_os = "linux")]
pub(crate) mod procfs;
#[cfg(unix)]
pub(crate) mod record;
pub(crate) mod report;
#[cfg(unix)]
pub(crate) mod spec;
pub(crate) mod stopping;
