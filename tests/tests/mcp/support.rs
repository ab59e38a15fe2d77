use std::{
    cell::Cell,
    fs,
    process::Command,
    time::{Duration, Instant},
};

use scopetree_tests::{PATIENCE, Sandbox, mcp::McpClient, sandbox};
use serde_json::{Value, json};

/// A script that waits for [`Setup::open_gate`].
pub(crate) const GATE: &str = "until [ -e gate ]; do sleep 0.02; done";

pub(crate) struct Setup {
    pub(crate) sandbox: Sandbox,
    sleepers: Cell<usize>,
}

impl Setup {
    pub(crate) fn new() -> Self {
        Self { sandbox: sandbox!(), sleepers: Cell::new(0) }
    }

    pub(crate) fn start(&self) -> McpClient {
        McpClient::start(&mut self.command())
    }

    pub(crate) fn command(&self) -> Command {
        self.command_through(&["env"])
    }

    /// `scopetree mcp`, as the last arguments of a program that executes them.
    pub(crate) fn command_through(&self, wrapper: &[&str]) -> Command {
        let mut command = self.sandbox.program(wrapper[0]).into_std();
        command.args(&wrapper[1..]).arg(self.sandbox.binary()).arg("mcp");
        let log =
            fs::File::options().create(true).append(true).open(self.sandbox.home().join("stderr"));
        command.stderr(log.unwrap());
        command
    }

    /// What the servers have written there so far.
    pub(crate) fn stderr(&self) -> String {
        fs::read_to_string(self.sandbox.home().join("stderr")).unwrap()
    }

    pub(crate) fn configure(&self, config: &str) {
        self.sandbox.write_config(config);
    }

    /// Starts a background job that runs `script` once the gate is open, and returns its id.
    pub(crate) fn start_gated(&self, client: &mut McpClient, script: &str) -> Value {
        let arguments = json!({ "command": format!("{GATE}; {script}"), "background": true });
        client.call("shell", arguments)["job"].clone()
    }

    pub(crate) fn open_gate(&self) {
        self.sandbox.write("gate", "");
    }

    /// Calls `tool` with a command that waits for a child in a session of its own. Returns the
    /// call, and the child once it runs.
    pub(crate) fn begin_sleeper(
        &self,
        client: &mut McpClient,
        tool: &str,
        background: bool,
    ) -> (u64, u32) {
        let file = format!("sleeper{}", self.sleepers.replace(self.sleepers.get() + 1));
        let command = format!("setsid sleep 300 & echo $! >{file}; wait");
        let call = client.begin(tool, json!({ "command": command, "background": background }));
        (call, self.pid_in(&file))
    }

    pub(crate) fn pid_in(&self, file: &str) -> u32 {
        let read = || {
            fs::read_to_string(self.sandbox.cwd().join(file)).ok()?.strip_suffix('\n')?.parse().ok()
        };
        until(file, || read().is_some());
        read().unwrap()
    }
}

impl Drop for Setup {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the server's stderr:\n{}", self.stderr());
        }
    }
}

pub(crate) fn shell(client: &mut McpClient, command: &str) -> Value {
    client.call("shell", json!({ "command": command }))
}

pub(crate) fn tool_names(client: &mut McpClient) -> Vec<String> {
    let mut names: Vec<_> =
        client.tools().iter().map(|tool| tool["name"].as_str().unwrap().to_owned()).collect();
    names.sort();
    names
}

pub(crate) fn notices_of(reply: &Value) -> Vec<Value> {
    reply["notices"].as_array().unwrap().clone()
}

/// Makes calls that are refused, and so carry nothing else, until `count` notices have come.
pub(crate) fn collect_notices(client: &mut McpClient, count: usize) -> Vec<Value> {
    let mut notices = Vec::new();
    until("the notices", || {
        notices.extend(notices_of(&client.call("no_such_tool", json!({}))));
        notices.len() >= count
    });
    notices
}

pub(crate) fn is_gone(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z"))
}

#[track_caller]
pub(crate) fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
