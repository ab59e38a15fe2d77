use std::{fs, path::PathBuf, time::Duration};

pub(crate) use anyhow::Result;
use scopetree_host::testing::TestHost;
use scopetree_host::{Host, HostBuilder, Location, PluginEntry, Session};
use scopetree_tools::{Jobs, Shell};
pub(crate) use serde_json::{Value, json};

/// Script text that waits for [`Fixture::open_gate`], or for the test's directory to go away.
pub(crate) const GATE: &str = "until [ -e go ] || [ ! -d \"$PWD\" ]; do sleep 0.01; done";

/// Defines a test for each containment.
macro_rules! on_both {
    ($(async fn $name:ident($t:ident) $body:block)*) => {$(
        mod $name {
            use super::*;
            async fn body($t: &Fixture) -> Result<()> { $body; Ok(()) }
            #[tokio::test]
            async fn supervisor() { run(false, body).await }
            #[tokio::test]
            async fn process_group() { run(true, body).await }
        }
    )*};
}

/// Defines a test that needs the supervisor, or to which the containment makes no difference.
macro_rules! on_supervisor {
    ($(async fn $name:ident($t:ident) $body:block)*) => {$(
        #[tokio::test]
        async fn $name() {
            run(false, async |$t: &Fixture| { $body; Ok(()) }).await
        }
    )*};
}

pub(crate) struct Fixture {
    test: TestHost,
    pub(crate) host: Host,
    pub(crate) location: Location,
    pub(crate) session: Session,
    pub(crate) dir: PathBuf,
    pub(crate) shell: Shell,
}

pub(crate) async fn run(process_groups: bool, body: impl AsyncFnOnce(&Fixture) -> Result<()>) {
    let scratch = tempfile::tempdir().unwrap();
    let shell = Shell::new().process_groups(process_groups);
    let state = tempfile::tempdir().unwrap();
    let host = Host::builder().state_dir(state.path());
    let t = Fixture::new(host, scratch.path().canonicalize().unwrap(), shell).await;
    tokio::time::timeout(Duration::from_secs(300), body(&t)).await.unwrap().unwrap();
    t.close().await;
}

impl Fixture {
    pub(crate) async fn new(host: HostBuilder, dir: PathBuf, shell: Shell) -> Self {
        let plugins = [PluginEntry::new(shell.clone()), Jobs::new().into()];
        let test = TestHost::start_in(&dir, host, plugins).await;
        let (host, location) = (test.host().clone(), test.location().clone());
        Self { host, location, session: test.session().clone(), test, dir, shell }
    }

    /// Closes the host, and checks that it left nothing behind.
    pub(crate) async fn close(self) {
        self.test.close().await;
    }

    pub(crate) async fn reconfigure(&self, shell: Shell) {
        let plugins = [PluginEntry::new(shell).revision("changed"), Jobs::new().into()];
        assert_eq!(self.test.rebuild(plugins).await.started, ["shell", "jobs"]);
    }

    /// A call that must succeed, and whose result the agent gets.
    pub(crate) async fn call(&self, tool: &str, input: Value) -> Value {
        call(&self.session, tool, input).await
    }

    /// The code and the message of a call that must be refused.
    pub(crate) async fn refused(&self, tool: &str, input: Value) -> String {
        let (result, _) = self.session.call_tool(tool, input).await;
        assert!(result.is_error, "{}", result.output);
        let error = &result.output["error"];
        format!("{}: {}", error["code"].as_str().unwrap(), error["message"].as_str().unwrap())
    }

    pub(crate) async fn run(&self, command: &str) -> Value {
        self.call("shell", json!({ "command": command })).await
    }

    pub(crate) async fn text_of(&self, command: &str) -> String {
        text(&self.run(command).await).to_owned()
    }

    /// Starts a background job, and returns its id.
    pub(crate) async fn start(&self, command: &str) -> Value {
        self.call("shell", json!({ "command": command, "background": true })).await["job"].take()
    }

    /// The job's entry in the reply of a wait for its end.
    pub(crate) async fn wait(&self, job: &Value) -> Value {
        let mut reply = self.call("job_wait", json!({ "jobs": [job] })).await;
        assert_eq!(reply["reason"], "ended");
        reply["jobs"][0].take()
    }

    /// The same for a wait for a pattern.
    pub(crate) async fn until(&self, job: &Value, pattern: &str) -> Value {
        let mut reply = self.call("job_wait", json!({ "jobs": [job], "until": pattern })).await;
        assert_eq!(reply["reason"], "matched", "{reply}");
        reply["jobs"][0].take()
    }

    pub(crate) async fn stop(&self, job: &Value) -> Value {
        self.call("job_stop", json!({ "job": job, "grace": "100ms" })).await
    }

    /// Waits for a job's end without the agent hearing of it.
    pub(crate) async fn ends(&self, job: &Value) {
        self.session.job(job.as_str().unwrap()).await.unwrap().ended().await;
    }

    /// Takes the unread notices.
    pub(crate) async fn notices(&self) -> Vec<Value> {
        self.test.notices().await.iter().map(|notice| json!(notice)).collect()
    }

    pub(crate) fn open_gate(&self) {
        fs::write(self.dir.join("go"), "").unwrap();
    }

    /// Waits for a line of pids in the file `pids`.
    pub(crate) async fn written_pids(&self) -> Vec<u32> {
        let read = || fs::read_to_string(self.dir.join("pids")).unwrap_or_default();
        eventually(|| read().ends_with('\n')).await;
        pids_in(&read())
    }
}

/// For a test that needs a process to itself: runs it again, through `env` and these words, and
/// returns `true` only there.
pub(crate) fn alone(wrapper: &str) -> bool {
    if std::env::var_os("ALONE").is_some() {
        return true;
    }
    let mut again = std::process::Command::new("/usr/bin/env");
    again.env_clear().env("ALONE", "1").env("PATH", "/usr/bin:/bin");
    again.args(wrapper.split(' ')).arg(std::env::current_exe().unwrap());
    again.args(["--include-ignored", "--exact", std::thread::current().name().unwrap()]);
    let output = again.output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
    false
}

pub(crate) async fn call(session: &Session, tool: &str, input: Value) -> Value {
    let (result, receipt) = session.call_tool(tool, input).await;
    assert!(!result.is_error, "{}", result.output);
    receipt.acknowledge().await.unwrap();
    result.output
}

pub(crate) fn text(reply: &Value) -> &str {
    reply["text"].as_str().unwrap()
}

/// Asserts that `reply` has each field of `expected`.
#[track_caller]
pub(crate) fn has(reply: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(reply.get(key), Some(value), "{key} in {reply}");
    }
}

/// For what the OS announces in no other way.
pub(crate) async fn eventually(mut holds: impl FnMut() -> bool) {
    while !holds() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

pub(crate) fn pids_in(text: &str) -> Vec<u32> {
    text.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

pub(crate) fn alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[track_caller]
pub(crate) fn assert_gone(pids: &[u32]) {
    assert!(!pids.is_empty() && !pids.iter().any(|pid| alive(*pid)), "{pids:?}");
}
