//! The real CLI, named in `SCOPETREE_TEST_CLAUDE`, against a scripted API.

mod api;
mod binary;
mod library;
mod record;
mod shared;

use std::ffi::OsString;

use scopetree_claude::ClaudeCode;
use scopetree_tests::{Running, Sandbox, sandbox};
use tokio::process::Command;

use self::api::{Api, Step};
use crate::support::confined;

/// A command that ends when the test writes the file `go`.
const UNTIL_GO: &str = "echo >started; until [ -e go ]; do sleep 0.05; done";

/// A GIF of one transparent pixel.
const PIXEL: &[u8] = b"GIF89a\x01\0\x01\0\x80\0\0\0\0\0\xff\xff\xff!\xf9\x04\x01\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;";

struct Rig {
    sandbox: Sandbox,
    api: Api,
    program: OsString,
}

impl Rig {
    async fn new(parts: impl IntoIterator<Item = (&'static str, Vec<Step>)>) -> Self {
        let routes = std::fs::read_to_string("/proc/net/route").unwrap();
        assert!(routes.lines().count() <= 1, "the CLI runs only where there is no network");
        let program = std::env::var_os("SCOPETREE_TEST_CLAUDE").expect("no CLI is named");
        Self { sandbox: sandbox!(), api: Api::start(parts).await, program }
    }

    fn env(&self) -> [(&str, OsString); 7] {
        [
            ("ANTHROPIC_BASE_URL", self.api.url.clone().into()),
            ("ANTHROPIC_API_KEY", "dummy-key".into()),
            ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1".into()),
            ("CLAUDE_CODE_MAX_RETRIES", "0".into()),
            ("CLAUDE_CODE_TMPDIR", self.sandbox.home().into()),
            ("TMPDIR", self.sandbox.home().into()),
            ("PATH", "/usr/bin:/bin".into()),
        ]
    }

    fn claude(&self) -> ClaudeCode {
        let claude = confined(&self.sandbox, ClaudeCode::new(&self.program));
        self.env().into_iter().fold(claude, |claude, (name, value)| claude.env(name, value))
    }

    fn start(&self, mut command: Command) -> Running {
        Running::start(command.envs(self.env()))
    }

    /// `scopetree run`, with our `flags` and the CLI's own.
    fn run(&self, flags: &[&str], claude_flags: &[&str]) -> Running {
        let mut command = self.sandbox.command(["run", "play:main", "--json"]);
        command.args(flags).arg("--claude");
        match record::launcher(&self.sandbox) {
            Some(launcher) => command.args(["sh", "--"]).arg(launcher).arg(&self.program),
            None => command.arg(&self.program).arg("--"),
        };
        command.args(claude_flags);
        self.start(command)
    }
}
