//! Real processes, under every containment that the system has.

#[cfg(target_os = "linux")]
#[macro_use]
mod support;

#[cfg(target_os = "linux")]
mod disk;
#[cfg(target_os = "linux")]
mod hosts;
#[cfg(target_os = "linux")]
mod input;
#[cfg(target_os = "linux")]
mod output;
#[cfg(target_os = "linux")]
mod recovery;
#[cfg(target_os = "linux")]
mod refusals;
#[cfg(target_os = "linux")]
mod resources;
#[cfg(target_os = "linux")]
mod restrictions;
#[cfg(target_os = "linux")]
mod stopping;
#[cfg(windows)]
mod windows;
