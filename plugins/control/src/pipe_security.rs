//! Who owns a named pipe, and who may open it. Users are security ids, written as text.

#![allow(unsafe_code, reason = "tokio leaves a pipe's security to the Windows API")]

use std::ffi::c_void;
use std::io;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr::null_mut;

use tokio::net::windows::named_pipe::{NamedPipeClient, NamedPipeServer, ServerOptions};
use windows_sys::Win32::Foundation::LocalFree;
use windows_sys::Win32::Security::Authorization::{
    ConvertSidToStringSidA, ConvertStringSecurityDescriptorToSecurityDescriptorW, GetSecurityInfo,
    SDDL_REVISION_1, SE_KERNEL_OBJECT,
};
use windows_sys::Win32::Security::{
    GetTokenInformation, OWNER_SECURITY_INFORMATION, PSID, SECURITY_ATTRIBUTES, TOKEN_QUERY,
    TOKEN_USER, TokenUser,
};
use windows_sys::Win32::System::Pipes::GetNamedPipeServerProcessId;
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};

fn check(succeeded: i32) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Memory that a call has allocated for us, or null.
struct Allocated(*mut c_void);

impl Drop for Allocated {
    fn drop(&mut self) {
        // SAFETY: the calls here allocate with `LocalAlloc`, and null is ignored.
        unsafe { LocalFree(self.0) };
    }
}

/// An instance of a local pipe that this user owns and nobody else can open.
pub(super) fn create_private(address: &str, is_first: bool) -> io::Result<NamedPipeServer> {
    let user = this_user()?;
    let rules: Vec<u16> = format!("O:{user}D:P(A;;GA;;;{user})\0").encode_utf16().collect();
    let mut descriptor = Allocated(null_mut());
    // SAFETY: the text ends with NUL, and the size may be left out.
    check(unsafe {
        let (text, version) = (rules.as_ptr(), SDDL_REVISION_1);
        ConvertStringSecurityDescriptorToSecurityDescriptorW(
            text,
            version,
            &mut descriptor.0,
            null_mut(),
        )
    })?;
    let mut attributes = SECURITY_ATTRIBUTES {
        nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
        lpSecurityDescriptor: descriptor.0,
        bInheritHandle: 0,
    };
    let mut options = ServerOptions::new();
    options.first_pipe_instance(is_first).reject_remote_clients(true);
    // SAFETY: the attributes and their descriptor are valid, and outlive the call.
    unsafe { options.create_with_security_attributes_raw(address, (&raw mut attributes).cast()) }
}

pub(super) fn this_user() -> io::Result<String> {
    // Aligned for a `TOKEN_USER`, with room for the id that follows it.
    let (mut answer, mut token) = ([0_usize; 32], null_mut());
    let size = size_of_val(&answer) as u32;
    // SAFETY: the token is a new handle that we alone own. The answer starts with a `TOKEN_USER`,
    // whose id lies within it.
    unsafe {
        check(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &mut token))?;
        let (token, answer) = (OwnedHandle::from_raw_handle(token), answer.as_mut_ptr().cast());
        check(GetTokenInformation(token.as_raw_handle(), TokenUser, answer, size, &mut 0))?;
        as_text((*answer.cast::<TOKEN_USER>()).User.Sid)
    }
}

pub(super) fn owner(pipe: &NamedPipeClient) -> io::Result<String> {
    let (mut owner, mut descriptor) = (null_mut(), Allocated(null_mut()));
    // SAFETY: the handle is open. The owner lies within the descriptor, which is freed later.
    unsafe {
        let code = GetSecurityInfo(
            pipe.as_raw_handle(),
            SE_KERNEL_OBJECT,
            OWNER_SECURITY_INFORMATION,
            &mut owner,
            null_mut(),
            null_mut(),
            null_mut(),
            &mut descriptor.0,
        );
        if code == 0 { as_text(owner) } else { Err(io::Error::from_raw_os_error(code as i32)) }
    }
}

pub(super) fn server_pid(pipe: &NamedPipeClient) -> Option<i32> {
    let mut pid = 0;
    // SAFETY: the handle is open.
    check(unsafe { GetNamedPipeServerProcessId(pipe.as_raw_handle(), &mut pid) }).ok()?;
    pid.try_into().ok()
}

/// # Safety
///
/// `id` is null, or points at a security id.
unsafe fn as_text(id: PSID) -> io::Result<String> {
    let mut text = null_mut();
    // SAFETY: if it succeeds, it gives a new C string.
    unsafe {
        check(ConvertSidToStringSidA(id, &mut text))?;
        let text = Allocated(text.cast());
        Ok(std::ffi::CStr::from_ptr(text.0.cast()).to_string_lossy().into_owned())
    }
}
