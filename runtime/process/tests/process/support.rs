use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Stdio,
    sync::LazyLock,
    time::Duration,
};

pub(crate) use anyhow::Result;
use scopetree::Scope;
use scopetree_process::{Command, Containment, Process, SpawnError};

/// So long that a test which depends on it would time out.
pub(crate) const NEVER: Duration = Duration::from_secs(3600);
pub(crate) const SHORT: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(120);
const SHARED_DIR: &str = "SCOPETREE_TEST_SHARED_DIR";

/// Defines each test for each of the containments in the list.
macro_rules! on {
    ($list:tt $($(#[$attribute:meta])* async fn $name:ident($t:ident) $body:block)*) => {$(
        mod $name {
            use super::*;
            async fn body($t: Fixture) -> Result<()> { $body; Ok(()) }
            cases!($list [$(#[$attribute])*]);
        }
    )*};
}

macro_rules! cases {
    ([$($containment:ident),*] $attributes:tt) => { $(cases!($containment $attributes);)* };
    ($containment:ident [$($attributes:tt)*]) => {
        #[test] $($attributes)*
        fn $containment() { run(stringify!($containment).parse().unwrap(), body) }
    };
}

#[derive(Clone)]
pub(crate) struct Fixture {
    pub(crate) scope: Scope,
    pub(crate) containment: Containment,
    /// Scratch space, the same in a test and in its [second host](Self::second_host).
    pub(crate) dir: PathBuf,
    test: String,
}

pub(crate) fn run<F: Future<Output = Result<()>>>(
    containment: Containment,
    body: fn(Fixture) -> F,
) {
    let scratch;
    let dir = match env::var_os(SHARED_DIR) {
        Some(dir) => dir.into(),
        None => {
            scratch = tempfile::tempdir().unwrap();
            scratch.path().to_owned()
        }
    };
    let test = std::thread::current().name().unwrap().to_owned();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let scoped = scopetree::scoped("test", async move |scope| {
        if containment == Containment::Namespace && !has_namespaces() {
            let refused = Command::shell("true").containment(containment).spawn(&scope).await;
            assert!(matches!(refused, Err(SpawnError::Unsupported(_))), "{refused:?}");
            return Ok(());
        }
        tokio::time::timeout(PATIENCE, body(Fixture { scope, containment, dir, test })).await?
    });
    runtime.block_on(scoped).unwrap();
}

/// Docker and some distributions refuse them. There, a namespace test only checks the refusal.
fn has_namespaces() -> bool {
    static ALLOWED: LazyLock<bool> = LazyLock::new(|| {
        let mut unshare = std::process::Command::new("/usr/bin/unshare");
        if !rustix::process::geteuid().is_root() {
            unshare.arg("--map-current-user");
        }
        let allowed = unshare.args(["--pid", "--fork", "--mount-proc", "/bin/true"]).output();
        allowed.is_ok_and(|output| output.status.success())
    });
    // A second host runs only after its first has checked, and may be restricted on purpose.
    env::var_os(SHARED_DIR).is_some() || *ALLOWED
}

impl Fixture {
    pub(crate) fn shell(&self, script: &str) -> Command {
        Command::shell(script).containment(self.containment).current_dir(&self.dir).grace(SHORT)
    }

    pub(crate) async fn start(&self, script: &str) -> Result<Process> {
        Ok(self.shell(script).spawn(&self.scope).await?)
    }

    /// Runs a command until its tree is empty.
    pub(crate) async fn finish(&self, command: Command) -> Result<Process> {
        let process = command.spawn(&self.scope).await?;
        assert!(process.wait_empty().await.tree_empty);
        Ok(process)
    }

    pub(crate) async fn text_of(&self, script: &str) -> Result<String> {
        Ok(text(&self.finish(self.shell(script)).await?))
    }

    pub(crate) fn is_second_host(&self) -> bool {
        env::var_os(SHARED_DIR).is_some()
    }

    /// This same test as a process of its own, started through the words in `wrapper`.
    pub(crate) fn second_host(&self, wrapper: &[&str]) -> tokio::process::Command {
        self.host_from(&env::current_exe().unwrap(), wrapper)
    }

    /// The same from a copy of the test program.
    pub(crate) fn host_from(&self, program: &Path, wrapper: &[&str]) -> tokio::process::Command {
        let mut command = tokio::process::Command::new("/usr/bin/env");
        command.args(wrapper).arg(program);
        command.args(["--exact", &self.test, "--include-ignored", "--nocapture"]);
        command.env(SHARED_DIR, &self.dir).stdin(Stdio::null()).stdout(Stdio::null());
        command.kill_on_drop(true);
        command
    }

    /// For a test that counts or limits what a whole process has. Returns `true` in the process
    /// where it should go on, and `false` in the first one, after that has passed.
    pub(crate) async fn alone(&self, wrapper: &[&str]) -> bool {
        if self.is_second_host() {
            fs::write(self.dir.join("ran"), "").unwrap();
            return true;
        }
        assert!(self.second_host(wrapper).status().await.unwrap().success());
        assert!(self.dir.join("ran").exists());
        false
    }

    /// The live processes that work in the scratch directory, as every job's do. Unlike a pid that
    /// a job prints, these numbers hold outside its namespace.
    pub(crate) fn workers(&self) -> Vec<u32> {
        let dir = self.dir.canonicalize().unwrap();
        let names = fs::read_dir("/proc").unwrap().flatten();
        let pids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter(|pid| fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd == dir))
            .collect()
    }

    /// Waits for a whole line in a scratch file.
    pub(crate) async fn line_in(&self, file: &str) -> String {
        let read = || fs::read_to_string(self.dir.join(file)).unwrap_or_default();
        eventually(|| read().ends_with('\n')).await;
        read()
    }
}

/// Waits for a file, and gives up if the test's directory goes away.
pub(crate) const GATE: &str = "until [ -e go ] || [ ! -d \"$PWD\" ]; do sleep 0.01; done";
/// Starts a second host in a PID namespace, where a wrong signal can hit nothing of the machine's.
pub(crate) const OWN_PIDS: &[&str] =
    &["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"];

pub(crate) fn text(process: &Process) -> String {
    process.output().read(0, 1 << 22).unwrap().data
}

/// Waits until the output holds `wanted`, and returns all of it.
pub(crate) async fn until_text(process: &Process, wanted: &str) -> String {
    let mut written = 0;
    while !text(process).contains(wanted) {
        let now = process.output().wait_past(written).await.unwrap();
        assert!(now > written, "the output ended without {wanted:?}: {:?}", text(process));
        written = now;
    }
    text(process)
}

/// For what the OS announces in no other way.
pub(crate) async fn eventually(mut holds: impl FnMut() -> bool) {
    while !holds() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Waits until `count` members run `sleep`, and returns the pids of all members.
pub(crate) async fn until_sleeping(process: &Process, count: usize) -> Vec<u32> {
    eventually(|| process.members().iter().filter(|m| m.name == "sleep").count() >= count).await;
    process.members().iter().map(|member| member.pid).collect()
}

pub(crate) fn pids_in(text: &str) -> Vec<u32> {
    text.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

/// The fields of `/proc/PID/stat` from the state on.
pub(crate) fn stat(pid: u32) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(')')?.1.split_whitespace().map(str::to_owned).collect())
}

pub(crate) fn parent(pid: u32) -> u32 {
    stat(pid).unwrap()[1].parse().unwrap()
}

/// The supervisor of a running leader.
pub(crate) fn supervisor_of(leader: u32, containment: Containment) -> u32 {
    let above = parent(leader);
    let supervisor = if containment == Containment::Namespace { parent(above) } else { above };
    assert_eq!(fs::read_to_string(format!("/proc/{supervisor}/comm")).unwrap(), "scopetree-sup\n");
    supervisor
}

/// For a process of the test's own that is known to be alive.
pub(crate) fn send(pid: u32, signal: rustix::process::Signal) {
    let pid = rustix::process::Pid::from_raw(pid.cast_signed()).unwrap();
    rustix::process::kill_process(pid, signal).unwrap();
}

pub(crate) fn alive(pid: u32) -> bool {
    stat(pid).is_some_and(|stat| !matches!(&*stat[0], "Z" | "X"))
}

#[track_caller]
pub(crate) fn assert_gone(pids: &[u32]) {
    assert!(!pids.is_empty());
    assert_eq!(pids.iter().filter(|pid| alive(**pid)).collect::<Vec<_>>(), [&0; 0]);
}
