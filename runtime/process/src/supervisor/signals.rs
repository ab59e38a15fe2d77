//! The supervisor's own signals. Only KILL can end it.

#![allow(unsafe_code, reason = "the supervisor is built without crates")]

use std::{
    ffi::{c_int, c_void},
    io::{self, PipeReader, Read},
    os::fd::IntoRawFd,
    ptr,
    sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst},
};

use super::sys::{Watch, check, set_nonblocking};
use crate::shared::{
    abi::{Opaque, SIG_SETMASK, SIGCHLD, SIGINT, SIGTERM},
    launch::sigfillset,
};

/// The pipe through which the handler wakes the main loop.
static WAKER: AtomicI32 = AtomicI32::new(-1);
/// Keeps that pipe from filling, so the handler never fails and never changes `errno`.
static WOKEN: AtomicBool = AtomicBool::new(false);
static ASKED_TO_END: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    fn signal(number: c_int, handler: extern "C" fn(c_int)) -> usize;
    fn sigprocmask(how: c_int, set: &Opaque, old: *mut Opaque) -> c_int;
    fn write(fd: c_int, bytes: *const c_void, count: usize) -> isize;
    safe fn sigdelset(set: &mut Opaque, number: c_int) -> c_int;
}

extern "C" fn handle(number: c_int) {
    ASKED_TO_END.fetch_or(number != SIGCHLD, SeqCst);
    if !WOKEN.swap(true, SeqCst) {
        // SAFETY: `write` may be called in a handler, and the pipe is never closed.
        unsafe { write(WAKER.load(SeqCst), c"!".as_ptr().cast(), 1) };
    }
}

pub(super) struct Signals(PipeReader);

impl Signals {
    /// Catches CHLD, INT and TERM, and blocks the rest.
    pub(super) fn catch() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        set_nonblocking(&reader);
        WAKER.store(writer.into_raw_fd(), SeqCst);
        let mut blocked = Opaque::new();
        sigfillset(&mut blocked);
        for number in [SIGCHLD, SIGINT, SIGTERM] {
            sigdelset(&mut blocked, number);
            // SAFETY: the handler uses only atomics and `write`.
            unsafe { signal(number, handle) };
        }
        // SAFETY: the set is initialised.
        check(unsafe { sigprocmask(SIG_SETMASK, &blocked, ptr::null_mut()) })?;
        Ok(Self(reader))
    }

    /// Consumes what is pending, so look for exits after this. Returns whether a signal asked us
    /// to end.
    pub(super) fn asked_to_end(&mut self) -> bool {
        if WOKEN.load(SeqCst) {
            let _ = self.0.read(&mut [0; 8]);
            WOKEN.store(false, SeqCst);
        }
        ASKED_TO_END.swap(false, SeqCst)
    }

    pub(super) fn watch(&self) -> Watch {
        Watch::new(&self.0, false)
    }
}
