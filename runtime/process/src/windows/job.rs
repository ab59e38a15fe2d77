//! A Job Object, which the host follows [directly](crate::direct).
//!
//! Only the host has a handle to it, and the system ends its processes when that closes.

#![allow(unsafe_code, reason = "Job Objects have no safe wrapper that does what we need")]

use std::{
    collections::BTreeMap,
    io,
    os::windows::{
        io::{AsRawHandle, HandleOrNull, OwnedHandle},
        process::CommandExt,
    },
    process::{Child, Command},
    ptr,
    sync::Arc,
};

use parking_lot::Mutex;
use windows_sys::Win32::{
    Foundation::{FILETIME, HANDLE, WAIT_TIMEOUT},
    System::{
        JobObjects::{
            AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
            JOBOBJECT_BASIC_ACCOUNTING_INFORMATION, JOBOBJECT_EXTENDED_LIMIT_INFORMATION,
            JOBOBJECTINFOCLASS, JobObjectBasicAccountingInformation, JobObjectBasicProcessIdList,
            JobObjectExtendedLimitInformation, QueryInformationJobObject, SetInformationJobObject,
            TerminateJobObject,
        },
        Threading::{
            CREATE_NO_WINDOW, CREATE_SUSPENDED, GetProcessTimes, OpenProcess,
            PROCESS_QUERY_LIMITED_INFORMATION, PROCESS_SYNCHRONIZE, QueryFullProcessImageNameW,
            WaitForSingleObject,
        },
    },
};

use super::pipe::{Source, check};
use crate::shared::{
    report::{Identity, Mode, Report},
    stopping::Signal,
};

/// The exit code of a process that was stopped.
const STOPPED: u32 = 1;
const MOST_LISTED: usize = 4096;
const LONGEST_PATH: usize = 1024;

/// The live jobs by their leader's pid, which the leader's handle keeps from reuse.
static JOBS: Mutex<BTreeMap<u32, Arc<OwnedHandle>>> = Mutex::new(BTreeMap::new());

#[link(name = "ntdll")]
unsafe extern "system" {
    /// `std` does not give the handle of the first thread, which `ResumeThread` would need.
    fn NtResumeProcess(process: HANDLE) -> i32;
}

pub(crate) struct Job {
    handle: Arc<OwnedHandle>,
    leader: Child,
    exited: bool,
    source: Source,
}

impl Job {
    pub(super) fn start(mut program: Command, source: Source) -> io::Result<Self> {
        let handle = Arc::new(create()?);
        // Suspended, so that it starts nothing before it is in the job. A console of its own
        // keeps the host's keyboard and Ctrl-C from it.
        let leader = program.creation_flags(CREATE_SUSPENDED | CREATE_NO_WINDOW).spawn()?;
        let (job, process) = (handle.as_raw_handle(), leader.as_raw_handle());
        JOBS.lock().insert(leader.id(), handle.clone());
        let this = Self { handle, leader, exited: false, source };
        // SAFETY: both handles are open.
        check(unsafe { AssignProcessToJobObject(job, process) })?;
        // SAFETY: the handle is open.
        match unsafe { NtResumeProcess(process) } {
            status @ ..0 => Err(io::Error::other(format!("cannot resume it: status {status:#x}"))),
            _ => Ok(this),
        }
    }

    pub(crate) fn first_report(&self) -> Report {
        let (leader, left) = (self.leader.id().cast_signed(), self.members());
        Report { mode: Mode::JobObject, leader, left, ..Report::default() }
    }

    pub(crate) async fn readable(&self) {
        self.source.readable().await;
    }

    pub(crate) fn read_when_ready(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.read(buffer)
    }

    pub(crate) fn read_now(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.read(buffer)
    }

    pub(crate) fn exit(&mut self) -> Option<i32> {
        let status = self.leader.try_wait().ok()??;
        self.exited = true;
        status.code()
    }

    pub(crate) fn members(&self) -> Vec<Identity> {
        list(&self.handle)
    }

    pub(crate) fn release_if_empty(&mut self) -> bool {
        let mut counts = JOBOBJECT_BASIC_ACCOUNTING_INFORMATION::default();
        self.exited
            && query(&self.handle, JobObjectBasicAccountingInformation, &mut counts).is_ok()
            && counts.ActiveProcesses == 0
    }

