//! The binary on Windows. Its jobs run this test program, which tells the test that it is alive.
#![cfg(windows)]

use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, fs};

use serde_json::{Value, json};

/// Connects to the test, and prints what it is sent.
#[test]
#[ignore = "not a test: the jobs start it"]
fn job() {
    let Ok(address) = env::var("WITNESS") else { return };
    let told = std::io::read_to_string(TcpStream::connect(address).unwrap()).unwrap();
    println!("told {told}");
}

struct Sandbox {
    dir: tempfile::TempDir,
    witness: TcpListener,
}

struct Running {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Sandbox {
    fn new() -> Self {
        let dir = tempfile::Builder::new().prefix("a dir é").tempdir().unwrap();
        fs::write(dir.path().join("config.toml"), "").unwrap();
        Self { dir, witness: TcpListener::bind("127.0.0.1:0").unwrap() }
    }

    /// With no `PATH`, the shell is `cmd`.
    fn start(&self, args: &[&str]) -> Running {
        let mut command = Command::new(env!("CARGO_BIN_EXE_scopetree"));
        command.args(args).args(["--state", "state", "--config", "config.toml"]).env_clear();
        command.envs(env::vars().filter(|(name, _)| name.eq_ignore_ascii_case("SystemRoot")));
        command.envs(["USERPROFILE", "TEMP"].map(|name| (name, self.dir.path())));
        command.env("WITNESS", self.witness.local_addr().unwrap().to_string());
        command.current_dir(self.dir.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Running { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    fn output(&self, args: &[&str]) -> String {
        let mut running = self.start(args);
        let text = running.lines.by_ref().map(|line| line.unwrap() + "\n").collect();
        assert!(running.child.wait().unwrap().success(), "{args:?}: {text}");
        text
    }

    /// Runs an agent that starts the job, and answers again when that has ended.
    fn hold(&self, timeout: &str) -> (Running, TcpStream) {
        let script = format!(
            "prompt = 'go'\n[[step]]\n[[step.call]]\nname = 'job'\ntool = 'shell'\n\
             input = {{ command = '{}', background = true, timeout = '{timeout}' }}\n\
             [[step]]\nsay = 'started'\n[[step]]\nafter = ['job']\nsay = 'got {{{{job.text}}}}'",
            command()
        );
        fs::write(self.dir.path().join("script.toml"), script).unwrap();
        let running = self.start(&["run", "--json", "--script", "script.toml"]);
        (running, self.witness.accept().unwrap().0)
    }

    fn only_job(&self) -> Value {
        serde_json::from_str(&self.output(&["jobs", "--json"])).unwrap()
    }
}

impl Running {
    fn until(&mut self, key: &str, value: impl Into<Value>) -> Value {
        let (value, lines) = (value.into(), self.lines.by_ref());
        let mut events = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        events.find(|event| event[key] == value).unwrap_or_else(|| panic!("no {key} {value}"))
    }

    fn ask(&mut self, id: u32, method: &str, params: Value) -> Value {
        self.send(json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params }));
        self.until("id", id)["result"].take()
    }

    fn send(&mut self, message: Value) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{message}").unwrap();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The shell is the job's leader, so this program is the host's grandchild.
fn command() -> String {
    format!("\"{}\" --exact job --ignored --nocapture", env::current_exe().unwrap().display())
}

fn assert_ends(mut job: TcpStream) {
    job.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let read = job.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(read, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{read:?}");
}

#[test]
fn a_background_job_holds_the_query() {
    let sandbox = Sandbox::new();
    let (mut run, mut job) = sandbox.hold("1h");
    run.until("text", "started");
    assert!(sandbox.output(&["tree"]).contains("cmd.exe"));
    assert_eq!(sandbox.only_job()["state"], "running");
    job.write_all("é 42".as_bytes()).unwrap();
    drop(job);
    let result = run.until("type", "result");
    assert!(result["text"].as_str().unwrap().contains("told é 42"), "{result}");
    assert!(run.child.wait().unwrap().success());
    assert_eq!(sandbox.only_job()["containment"], "job_object");
}

#[test]
fn a_grandchild_is_gone_after_a_stop_through_the_pipe() {
    let sandbox = Sandbox::new();
    let (mut run, job) = sandbox.hold("1h");
    let id = sandbox.only_job()["job"].take();
    assert!(sandbox.output(&["jobs", "stop", id.as_str().unwrap()]).contains("stopped"));
    assert_ends(job);
    run.until("type", "result");
}

#[test]
fn a_grandchild_is_gone_after_a_timeout() {
    let sandbox = Sandbox::new();
    let (mut run, job) = sandbox.hold("10s");
    assert_ends(job);
    run.until("type", "result");
    assert_eq!(sandbox.only_job()["state"], "timed_out");
}

#[test]
fn a_grandchild_is_gone_after_a_killed_host() {
    let sandbox = Sandbox::new();
    let (run, job) = sandbox.hold("1h");
    drop(run);
    assert_ends(job);
    assert_eq!(sandbox.only_job()["state"], "lost");
}

#[test]
fn mcp_names_its_shell_runs_it_and_refuses_a_terminal() {
    let sandbox = Sandbox::new();
    let mut server = sandbox.start(&["mcp"]);
    let client = json!({ "name": "test", "version": "1" });
    let hello =
        json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client });
    server.ask(1, "initialize", hello);
    server.send(json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }));
    assert!(server.ask(2, "tools/list", json!({})).to_string().contains("cmd batch"));
    let call = |arguments| json!({ "name": "shell", "arguments": arguments });
    let reply = server.ask(3, "tools/call", call(json!({ "command": "echo one & exit 3" })));
    assert_eq!(reply["structuredContent"]["exit_code"], 3, "{reply}");
    let reply = server.ask(4, "tools/call", call(json!({ "command": "echo", "stdin": "pty" })));
    assert!(reply.to_string().contains("not supported on Windows"), "{reply}");
}

