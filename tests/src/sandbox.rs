use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tempfile::TempDir;
use tokio::process::Command;

use crate::{Finished, Running, eventually};

/// Inherited by every process that the binary starts.
const MARKER: &str = "SCOPETREE_TEST_SANDBOX";

/// A scratch home, state directory and working directory for runs of the binary.
///
/// Dropping it kills the processes that still carry its marker, as a failed test may leave some.
#[derive(Debug)]
pub struct Sandbox {
    binary: PathBuf,
    root: PathBuf,
    _dir: TempDir,
}

impl Sandbox {
    /// See [`sandbox!`](crate::sandbox!).
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        let dir = tempfile::Builder::new().prefix("st").tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        let sandbox = Self { binary: binary.into(), root, _dir: dir };
        for dir in [sandbox.home(), sandbox.cwd()] {
            std::fs::create_dir(dir).unwrap();
        }
        sandbox
    }

    /// The binary under test.
    pub fn binary(&self) -> &Path {
        &self.binary
    }

    /// The runs' `HOME`.
    pub fn home(&self) -> PathBuf {
        self.root.join("home")
    }

    /// The runs' working directory.
    pub fn cwd(&self) -> PathBuf {
        self.root.join("work")
    }

    /// The state directory that a run uses without `--state`.
    pub fn state(&self) -> PathBuf {
        self.root.join("scopetree")
    }

    /// Writes a file under the working directory in one step, as an editor that renames does.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.cwd().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        let draft = tempfile::NamedTempFile::new_in(&self.root).unwrap();
        std::fs::write(&draft, content).unwrap();
        draft.persist(&path).unwrap();
        path
    }

    /// Writes the config that a run reads without `--config`.
    pub fn write_config(&self, content: impl AsRef<[u8]>) -> PathBuf {
        self.write(self.home().join(".config/scopetree/config.toml"), content)
    }

    /// Waits until a file under the working directory ends in a newline, and returns its text.
    pub async fn wait_for_file(&self, path: &str) -> String {
        let read = || std::fs::read_to_string(self.cwd().join(path)).ok();
        eventually(path, || read().filter(|text| text.ends_with('\n'))).await
    }

    /// The binary with `args`, as [`program`](Self::program) sets it up.
    pub fn command(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        let mut command = self.program(&self.binary);
        command.args(args);
        command
    }

    /// Any program in the sandbox: a cleared environment but for `PATH`, no stdin, piped output.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("HOME", self.home())
            .env("XDG_STATE_HOME", &self.root)
            .env(MARKER, &self.root)
            .current_dir(self.cwd())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        command
    }

    /// Starts the binary.
    pub fn start(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Running {
        Running::start(&mut self.command(args))
    }

    /// Runs the binary to its end.
    pub async fn run(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Finished {
        self.start(args).finish().await
    }

    /// Saves `script` as `script.toml`, and starts `run go --json` on it with further `args`.
    pub fn run_script(&self, script: &str, args: &[&str]) -> Running {
        self.write("script.toml", script);
        self.start(["run", "go", "--json", "--script", "script.toml"].iter().chain(args))
    }

    /// The live processes that were started in the sandbox, the binary included. Linux only:
    /// elsewhere none is found.
    pub fn processes(&self) -> Vec<(i32, String)> {
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let describe = |pid| {
            let command = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            (pid, String::from_utf8_lossy(&command).replace('\0', " "))
        };
        pids.filter(|pid| self.owns(*pid)).map(describe).collect()
    }

    /// Panics if any process of the sandbox is alive right now.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        assert_eq!(self.processes(), [], "processes were left behind");
    }

    /// Waits until no process of the sandbox is alive, as is due soon after a SIGKILL.
    pub async fn wait_until_nothing_left(&self) {
        eventually("the sandbox to empty", || self.processes().is_empty().then_some(())).await;
    }

    fn owns(&self, pid: i32) -> bool {
        let marker = format!("{MARKER}={}", self.root.display());
        let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        environment.split(|byte| *byte == 0).any(|variable| variable == marker.as_bytes())
    }
}

#[cfg(target_os = "linux")]
impl Drop for Sandbox {
    fn drop(&mut self) {
        use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
        for (pid, _) in self.processes() {
            // Checked again once the handle is held, so that a reused number is never signalled.
            if let Some(Ok(process)) =
                Pid::from_raw(pid).map(|p| pidfd_open(p, PidfdFlags::empty()))
                && self.owns(pid)
            {
                let _ = pidfd_send_signal(process, Signal::KILL);
            }
        }
    }
}
