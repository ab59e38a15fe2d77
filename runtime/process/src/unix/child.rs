//! A child of this process. Until it is reaped, its pid and its group's number are ours.

use parking_lot::Mutex;
use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions, waitid, waitpid};

/// Children that were still alive when their owner was dropped.
static ABANDONED: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

pub(super) fn reap_abandoned() {
    ABANDONED.lock().retain(|pid| !try_reap(*pid));
}

/// An error means that someone else reaped it, as the kernel does where SIGCHLD is ignored.
fn try_reap(pid: Pid) -> bool {
    !matches!(waitpid(Some(pid), WaitOptions::NOHANG), Ok(None))
}

#[derive(Debug)]
pub(super) struct Child(Option<Pid>);

impl Child {
    pub(super) fn new(pid: i32) -> Self {
        Self(Pid::from_raw(pid))
    }

    /// The pid, while it is safe to signal.
    pub(super) fn pid(&self) -> Option<Pid> {
        self.0
    }

    /// The status as `waitpid` encodes it, if the child has exited. It stays unreaped.
    pub(super) fn peek(&mut self) -> Option<i32> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let Ok(status) = waitid(WaitId::Pid(self.0?), options) else {
            self.0 = None;
            return None;
        };
        let status = status?;
        status.terminating_signal().or(status.exit_status().map(|code| code << 8))
    }

    pub(super) fn try_reap(&mut self) {
        self.0 = self.0.filter(|pid| !try_reap(*pid));
    }

    /// Reaps a child that is about to exit.
    pub(super) async fn reap(&mut self) {
        #[cfg(target_os = "linux")]
        use rustix::process::{PidfdFlags, pidfd_open};

        self.try_reap();
        #[cfg(target_os = "linux")]
        if let Some(Ok(pidfd)) = self.0.map(|pid| pidfd_open(pid, PidfdFlags::empty()))
            && let Ok(pidfd) = super::Reader::from_owned_fd_unchecked(pidfd)
        {
            drop(pidfd.readable().await);
            self.try_reap();
        }
        while self.0.is_some() {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            self.try_reap();
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.try_reap();
        if let Some(pid) = self.0 {
            ABANDONED.lock().push(pid);
        }
    }
}
