//! Pipes to a child. Its ends are plain blocking ones, as programs expect.

#![allow(unsafe_code, reason = "std's pipes cannot be sized, peeked at or waited for")]

use std::{
    fs::File,
    hash::{BuildHasher, RandomState},
    io::{self, Read},
    os::windows::io::{AsRawHandle, FromRawHandle, HandleOrInvalid, OwnedHandle},
    ptr::{null, null_mut},
    time::Duration,
};

use tokio::net::windows::named_pipe::{ClientOptions, NamedPipeClient};
use windows_sys::Win32::{
    Storage::FileSystem::{FILE_FLAG_FIRST_PIPE_INSTANCE, PIPE_ACCESS_DUPLEX},
    System::Pipes::{CreateNamedPipeW, CreatePipe, PIPE_REJECT_REMOTE_CLIENTS, PeekNamedPipe},
};

/// Large, so that a flood goes on between two looks.
const CAPTURE_SIZE: u32 = 1024 * 1024;
const PROTOCOL_SIZE: u32 = 64 * 1024;
const FIRST_LOOK: Duration = Duration::from_millis(1);
const SLOWEST_LOOK: Duration = Duration::from_millis(64);

pub(super) fn check(succeeded: i32) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The output to capture. It is polled: with a read always under way, as tokio has it, nobody
/// could tell when all that an exited leader wrote has arrived.
pub(super) struct Source(File);

impl Source {
    fn available(&self) -> io::Result<usize> {
        let (handle, mut count) = (self.0.as_raw_handle(), 0);
        // SAFETY: the handle is open, and only the count is asked for.
        check(unsafe { PeekNamedPipe(handle, null_mut(), 0, null_mut(), &mut count, null_mut()) })?;
        Ok(count as usize)
    }

    pub(super) async fn readable(&self) {
        let mut pause = FIRST_LOOK;
        while matches!(self.available(), Ok(0)) {
            tokio::time::sleep(pause).await;
            pause = SLOWEST_LOOK.min(pause * 2);
        }
    }

    /// Never blocks. The end of the output is an error.
    pub(super) fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.available()?.min(buffer.len()) {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            count => (&self.0).read(&mut buffer[..count]),
        }
    }
}

/// Returns our end and the child's.
pub(super) fn for_capture() -> io::Result<(Source, OwnedHandle)> {
    let (mut reader, mut writer) = (null_mut(), null_mut());
    // SAFETY: if it succeeds, it gives two new handles that we alone own.
    unsafe {
        check(CreatePipe(&mut reader, &mut writer, null(), CAPTURE_SIZE))?;
        Ok((Source(File::from_raw_handle(reader)), OwnedHandle::from_raw_handle(writer)))
    }
}

/// Returns our end, which tokio can wait for, and the child's. Only a named pipe allows that.
pub(super) fn for_protocol() -> io::Result<(NamedPipeClient, OwnedHandle)> {
    let unique = RandomState::new().hash_one(());
    let name = format!(r"\\.\pipe\scopetree-{}-{unique:016x}", std::process::id());
    let wide: Vec<u16> = name.encode_utf16().chain([0]).collect();
    let (mode, size) = (PIPE_ACCESS_DUPLEX | FILE_FLAG_FIRST_PIPE_INSTANCE, PROTOCOL_SIZE);
    // SAFETY: the name ends with NUL, and the call gives a new handle or the invalid one.
    let theirs = unsafe {
        let local = PIPE_REJECT_REMOTE_CLIENTS;
        let pipe = CreateNamedPipeW(wide.as_ptr(), mode, local, 1, size, size, 0, null());
        HandleOrInvalid::from_raw_handle(pipe)
    };
    let theirs = theirs.try_into().map_err(|_| io::Error::last_os_error())?;
    // It has one instance, so this fails if anyone else has connected.
    Ok((ClientOptions::new().open(name)?, theirs))
}