#[test]
fn a_rule_for_a_command_does_not_read_a_batch_file_as_bash() {
    let sandbox = Sandbox::new();
    let script = "prompt = 'go'\n[[step]]\n\
        call = [{ tool = 'shell', input = { command = \"echo 'a & mkdir made & echo '\" } }]\n\
        [[step]]\nsay = 'done'";
    let config =
        "[[plugin]]\nid = 'permissions'\ndeny = ['shell(mkdir*)']\n[[plugin]]\nid = 'shell'";
    fs::write(sandbox.dir.path().join("script.toml"), script).unwrap();
    fs::write(sandbox.dir.path().join("config.toml"), config).unwrap();
    let events = sandbox.output(&["run", "--json", "--script", "script.toml"]);
    assert!(events.contains("is denied") && !sandbox.dir.path().join("made").exists(), "{events}");
}

#[test]
#[allow(unsafe_code, reason = "only the Windows API can read who may open a pipe")]
fn only_its_owner_may_open_the_control_pipe() {
    use std::os::windows::io::AsRawHandle;
    use std::ptr::null_mut;

    use windows_sys::Win32::Security::Authorization::{GetSecurityInfo, SE_KERNEL_OBJECT};
    use windows_sys::Win32::Security::{
        ACCESS_ALLOWED_ACE, DACL_SECURITY_INFORMATION, EqualSid, GetAce, OWNER_SECURITY_INFORMATION,
    };

    let sandbox = Sandbox::new();
    let _held = sandbox.hold("1h");
    let listing = fs::read_dir(sandbox.dir.path().join("state/control")).unwrap().next();
    let host = listing.unwrap().unwrap().path().file_stem().unwrap().display().to_string();
    let pipe = fs::File::open(format!(r"\\.\pipe\scopetree-{host}")).unwrap();
    let (mut owner, mut rules, mut rule, mut whole) =
        (null_mut(), null_mut(), null_mut(), null_mut());
    let (handle, wanted) =
        (pipe.as_raw_handle(), OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION);
    // SAFETY: each pointer is used only after the call that fills it has succeeded.
    unsafe {
        let (kind, no_group, no_audit) = (SE_KERNEL_OBJECT, null_mut(), null_mut());
        let code = GetSecurityInfo(
            handle, kind, wanted, &mut owner, no_group, &mut rules, no_audit, &mut whole,
        );
        assert!(code == 0 && !rules.is_null() && (*rules).AceCount == 1);
        assert_ne!(GetAce(rules, 0, &mut rule), 0);
        assert_ne!(
            EqualSid(owner, (&raw mut (*rule.cast::<ACCESS_ALLOWED_ACE>()).SidStart).cast()),
            0
        );
    }
}
