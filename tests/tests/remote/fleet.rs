//! A Temporal dev server and its workers, all on loopback.

use std::ffi::OsString;
use std::net::TcpListener;

use scopetree_host::testing::TestHost;
use scopetree_host::{Notice, PluginEntry};
use scopetree_temporal::{Server, Temporal};
use scopetree_tests::{PATIENCE, Running, Sandbox, Signal, eventually, sandbox};
use scopetree_tools::{Jobs, Shell};
use serde_json::{Value, json};

pub(crate) const QUEUE: &str = "builds";
/// Writes its worker's name to `started`, and goes on once the test has written `go`.
pub(crate) const GATED: &str =
    "echo $SCOPETREE_WORKER >> started; until [ -e go ]; do sleep 0.05; done";
/// A tree with a process in another session, and one whose parent has gone.
pub(crate) const TREE: &str =
    "setsid sleep 600 & (sleep 600 &); echo $SCOPETREE_WORKER >> started; echo up; sleep 600";

pub(crate) struct Fleet {
    workers: Vec<Option<Running>>,
    server: Option<Running>,
    port: u16,
    /// Where the workers and their jobs run.
    pub(crate) site: Sandbox,
    server_site: Sandbox,
}

impl Fleet {
    /// A server with two workers, named `0` and `1`.
    pub(crate) async fn start() -> Self {
        let mut fleet = Self::without_workers().await;
        fleet.add_worker(&[]).await;
        fleet.add_worker(&[]).await;
        fleet
    }

    pub(crate) async fn without_workers() -> Self {
        // Below the ports that the OS hands out, so that it is still free after a restart.
        let mut ports = std::iter::repeat_with(|| fastrand::u16(20_000..32_000));
        let port = ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap();
        let (site, server_site) = (sandbox!(), sandbox!());
        let mut fleet = Self { workers: Vec::new(), server: None, port, site, server_site };
        fleet.start_server().await;
        fleet
    }

    pub(crate) async fn start_server(&mut self) {
        let mut command = self.server_site.program("temporal");
        command.env("TEMPORAL_VERSION_CHECK_DISABLED", "1");
        command.args(["server", "start-dev", "--headless", "--ip", "127.0.0.1"]);
        command.args(["--db-filename", "temporal.db", "--port", &self.port.to_string()]);
        let mut server = Running::start(&mut command);
        loop {
            let line = server.line().await;
            if line.unwrap_or_else(|| panic!("no server: {}", server.stderr())).contains("Server:")
            {
                break self.server = Some(server);
            }
        }
    }

    pub(crate) async fn kill_server(&mut self) {
        let mut server = self.server.take().unwrap();
        server.signal(Signal::KILL);
        server.exit_code().await;
    }

    pub(crate) fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Starts a worker that runs four jobs at once, and has a key that no job may see.
    pub(crate) async fn add_worker(&mut self, args: &[&str]) {
        let (url, name) = (self.url(), self.workers.len().to_string());
        let fixed = ["worker", "--temporal", &url, "--queue", QUEUE, "--name", &name];
        let mut command = self.site.command(fixed.iter().chain(args).map(OsString::from));
        command.args(["--max-jobs", "4"]).env("TEMPORAL_API_KEY", "dummy");
        let mut worker = Running::start(&mut command);
        let ready = worker.line().await.unwrap_or_else(|| worker.stderr());
        assert_eq!(ready, format!("taking jobs from queue {QUEUE}"));
        self.workers.push(Some(worker));
    }

    pub(crate) fn worker(&self, index: usize) -> &Running {
        self.workers[index].as_ref().unwrap()
    }

    /// Runs the Temporal CLI against this server, and gives its JSON.
    pub(crate) async fn ask(&self, args: &[&str]) -> Value {
        let mut command = self.server_site.program("temporal");
        command.args(args).args(["--address", &format!("127.0.0.1:{}", self.port), "-o", "json"]);
        let answer = Running::start(&mut command).finish().await.expect_code(0);
        serde_json::from_str(&answer.stdout).unwrap_or_default()
    }

    /// The worker that runs the one job that has written `started`.
    pub(crate) async fn take_busy_worker(&mut self) -> Running {
        let index: usize = self.site.wait_for_file("started").await.trim().parse().unwrap();
        self.workers[index].take().unwrap()
    }

    /// What is alive on the workers' side, besides the workers.
    pub(crate) fn job_processes(&self) -> Vec<(i32, String)> {
        let workers: Vec<_> =
            self.workers.iter().flatten().map(|w| w.pid().cast_signed()).collect();
        self.site.processes().into_iter().filter(|(pid, _)| !workers.contains(pid)).collect()
    }

    pub(crate) async fn until_no_job_process(&self) {
        eventually("the jobs to end", || self.job_processes().is_empty().then_some(())).await;
    }

    /// Waits until a file of the jobs has at least `count` lines, and gives them all.
    pub(crate) async fn lines(&self, file: &str, count: usize) -> Vec<String> {
        let read = || std::fs::read_to_string(self.site.cwd().join(file)).ok();
        let text = eventually(file, || read().filter(|text| text.lines().count() >= count)).await;
        text.lines().map(str::to_owned).collect()
    }

    /// Waits longer than the defaults do, since the machine may be slow.
    pub(crate) fn plugin(&self) -> Temporal {
        let server = Server::new(self.url()).api_key("dummy");
        Temporal::new(server).submit_timeout(PATIENCE).heartbeat_timeout(2 * PATIENCE)
    }

    /// A home for `scopetree run`, whose config names this server.
    pub(crate) fn agent(&self) -> Sandbox {
        let (agent, url) = (sandbox!(), self.url());
        agent.write_config(format!(
            "plugin = [{{ id = 'shell' }}, {{ id = 'jobs' }}, {{ id = 'temporal', url = '{url}', \
             submit_timeout = '1m', heartbeat_timeout = '2m' }}]"
        ));
        agent
    }
}

pub(crate) async fn host(temporal: Temporal) -> TestHost {
    let plugins: [PluginEntry; 3] = [Shell::new().into(), Jobs::new().into(), temporal.into()];
    TestHost::start(plugins).await
}

/// Calls a tool that must not refuse.
pub(crate) async fn call(host: &TestHost, tool: &str, input: Value) -> Value {
    let result = tokio::time::timeout(PATIENCE, host.call(tool, input)).await.unwrap();
    assert!(!result.is_error, "{}", result.output);
    result.output
}

/// Starts a remote job in the background, and gives its id.
pub(crate) async fn submit(host: &TestHost, command: &str) -> Value {
    let input = json!({ "command": command, "queue": QUEUE, "background": true });
    call(host, "shell", input).await["job"].clone()
}

pub(crate) async fn notice(host: &TestHost) -> Notice {
    tokio::time::timeout(PATIENCE, host.next_notice()).await.expect("no notice came")
}

/// Checks that no notice is left over, and that the host leaves no task behind.
pub(crate) async fn close(host: TestHost) {
    assert_eq!(host.notices().await, []);
    host.close().await;
}