    /// Windows has no TERM that any program can be sent, so both signals end the tree.
    pub(crate) fn signal(&self, _: Signal) {
        // SAFETY: the handle is open.
        unsafe { TerminateJobObject(self.handle.as_raw_handle(), STOPPED) };
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        JOBS.lock().remove(&self.leader.id());
        // It may never have got into the job.
        let _ = self.leader.kill();
    }
}

fn owned(handle: HANDLE) -> io::Result<OwnedHandle> {
    // SAFETY: each caller passes a handle that it has just opened, or null.
    unsafe { HandleOrNull::from_raw_handle(handle) }
        .try_into()
        .map_err(|_| io::Error::last_os_error())
}

fn create() -> io::Result<OwnedHandle> {
    // SAFETY: no attributes, and no name.
    let job = owned(unsafe { CreateJobObjectW(ptr::null(), ptr::null()) })?;
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
    let (class, size) = (JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
    // SAFETY: the pointer and the size describe the structure of this class.
    check(unsafe {
        SetInformationJobObject(job.as_raw_handle(), class, (&raw const limits).cast(), size)
    })?;
    Ok(job)
}

/// `T` must consist of integers.
fn query<T>(job: &OwnedHandle, class: JOBOBJECTINFOCLASS, answer: &mut T) -> io::Result<()> {
    let (size, answer) = (size_of::<T>() as u32, ptr::from_mut(answer).cast());
    // SAFETY: the pointer and the size describe the structure, which any bytes leave valid.
    check(unsafe {
        QueryInformationJobObject(job.as_raw_handle(), class, answer, size, ptr::null_mut())
    })
}

fn list(job: &OwnedHandle) -> Vec<Identity> {
    /// `JOBOBJECT_BASIC_PROCESS_ID_LIST`, with room.
    #[repr(C)]
    struct Pids {
        assigned: u32,
        listed: u32,
        pids: [usize; MOST_LISTED],
    }
    let mut list = Pids { assigned: 0, listed: 0, pids: [0; MOST_LISTED] };
    // A list that is too long gives an error, and its start.
    let _ = query(job, JobObjectBasicProcessIdList, &mut list);
    let members =
        list.pids.iter().take(list.listed as usize).filter_map(|pid| identify(*pid as u32));
    // The system's own helper for the console.
    members.filter(|member| !member.name.eq_ignore_ascii_case("conhost.exe")).collect()
}

/// The process that has this pid now, if it is alive.
fn identify(pid: u32) -> Option<Identity> {
    let access = PROCESS_QUERY_LIMITED_INFORMATION | PROCESS_SYNCHRONIZE;
    // SAFETY: integers only.
    let process = owned(unsafe { OpenProcess(access, 0, pid) }).ok()?;
    let [mut created, mut exited, mut kernel, mut user] = [FILETIME::default(); 4];
    let (handle, mut path, mut length) =
        (process.as_raw_handle(), [0; LONGEST_PATH], LONGEST_PATH as u32);
    // SAFETY: the handle is open, and the length is that of the buffer.
    let (is_alive, is_named) = unsafe {
        GetProcessTimes(handle, &mut created, &mut exited, &mut kernel, &mut user);
        let is_named = QueryFullProcessImageNameW(handle, 0, path.as_mut_ptr(), &mut length) != 0;
        (WaitForSingleObject(handle, 0) == WAIT_TIMEOUT, is_named)
    };
    let path = String::from_utf16_lossy(&path[..length as usize]);
    let name = path.rsplit('\\').next().filter(|_| is_named).unwrap_or("unknown");
    let started = u64::from(created.dwHighDateTime) << 32 | u64::from(created.dwLowDateTime);
    is_alive.then(|| Identity::new(pid.cast_signed(), started, name))
}

/// The live processes of a tree that is still being followed.
pub(crate) fn members(report: &Report) -> Vec<Identity> {
    let job = JOBS.lock().get(&report.leader.cast_unsigned()).cloned();
    job.map(|job| list(&job)).unwrap_or_default()
}

pub(crate) fn still_alive(known: &[Identity]) -> Vec<Identity> {
    let is_alive = |id: &&Identity| identify(id.pid.cast_unsigned()).is_some_and(|now| now.is(id));
    known.iter().filter(is_alive).cloned().collect()
}
