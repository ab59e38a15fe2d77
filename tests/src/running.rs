use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::timeout;

use crate::terminal::collect;
use crate::{PATIENCE, eventually};

/// A run in progress. Its stdout is read only on request, so a test that does not ask stalls it.
///
/// Every wait panics after [`PATIENCE`], showing the output so far. Dropping this kills the run.
#[derive(Debug)]
pub struct Running {
    child: Child,
    stdout: Option<BufReader<ChildStdout>>,
    read: String,
    stderr: Arc<Mutex<Vec<u8>>>,
    stderr_reader: JoinHandle<()>,
}

impl Running {
    /// Starts a command that a [`Sandbox`](crate::Sandbox) has made.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let stdout = child.stdout.take().map(BufReader::new);
        let pipe = child.stderr.take().map(|pipe| pipe.into_owned_fd().unwrap());
        let (stderr, stderr_reader) = match pipe {
            Some(pipe) => collect(std::fs::File::from(pipe)),
            None => collect(std::io::empty()),
        };
        Self { child, stdout, read: String::new(), stderr, stderr_reader }
    }

    /// The process's id.
    pub fn pid(&self) -> u32 {
        self.child.id().expect("the run has ended")
    }

    /// Signals the process. It is an unreaped child, so its number is still its own.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid().cast_signed()).unwrap(), signal).unwrap();
    }

    /// Writes to stdin, which the command must have piped.
    pub async fn send(&mut self, input: impl AsRef<[u8]>) {
        let stdin = self.child.stdin.as_mut().expect("stdin is not piped");
        timeout(PATIENCE, stdin.write_all(input.as_ref())).await.unwrap().unwrap();
    }

    /// Ends stdin.
    pub fn close_stdin(&mut self) {
        self.child.stdin = None;
    }

    /// Leaves stdout without a reader, as `| head` does.
    pub fn close_stdout(&mut self) {
        self.stdout = None;
    }

    /// The next line of stdout, or `None` at its end.
    pub async fn line(&mut self) -> Option<String> {
        let mut line = String::new();
        match timeout(PATIENCE, self.stdout.as_mut()?.read_line(&mut line)).await {
            Ok(count) => _ = count.unwrap(),
            Err(_) => panic!("no line came\n{}", self.transcript()),
        }
        self.read += &line;
        (!line.is_empty()).then(|| line.trim_end_matches('\n').to_owned())
    }

    /// The next line of stdout as JSON, or `None` at its end.
    pub async fn event(&mut self) -> Option<Value> {
        self.line().await.as_deref().map(parse)
    }

    /// Reads up to the next event of this `type`.
    pub async fn until(&mut self, kind: &str) -> Value {
        self.until_event(|event| event["type"] == kind).await
    }

    /// Reads up to the next event that is `wanted`.
    pub async fn until_event(&mut self, mut wanted: impl FnMut(&Value) -> bool) -> Value {
        while let Some(event) = self.event().await {
            if wanted(&event) {
                return event;
            }
        }
        panic!("the output ended before the event that was awaited\n{}", self.transcript());
    }

    /// Stderr so far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.stderr.lock().unwrap()).into_owned()
    }

    /// Waits until stderr contains `text`.
    pub async fn until_stderr(&self, text: &str) {
        eventually(text, || self.stderr().contains(text).then_some(())).await;
    }

    /// Waits for the exit without reading stdout. `None` means that a signal ended it.
    pub async fn exit_code(&mut self) -> Option<i32> {
        // Tokio's `wait` would close stdin, and some tests keep it open on purpose.
        let stdin = self.child.stdin.take();
        let status = timeout(PATIENCE, self.child.wait()).await;
        self.child.stdin = stdin;
        status.unwrap_or_else(|_| panic!("it did not exit\n{}", self.transcript())).unwrap().code()
    }

    /// Reads the rest of the output, and waits for the exit.
    pub async fn finish(mut self) -> Finished {
        while self.line().await.is_some() {}
        let code = self.exit_code().await;
        eventually("the end of stderr", || self.stderr_reader.is_finished().then_some(())).await;
        Finished { code, stderr: self.stderr(), stdout: self.read }
    }

    fn transcript(&self) -> String {
        format!("stdout:\n{}\nstderr:\n{}", self.read, self.stderr())
    }
}

/// A run that has ended.
#[derive(Debug)]
pub struct Finished {
    /// Its exit code, or `None` if a signal ended it.
    pub code: Option<i32>,
    /// All of stdout, also what was read earlier.
    pub stdout: String,
    /// All of stderr.
    pub stderr: String,
}

impl Finished {
    /// Panics, showing the output, unless it exited with `code`.
    #[track_caller]
    pub fn expect_code(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\nstdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    /// Each line of stdout as JSON.
    pub fn events(&self) -> Vec<Value> {
        self.stdout.lines().map(parse).collect()
    }

    /// The events of one `type`.
    pub fn events_of(&self, kind: &str) -> Vec<Value> {
        self.events().into_iter().filter(|event| event["type"] == kind).collect()
    }

    /// The `result` event. Panics unless there is exactly one, and it is last.
    #[track_caller]
    pub fn result(&self) -> Value {
        let mut results = self.events_of("result");
        assert_eq!(results.len(), 1, "\nstdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        assert_eq!(results.last(), self.events().last(), "the result is not last");
        results.remove(0)
    }
}

fn parse(line: &str) -> Value {
    serde_json::from_str(line).unwrap_or_else(|error| panic!("not JSON ({error}): {line}"))
}
