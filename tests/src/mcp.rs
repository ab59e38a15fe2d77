//! A raw, blocking MCP client for a child process. It panics on anything that is not protocol.

use std::{
    collections::VecDeque,
    fs,
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, Signal, kill_process},
};
use serde_json::{Value, json};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(90);

/// A running server. Dropping it closes its stdin and waits for it.
#[derive(Debug)]
pub struct McpClient {
    child: Child,
    stdin: Option<ChildStdin>,
    stdout: Option<BufReader<ChildStdout>>,
    last_id: u64,
    /// Messages that were read while waiting for another.
    unclaimed: VecDeque<Value>,
}

/// What a process holds, from Linux's `/proc`.
#[derive(Debug, Clone, Copy)]
pub struct Footprint {
    /// Resident memory now, in KiB.
    pub resident_kib: u64,
    /// The most resident memory so far, in KiB.
    pub peak_kib: u64,
    /// Its threads.
    pub threads: u64,
    /// Its open descriptors.
    pub descriptors: usize,
}

impl McpClient {
    /// Starts a server and greets it.
    pub fn start(command: &mut Command) -> Self {
        let mut client = Self::spawn(command);
        client.greet();
        client
    }

    /// Starts a server, and sends nothing.
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (stdin, stdout) = (child.stdin.take(), child.stdout.take().map(BufReader::new));
        Self { child, stdin, stdout, last_id: 0, unclaimed: VecDeque::new() }
    }

    /// Makes the `initialize` handshake.
    pub fn greet(&mut self) {
        let client = json!({ "name": "test", "version": "1" });
        let hello =
            json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client });
        assert_eq!(self.request("initialize", hello)["result"]["protocolVersion"], "2025-06-18");
        self.notify("notifications/initialized", json!({}));
    }

    /// Writes `bytes` and a newline.
    pub fn send_line(&mut self, bytes: impl AsRef<[u8]>) {
        self.stdin.as_mut().unwrap().write_all(&[bytes.as_ref(), b"\n"].concat()).unwrap();
    }

    /// Sends a notification.
    pub fn notify(&mut self, method: &str, params: Value) {
        self.send_line(json!({ "jsonrpc": "2.0", "method": method, "params": params }).to_string());
    }

    /// Sends a request, and returns its id.
    pub fn send(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        let id = self.last_id;
        self.send_line(
            json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params }).to_string(),
        );
        id
    }

    /// Sends a request, and returns the whole response.
    pub fn request(&mut self, method: &str, params: Value) -> Value {
        let id = self.send(method, params);
        self.receive(|message| message["id"] == id)
    }

    /// The tools on offer.
    pub fn tools(&mut self) -> Vec<Value> {
        serde_json::from_value(self.request("tools/list", json!({}))["result"]["tools"].take())
            .unwrap()
    }

    /// Calls a tool, and returns its result object.
    pub fn call(&mut self, tool: &str, arguments: Value) -> Value {
        let call = self.begin(tool, arguments);
        self.finish(call)
    }

    /// Starts a tool call.
    pub fn begin(&mut self, tool: &str, arguments: Value) -> u64 {
        self.send("tools/call", json!({ "name": tool, "arguments": arguments }))
    }

    /// Waits for a call's result object, and checks that the rest of the reply agrees with it.
    pub fn finish(&mut self, call: u64) -> Value {
        let response = self.receive(|message| message["id"] == call);
        let (result, object) = (&response["result"], &response["result"]["structuredContent"]);
        let text = result["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{response}"));
        assert_eq!(serde_json::from_str::<Value>(text).unwrap(), *object);
        assert_eq!(result["isError"], object["error"]["code"].is_string(), "{response}");
        object.clone()
    }

    /// Cancels a request.
    pub fn cancel(&mut self, request: u64) {
        self.notify("notifications/cancelled", json!({ "requestId": request }));
    }

    /// The first message that is `wanted`. Others are kept for later.
    pub fn receive(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        if let Some(index) = self.unclaimed.iter().position(&wanted) {
            return self.unclaimed.remove(index).unwrap();
        }
        loop {
            match self.read().expect("the server closed its stdout") {
                message if wanted(&message) => return message,
                message => self.unclaimed.push_back(message),
            }
        }
    }

    /// Takes the messages that were read and that nothing has asked for.
    pub fn unclaimed(&mut self) -> Vec<Value> {
        self.unclaimed.drain(..).collect()
    }

    /// Waits until there is something to read, and leaves it in the pipe.
    pub fn wait_readable(&self) {
        let stdout = self.stdout.as_ref().unwrap();
        if stdout.buffer().is_empty() {
            let limit = Timespec::try_from(PATIENCE).unwrap();
            let ready = || poll(&mut [PollFd::new(stdout.get_ref(), PollFlags::IN)], Some(&limit));
            assert_eq!(rustix::io::retry_on_intr(ready), Ok(1), "the server is silent");
        }
    }

    fn read(&mut self) -> Option<Value> {
        self.wait_readable();
        let mut line = String::new();
        self.stdout.as_mut()?.read_line(&mut line).ok().filter(|count| *count > 0)?;
        let message: Value =
            serde_json::from_str(&line).unwrap_or_else(|_| panic!("not JSON: {line}"));
        assert_eq!(message["jsonrpc"], "2.0", "{line}");
        Some(message)
    }

    /// Ends the server's input.
    pub fn close_stdin(&mut self) {
        self.stdin = None;
    }

    /// Breaks the server's output.
    pub fn close_stdout(&mut self) {
        self.stdout = None;
    }

    /// Signals the server, unless it has been reaped.
    pub fn signal(&mut self, signal: Signal) {
        if self.child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    /// Waits for the server to exit, and reads nothing meanwhile.
    pub fn wait(&mut self) -> ExitStatus {
        self.exit_within(PATIENCE).expect("the server did not exit")
    }

    fn exit_within(&mut self, limit: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + limit;
        while self.child.try_wait().ok()?.is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.child.try_wait().ok()?
    }

    /// The server's process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// What the server holds now.
    pub fn footprint(&self) -> Footprint {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let field = |name: &str| {
            let rest = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            rest.trim_end_matches("kB").trim().parse().unwrap()
        };
        Footprint {
            resident_kib: field("VmRSS:"),
            peak_kib: field("VmHWM:"),
            threads: field("Threads:"),
            descriptors: fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count(),
        }
    }
}

impl Drop for McpClient {
    fn drop(&mut self) {
        (self.stdin, self.stdout) = (None, None);
        if self.exit_within(PATIENCE).is_none() {
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}
