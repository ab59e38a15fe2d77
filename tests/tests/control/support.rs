use std::time::Instant;

use scopetree_tests::{PATIENCE, Running, Sandbox, Signal};
use serde_json::Value;

/// Prints a line, waits for the file `gate`, prints another and exits with 7.
pub(crate) const GATED: &str =
    "echo first; echo > started; until [ -e gate ]; do sleep 0.02; done; echo second; exit 7";

/// A run whose answer is held by one job.
pub(crate) struct Held {
    pub(crate) run: Running,
    pub(crate) session: String,
    pub(crate) job: String,
}

impl Held {
    /// `command` must write the file `started`. `more` continues the tool's arguments.
    pub(crate) async fn by_shell(
        sandbox: &Sandbox,
        command: &str,
        more: &str,
        args: &[&str],
    ) -> Self {
        let script = format!(
            "[[step]]\n[[step.call]]\nname = 'it'\ntool = 'shell'\n\
             input = {{ command = '''{command}''', background = true{more} }}\n\
             [[step]]\nsay = 'early'\n[[step]]\nafter = ['it']\nsay = 'it is {{{{it.state}}}}'"
        );
        Self::by_script(sandbox, &script, args).await
    }

    pub(crate) async fn by_script(sandbox: &Sandbox, script: &str, args: &[&str]) -> Self {
        let mut run = sandbox.run_script(script, args);
        let session = text(&run.until("started").await["session"]);
        let job = text(&run.until("held").await["jobs"][0]);
        sandbox.wait_for_file("started").await;
        Self { run, session, job }
    }

    pub(crate) async fn kill_host(&mut self) {
        self.run.signal(Signal::KILL);
        assert_eq!(self.run.exit_code().await, None);
    }
}

/// A subagent that waits in a foreground shell call.
pub(crate) fn subagent_script() -> String {
    format!(
        "[[step]]\n[[step.call]]\nname = 'it'\ntool = 'subagent'\n\
         input = {{ prompt = 'dig', background = true }}\n\
         [[step]]\nsay = 'early'\n[[step]]\nafter = ['it']\nsay = 'it is {{{{it.state}}}}'\n\
         [[subagent]]\nprompt = 'dig'\n[[subagent.step]]\n[[subagent.step.call]]\n\
         tool = 'shell'\ninput.command = '{GATED}'\n[[subagent.step]]\nsay = 'dug'"
    )
}

pub(crate) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("not a string: {value}")).to_owned()
}

pub(crate) async fn stdout(sandbox: &Sandbox, args: &[&str]) -> String {
    sandbox.run(args).await.expect_code(0).stdout
}

pub(crate) async fn json(sandbox: &Sandbox, args: &[&str]) -> Vec<Value> {
    sandbox.run(args.iter().chain(&["--json"])).await.expect_code(0).events()
}

/// Runs a command until its output has `wanted`. A host on a busy machine may miss its turn.
pub(crate) async fn until_shown(sandbox: &Sandbox, args: &[&str], wanted: &str) -> String {
    let started = Instant::now();
    loop {
        let shown = stdout(sandbox, args).await;
        if shown.contains(wanted) {
            return shown;
        }
        assert!(started.elapsed() < PATIENCE, "{wanted:?} never came in:\n{shown}");
    }
}

/// Like [`until_shown`], for a command with `--json`.
pub(crate) async fn until_json(sandbox: &Sandbox, args: &[&str], wanted: &str) -> Vec<Value> {
    let shown = until_shown(sandbox, &[args, &["--json"]].concat(), wanted).await;
    shown.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
